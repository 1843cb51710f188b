"""Picks the configs of a dispatch. One with dynamic sizes may get several, each for a range of result counts."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilewright.config.contraction import ContractionSchedule
from tilewright.config.contraction_search import Estimate, candidates
from tilewright.config.lowering import LoweringConfig
from tilewright.config.split_tables import PARAMETER_SETS, split_count
from tilewright.config.sweep import SweepSchedule, choose_sweep_config
from tilewright.dispatch.ir import Dispatch
from tilewright.dispatch.splitting import can_split
from tilewright.errors import Error
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

Schedule = ContractionSchedule | SweepSchedule
Split = str | int  # "auto", "off", a count, or the name of a parameter set

_PROBES = 1, 12, 64  # every dynamic size is set to each of these in turn
_TOLERANCE = 1.12  # a config this close to the best also serves the next smaller probe


@dataclass(frozen=True)
class Variant:
    config: LoweringConfig
    least: int = 0  # it runs when `least <= number of results < limit`
    limit: int | None = None

    def conditions(self, dispatch: Dispatch) -> tuple[Index, ...]:
        results = trip_count(dispatch.loops)
        conditions = [results - self.least] + ([] if self.limit is None else [self.limit - 1 - results])
        return tuple(condition for condition in conditions if not condition.is_nonnegative)


def schedule_of(dispatch: Dispatch, target: Target, config: LoweringConfig) -> Schedule:
    schedule = (ContractionSchedule if dispatch.contraction else SweepSchedule)(dispatch, target, config)
    if problem := schedule.problem():
        raise Error(f"{config} cannot be used on {target.name}: {problem}")
    return schedule


def select_variants(dispatch: Dispatch, target: Target, split: Split) -> list[Variant]:
    symbols = frozenset().union(
        *(buffer.size.symbols for buffer in dispatch.parameters), *(x.symbols for x in dispatch.values)
    )
    symbols = frozenset(symbol for symbol in symbols if symbol.is_size)
    probes = [dict.fromkeys(symbols, probe) for probe in reversed(_PROBES)]
    counts = [max(1, int(trip_count(dispatch.loops).evaluate(sizes))) for sizes in probes]
    legal = functools.cache(lambda is_split: list(candidates(dispatch, target, is_split)))

    splits = _requested_splits(dispatch, split)
    variants: list[Variant] = []
    for position, sizes in enumerate(probes):
        if variants and counts[position] >= counts[position - 1]:
            continue
        if dispatch.contraction:
            config = _fastest(dispatch, legal, sizes, splits, variants[-1].config if variants else None)
        elif variants and (target.is_cpu or position == 1):
            continue
        else:
            config = choose_sweep_config(dispatch, target, sizes, splits)
        if not variants:
            variants.append(Variant(config))
        elif config != variants[-1].config:
            boundary = math.isqrt(counts[position] * counts[position - 1]) + 1
            variants[-1:] = dataclasses.replace(variants[-1], least=boundary), Variant(config, 0, boundary)
    return variants


def _requested_splits(dispatch: Dispatch, split: Split) -> int | None:
    """None leaves the choice to the cost model."""
    if split == "off" or not can_split(dispatch):
        return 1
    if isinstance(split, int):
        return split
    return split_count(dispatch, split) if split in PARAMETER_SETS else None


def _fastest(
    dispatch: Dispatch,
    legal: Callable[[bool], list[ContractionSchedule]],
    sizes: Mapping[Symbol, int],
    requested: int | None,
    incumbent: LoweringConfig | None,
) -> LoweringConfig:
    cycles: dict[LoweringConfig, float] = {}
    for is_split in (False, True) if requested is None else (requested > 1,):
        estimates = [Estimate(dispatch, schedule, sizes) for schedule in legal(is_split)]
        for estimate in estimates:
            counts = [requested] if requested else estimate.split_counts() if is_split else [1]
            if (
                incumbent
                and dataclasses.replace(incumbent, splits=1) == estimate.config
                and is_split == (incumbent.splits > 1)
            ):
                counts.append(incumbent.splits)
            cycles |= {dataclasses.replace(estimate.config, splits=count): estimate.cycles(count) for count in counts}
        if not any(estimate.split_counts() for estimate in estimates):
            break
    best = min(cycles, key=cycles.__getitem__)
    return incumbent if incumbent and cycles.get(incumbent, math.inf) <= _TOLERANCE * cycles[best] else best
