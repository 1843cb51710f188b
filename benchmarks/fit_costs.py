"""Times sampled configs of each driver line on the GPU, and prints new weights for tilewright/config/cost.py.

    python -m benchmarks.fit_costs FILE

Leave out of FILE any line that will be used to judge the result. Lines that need more than one dispatch are skipped.
"""

import dataclasses
import random
import sys
from unittest import mock

import numpy as np
import scipy.optimize

import tilewright
from tilewright import pipeline
from tilewright.config.cost import WEIGHTS, Estimate, Weights
from tilewright.config.schedules import schedules_of
from tilewright.config.selection import Ranking, Variant, select_variants
from tilewright.frontends.miopen.lines import read_commands_file
from tilewright.measurement.inputs import random_inputs
from tilewright.measurement.timing import time_model

_BEST, _OTHERS, _NEAR = 6, 12, 1.45  # the best ranked configs, and a sample of those within this factor of them
_HERTZ = 1.7e9

Samples = list[tuple[Estimate, int, float]]  # with the number of splits, and the measured cycles


def _samples(line: str) -> Samples:
    with mock.patch.object(pipeline, "select_variants", side_effect=select_variants) as spy:
        inputs = random_inputs(tilewright.compile(line, target="cuda").inputs)
    if spy.call_count != 1 or not spy.call_args.args[0].contraction:
        return []
    dispatch, target, _ = spy.call_args.args
    cycles = {config: x for config, x in Ranking(dispatch, target).cycles({}, None).items() if not config.head}
    ranked = sorted(cycles, key=cycles.get)
    near = [config for config in ranked[_BEST:] if cycles[config] < _NEAR * cycles[ranked[0]]]
    samples = []
    for config in ranked[:_BEST] + random.Random(0).sample(near, min(_OTHERS, len(near))):
        with mock.patch.object(pipeline, "select_variants", return_value=[Variant(config)]):
            (seconds,) = time_model(tilewright.compile(line, target="cuda"), inputs)
        estimate = Estimate(dispatch, schedules_of(dispatch, target, config)[0], {})
        samples.append((estimate, config.splits, seconds * _HERTZ))
    return samples


def _residuals(lines: list[Samples], weights: Weights) -> np.ndarray:
    """Errors count most among the fastest configs of a line, and little where they are common to all of them."""
    parts = []
    for samples in lines:
        measured = np.array([cycles for *_, cycles in samples])
        errors = np.log([estimate.cycles(splits, 1, weights) for estimate, splits, _ in samples] / measured)
        importance = np.maximum(0.25, (measured.min() / measured) ** 4)
        parts.append((errors - 0.8 * np.average(errors, weights=importance)) * importance)
    return np.concatenate(parts)


def main() -> None:
    lines = [samples for line in read_commands_file(sys.argv[1]) if (samples := _samples(line.text))]
    start = np.log(dataclasses.astuple(WEIGHTS))

    def objective(logarithms: np.ndarray) -> np.ndarray:
        return np.concatenate([_residuals(lines, Weights(*np.exp(logarithms))), 0.06 * (logarithms - start)])

    fit = scipy.optimize.least_squares(objective, start, loss="soft_l1", f_scale=0.06, max_nfev=30)
    for field, value in zip(dataclasses.fields(Weights), np.exp(fit.x), strict=True):
        print(f"{field.name}: float = {float(f'{value:.2g}'):g}")


if __name__ == "__main__":
    main()
