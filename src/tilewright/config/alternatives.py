"""Configs other than the heuristics' choice: which are worth timing, and which of those that users give are legal."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.config.chain_choice import chain_cycles
from tilewright.config.cost import Sizes
from tilewright.config.keys import kind_of
from tilewright.config.lowering import LoweringConfig
from tilewright.config.schedules import IllegalConfigError, schedules_of
from tilewright.config.selection import Ranking, requested_splits, usual_sizes
from tilewright.config.sweep import Sweep, SweepSchedule
from tilewright.dispatch.ir import Dispatch
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

_SWEEP_MOVES = 3  # doublings and halvings away from the heuristics' choice
_MOST_WIDENING = 4  # of the heuristics' vectors; where those are single elements, vectors cannot be had
_RING_STAGES = "halo_stages", "epilogue_stages", "vector_stages", "store_stages"
_UNUSED_FIELDS = {
    "contraction": (),
    "chain": ("padding", "patch", "shuffles", "vector_stages", "head"),
    "sweep": ("patch", "shuffles", *_RING_STAGES, "cluster", "head"),
}
_UNUSED_ON_A_CPU = "shuffles", *_RING_STAGES, "occupancy", "head"
# Beyond these, a slip of the finger would make the code or its buffers enormous.
_GREATEST = {"workgroup": 1 << 20, "reduction": 1 << 16, "padding": 1 << 10, "splits": 1 << 13, "stages": 256}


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
    width = max(usual.thread)
    axis = usual.thread.index(width) if width > 1 else sweep.vector_axis
    down, across = (tile // vector for tile, vector in zip(usual.workgroup, usual.thread, strict=True))
    start = _Spread(down, across, width, usual.stages, usual.splits)
    has_steps = bool(sweep.reductions)
    for moves in itertools.product(*(range(-2, 3) if has_steps or x != "stages" else [0] for x in _Spread._fields)):
        spread = _Spread(*(int(count * 2.0**move) for count, move in zip(start, moves, strict=True)))
        if (distance := sum(map(abs, moves))) > _SWEEP_MOVES or min(spread) < 1:
            continue
        along = min(target.lanes, spread[axis])  # neighbouring lanes continue the vector
        thread, lanes = (x[:: 1 - 2 * axis] for x in ((spread.width, 1), (along, target.lanes // along)))
        lanes = usual.lanes if target.is_cpu else lanes
        workgroup, subgroup = ((counts[0] * thread[0], counts[1] * thread[1]) for counts in (spread, lanes))
        padding = tuple(spread.width if n == axis and x == width else x for n, x in enumerate(usual.padding))
        tiles: dict[str, Any] = {"workgroup": workgroup, "subgroup": subgroup, "thread": thread, "padding": padding}
        yield (
            dataclasses.replace(usual, **tiles, reduction=workgroup[1], stages=spread.stages, splits=spread.splits),
            distance,
        )


def config_problem(dispatch: Dispatch, target: Target, config: LoweringConfig, usual: LoweringConfig) -> str | None:
    """Why the dispatch cannot have this config in place of the heuristics' `usual`."""
    if problem := config.tiling_problem() or next(_misfits(dispatch, target, config, usual), None):
        return problem
    try:
        schedule, *_ = schedules_of(dispatch, target, dataclasses.replace(config, head=0))
    except IllegalConfigError as error:
        return error.problem
    return next(_sweep_misfits(schedule, usual), None) if isinstance(schedule, SweepSchedule) else None


def _misfits(dispatch: Dispatch, target: Target, config: LoweringConfig, usual: LoweringConfig) -> Iterator[str]:
    """A schedule checks that it fits the target, but takes these for granted, as the heuristics never break them."""
    kind = kind_of(dispatch)
    unused = _UNUSED_FIELDS[kind] + (_UNUSED_ON_A_CPU if target.is_cpu else ())
    for name, value in config.fields_unlike().items():
        if name in unused and value != getattr(usual, name):
            yield f"a {kind} has no use for {name} there"
        if name in _GREATEST and np.max(value) > _GREATEST[name]:
            yield f"{name} may be at most {_GREATEST[name]}"
    if (config.jam, config.jam_height) not in (((1, 1), 1), (usual.jam, usual.jam_height)):
        yield f"its loops can be jammed only by {usual.jam}, with a height of {usual.jam_height}, or not at all"
    if kind != "sweep" and not target.is_cpu and config.thread != usual.thread:
        yield f"its instructions fix the thread tile at {usual.thread}"
    if config.head and dispatch.contraction:
        rows = [loop.extent.constant for loop in dispatch.contraction.rows[:1]]
        if not trip_count(dispatch.loops).constant or not any(config.head < (count or 0) for count in rows):
            yield f"a head needs static sizes, and must be less than the {sum(filter(None, rows))} outermost rows"


def _sweep_misfits(schedule: SweepSchedule, usual: LoweringConfig) -> Iterator[str]:
    config, sweep, width = schedule.config, schedule.sweep, max(usual.thread)
    if config.thread[1 - sweep.vector_axis] > 1:
        yield f"its memory is contiguous along the {('rows', 'columns')[sweep.vector_axis]}, and so must its vectors be"
    if max(config.thread) > (widest := 1 if width == 1 else _MOST_WIDENING * width):
        yield f"its vectors may have at most {widest} elements"
    most = 1 if sweep.scan else schedule.target.registers
    if schedule.target.is_cpu and (config.lanes[0] > most or config.lanes[1] > 1):
        yield f"a subgroup tile of {config.subgroup} is {config.lanes} vectors, and may be at most ({most}, 1)"
    if config.padding[2] > 1:
        yield "a sweep pads only its rows and its columns"


def legal_neighbour(
    dispatch: Dispatch, target: Target, config: LoweringConfig, usual: LoweringConfig
) -> LoweringConfig:
    """One that differs in a single field, or else the nearest listed one. Then it takes over all that it can."""
    wanted = vars(config)

    def distance(other: LoweringConfig) -> tuple[int, float]:
        differing = [name for name, value in vars(other).items() if value != wanted[name]]
        return len(differing), abs(math.log(math.prod(other.workgroup) / max(1, math.prod(config.workgroup))))

    def legal(base: LoweringConfig, changes: Iterable[tuple[str, Any]]) -> Iterator[LoweringConfig]:
        configs = (dataclasses.replace(base, **{name: value}) for name, value in changes)
        return (x for x in configs if not config_problem(dispatch, target, x, usual))

    mended = list(legal(config, usual.fields_unlike(config).items()))
    nearest = min(mended or [usual, *alternatives(dispatch, target, usual_sizes(dispatch), usual)], key=distance)
    for name, value in config.fields_unlike(nearest).items():
        values = range(min(value, _GREATEST[name]), nearest.stages, -1) if name == "stages" else [value]
        nearest = next(legal(nearest, ((name, x) for x in values)), nearest)
    return nearest
