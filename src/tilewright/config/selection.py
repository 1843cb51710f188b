"""Picks the configs of a dispatch. One with dynamic sizes may get several, each for a range of result counts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.config.contraction import ContractionSchedule
from tilewright.config.contraction_search import Estimate, candidates
from tilewright.config.lowering import LoweringConfig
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
    legal = list(candidates(dispatch, dispatch.contraction, target)) if dispatch.contraction else []

    splits = _requested_splits(dispatch, split)
    variants: list[Variant] = []
    for position, sizes in enumerate(probes):
        if variants and counts[position] >= counts[position - 1]:
            continue
        if legal:
            config = _fastest(legal, sizes, splits, variants[-1].config if variants else None)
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
    return None


def _fastest(
    legal: list[ContractionSchedule],
    sizes: Mapping[Symbol, int],
    requested: int | None,
    incumbent: LoweringConfig | None,
) -> LoweringConfig:
    estimates = [Estimate(schedule, sizes) for schedule in legal]
    options = (
        (estimate, splits)
        for estimate in estimates
        for splits in ([requested] if requested else [1, *estimate.split_counts()])
    )
    best, splits = min(options, key=lambda option: option[0].cycles(option[1]))
    if incumbent and Estimate(dataclasses.replace(best.schedule, config=incumbent), sizes).cycles(
        incumbent.splits
    ) <= _TOLERANCE * best.cycles(splits):
        return incumbent
    return dataclasses.replace(best.config, splits=splits)
