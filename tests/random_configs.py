"""Changes configs at random. Each must be refused, or give the results that the heuristics' config gives.

`python tests/random_configs.py TARGET FIRST LAST` runs a range of seeds; GPU targets run in the simulator.
"""

import dataclasses
import functools
import random
import sys
from unittest import mock

import numpy as np
from support import assert_all_close, integers, model_of, normal

import tilewright
from tilewright.config import overrides
from tilewright.measurement.inputs import random_inputs

_LAYOUTS = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
_WINDOW = f"-y 3 -x 3 -p 1 -q 1 {_LAYOUTS}"


def _attention(b, query, key, value):
    return b.MatMul(b.Softmax(b.MatMul(query, b.Transpose(key, perm=[0, 2, 1]))), value)


def _layer(b, x, residual):
    return b.Add(b.Add(b.MatMul(x, b.weight(96, 80, dtype=np.float16)), b.weight(80, dtype=np.float16)), residual)


def _scatter(b, x, updates):
    return b.ScatterElements(x, integers(0, 6, 20, 12), updates, reduction="add")


SOURCES = [
    "gemm -m 70 -n 90 -k 100",
    "gemmbfp16 -m 136 -n 72 -k 200 -u 1",
    "gemmfp16 -m 33 -n 35 -k 77 -v 1",
    *(f"convbfp16 -n 2 -c 32 -H 9 -W 16 -k 40 -F {direction} {_WINDOW}" for direction in (1, 2, 4)),
    *(f"{command} -n 2 -c 16 -H 6 -W 12 -k 16 -g 16 -F 1 {_WINDOW}" for command in ("conv", "convbfp16")),
    model_of(_layer, normal(70, 96, dtype=np.float16), normal(70, 80, dtype=np.float16)),
    *(model_of(_attention, *(normal(2, n, 32, dtype=x) for n in (70, 150, 150))) for x in (np.float16, np.float32)),
    *(model_of(lambda b, x, axis=axis: b.Softmax(x, axis=axis), normal(50, 300)) for axis in (0, 1)),
    *(model_of(lambda b, x, axis=axis: b.ReduceSum(x, [axis]), normal(103, 203)) for axis in (0, 1)),
    *(model_of(lambda b, x, axis=axis: b.CumSum(x, np.int64(axis)), normal(24, 103)) for axis in (0, 1)),
    model_of(lambda b, x, y: b.Add(x, y), normal(37, 36), normal(36)),
    model_of(lambda b, x: b.Transpose(x), normal(70, 45)),
    model_of(lambda b, x: b.Transpose(x), normal(64, 96)),
    model_of(lambda b, x: b.ArgMax(x, axis=1), normal(9, 203)),
    model_of(lambda b, x: b.TopK(x, [5], outputs=2), normal(3, 40)),
    model_of(lambda b, x: b.Gather(x, integers(0, 30, 17)), normal(30, 44)),
    model_of(_scatter, normal(6, 12), normal(20, 12)),
    model_of(lambda b, x: b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), normal(1, 8, 10, 12)),
]
_CHOICES = {
    "patch": [None, (8, 8), (4, 16), (8, 16), (1, 64), (0, 0)],
    "shuffles": [((64, 8), (32, 8)), ((8, 8), (16, 8)), ((16, 4), (32, 4))],
    "head": [1, 8, 64, 1000],
}
_TILES = ["workgroup"], ["workgroup", "subgroup"], ["workgroup", "subgroup", "thread"], ["subgroup"]


def _changed(value, generator):
    if isinstance(value, tuple):
        axis = generator.randrange(len(value))
        return tuple(_changed(x, generator) if n == axis else x for n, x in enumerate(value))
    return generator.choice([0, 1, value // 2, value + 1, value + 8, 2 * value, 3 * value, 16 * value])


def _mutated(config, generator):
    if generator.random() < 0.5:
        name = generator.choice(list(vars(config)))
        value = generator.choice(_CHOICES[name]) if name in _CHOICES else _changed(getattr(config, name), generator)
        return dataclasses.replace(config, **{name: value})
    scales = generator.sample([1, generator.choice([0.25, 0.5, 1.5, 2, 3, 4])], 2)
    tiles = {x: tuple(map(int, np.multiply(getattr(config, x), scales))) for x in generator.choice(_TILES)}
    step = tiles.get("workgroup", config.workgroup)[1] if config.reduction == config.workgroup[1] else config.reduction
    return dataclasses.replace(config, **tiles, reduction=step)


@functools.cache
def _usual(number, target, device):
    model = tilewright.compile(SOURCES[number], target=target, device=device)
    inputs = random_inputs(model.inputs)
    return inputs, model(*inputs), tilewright.explain(SOURCES[number], target=target, device=device).dispatches


def check_seed(seed, target):
    """Whether the config was accepted."""
    generator, device = random.Random(seed), None if target == "cpu" else "sim"
    inputs, expected, dispatches = _usual(number := generator.randrange(len(SOURCES)), target, device)
    config = (dispatch := generator.choice(dispatches)).config
    for _ in range(generator.choice([1, 1, 2])):
        config = _mutated(config, generator)
    try:
        with mock.patch.object(overrides, "legal_neighbour", lambda *x: x[-1]):  # the search for one is slow
            model = tilewright.compile(SOURCES[number], target=target, device=device, configs={dispatch.key: config})
        assert_all_close(model(*inputs), expected, 2e-3 if expected[0].dtype == np.float16 else None)
    except Exception as error:
        if isinstance(error, tilewright.Error) and "A legal neighbour" in str(error):
            return False
        error.add_note(f"seed {seed}: {dispatch.key} with {config.fields_unlike(dispatch.config)}")
        raise
    return True


if __name__ == "__main__":
    accepted = [check_seed(seed, sys.argv[1]) for seed in range(*map(int, sys.argv[2:]))]
    print(f"{sum(accepted)} were right, and {len(accepted) - sum(accepted)} refused")
