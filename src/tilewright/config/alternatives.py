"""Configs other than the heuristics' choice: which are worth timing, and which of those that users give are legal."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.config.chain_choice import chain_cycles
from tilewright.config.cost import Sizes
from tilewright.config.lowering import LoweringConfig
from tilewright.config.schedules import IllegalConfigError, schedules_of
from tilewright.config.selection import Ranking, requested_splits, usual_sizes
from tilewright.config.sweep import Sweep
from tilewright.dispatch.ir import Dispatch
from tilewright.targets import Target

_SWEEP_MOVES = 3  # doublings and halvings away from the heuristics' choice


def alternatives(dispatch: Dispatch, target: Target, sizes: Sizes, usual: LoweringConfig) -> Iterator[LoweringConfig]:
    """Legal configs besides `usual`, the most promising first."""
    splits = requested_splits(dispatch, "auto")
    if dispatch.contraction:
        cycles = Ranking(dispatch, target).cycles(sizes, splits, usual)
    elif dispatch.chain:
        cycles = chain_cycles(dispatch, target, sizes, splits)
    else:
        cycles = dict(_around(usual, Sweep(dispatch), target))
    ranked = sorted(cycles, key=cycles.__getitem__)
    return (config for config in ranked if config != usual and not config_problem(dispatch, target, config, usual))


class _Spread(NamedTuple):
    """The free choices in a sweep's config."""

    down: int  # threads, or on a CPU turns
    across: int
    width: int
    stages: int
    splits: int


def _around(usual: LoweringConfig, sweep: Sweep, target: Target) -> Iterator[tuple[LoweringConfig, float]]:
    """Sweeps have no cost model, so their rank is their distance from what the rules chose."""
    axis, width = sweep.vector_axis, max(usual.thread)
    down, across = (tile // vector for tile, vector in zip(usual.workgroup, usual.thread, strict=True))
    start = _Spread(down, across, width, usual.stages, usual.splits)
    for moves in itertools.product(range(-2, 3), repeat=len(start)):
        spread = _Spread(*(int(count * 2.0**move) for count, move in zip(start, moves, strict=True)))
        if (distance := sum(map(abs, moves))) > _SWEEP_MOVES or min(spread) < 1:
            continue
        along = min(target.lanes, spread[axis])  # neighbouring lanes continue the vector
        thread, lanes = (x[:: 1 - 2 * axis] for x in ((spread.width, 1), (along, target.lanes // along)))
        workgroup, subgroup = ((counts[0] * thread[0], counts[1] * thread[1]) for counts in (spread, lanes))
        padding = tuple(spread.width if n == axis and x == width else x for n, x in enumerate(usual.padding))
        tiles: dict[str, Any] = {"workgroup": workgroup, "subgroup": subgroup, "thread": thread, "padding": padding}
        yield (
            dataclasses.replace(usual, **tiles, reduction=workgroup[1], stages=spread.stages, splits=spread.splits),
            distance,
        )


def config_problem(dispatch: Dispatch, target: Target, config: LoweringConfig, usual: LoweringConfig) -> str | None:
    """Why the dispatch cannot have this config in place of the heuristics' `usual`."""
    if problem := config.tiling_problem():
        return problem
    try:
        schedules_of(dispatch, target, config)
    except IllegalConfigError as error:
        return error.problem
    return None


def legal_neighbour(
    dispatch: Dispatch, target: Target, config: LoweringConfig, usual: LoweringConfig
) -> LoweringConfig:
    """The nearest of the listed configs, with as many fields of `config` as it can take over."""
    wanted = vars(config)

    def distance(other: LoweringConfig) -> tuple[int, float]:
        differing = [name for name, value in vars(other).items() if value != wanted[name]]
        return len(differing), abs(math.log(math.prod(other.workgroup) / max(1, math.prod(config.workgroup))))

    nearest = min([usual, *alternatives(dispatch, target, usual_sizes(dispatch), usual)], key=distance)
    for name, value in wanted.items():
        if not config_problem(dispatch, target, closer := dataclasses.replace(nearest, **{name: value}), usual):
            nearest = closer
    return nearest
