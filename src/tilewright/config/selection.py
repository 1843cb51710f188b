"""Picks the configs of a dispatch. One with dynamic sizes may get several, each for a range of result counts."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.config.candidates import candidates
from tilewright.config.chain_choice import choose_chain_config
from tilewright.config.contraction import ContractionSchedule
from tilewright.config.cost import Estimate, Sizes
from tilewright.config.lowering import LoweringConfig
from tilewright.config.split_tables import PARAMETER_SETS, split_count
from tilewright.config.sweep_choice import choose_sweep_config
from tilewright.dispatch.ir import Bundle, Dispatch
from tilewright.dispatch.splitting import can_split
from tilewright.indexing.expression import Index
from tilewright.indexing.maps import count_at, symbols_of, trip_count
from tilewright.targets import Target

Split = str | int  # "auto", "off", a count, or the name of a parameter set

_PROBES = 64, 12, 1  # every dynamic size is set to each of these in turn
_TOLERANCE = 1.12  # a config this close to the best also serves the next smaller probe
_RIVAL_CYCLES = 450  # by which a rival may be slower


class Origin(enum.StrEnum):
    HEURISTICS = "heuristics"
    TUNED = "tuned"
    GIVEN = "given"


@dataclass(frozen=True)
class Variant:
    config: LoweringConfig
    least: int = 0  # it runs when `least <= number of results < limit`
    limit: int | None = None
    origin: Origin = Origin.HEURISTICS
    rivals: tuple[LoweringConfig, ...] = ()  # nearly as fast, the best first; its neighbours may prefer one

    def serves(self, results: int) -> bool:
        return self.least <= results and (self.limit is None or results < self.limit)

    def conditions(self, dispatch: Dispatch) -> tuple[Index, ...]:
        results = trip_count(dispatch.loops)
        conditions = [results - self.least] + ([] if self.limit is None else [self.limit - 1 - results])
        return tuple(condition for condition in conditions if not condition.is_nonnegative)


def select_variants(dispatch: Dispatch, target: Target, split: Split) -> list[Variant]:
    if isinstance(dispatch, Bundle):  # each member has its own, and these are all alike in their thread count
        return select_variants(dispatch.members[0], target, split)
    probes = [_probe(dispatch, size) for size in _PROBES]
    counts = [count_at(trip_count(dispatch.loops), sizes) for sizes in probes]
    splits, ranking = requested_splits(dispatch, split), Ranking(dispatch, target)
    variants: list[Variant] = []
    for position, sizes in enumerate(probes):
        if variants and counts[position] >= counts[position - 1]:
            continue
        if dispatch.contraction:
            cycles = ranking.cycles(sizes, splits, variants[-1].config if variants else None)
            config = min(cycles, key=cycles.__getitem__)
            if not sizes:
                return [Variant(config, rivals=_rivals(cycles, config))]
            if variants and cycles.get(variants[-1].config, math.inf) <= _TOLERANCE * cycles[config]:
                continue
        elif dispatch.chain:
            config = choose_chain_config(dispatch, target, sizes, splits)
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


def _rivals(cycles: dict[LoweringConfig, float], best: LoweringConfig) -> tuple[LoweringConfig, ...]:
    alike = (x for x in cycles if (x.splits, x.patch, x.head) == (best.splits, best.patch, 0))
    return tuple(sorted((x for x in alike if cycles[x] <= cycles[best] + _RIVAL_CYCLES), key=cycles.__getitem__))


@functools.lru_cache(maxsize=64)  # configs with one patch leave the same borders
def select_for_share(dispatch: Dispatch, target: Target) -> LoweringConfig:
    """For a part of a reduction, whose results are partial sums however few its shares are."""
    cycles = dict(Ranking(dispatch, target, patches=False).partial_options(usual_sizes(dispatch), also=[1]))
    return min(cycles, key=cycles.__getitem__)


def usual_sizes(dispatch: Dispatch) -> Sizes:
    return _probe(dispatch, _PROBES[0])


def _probe(dispatch: Dispatch, size: int) -> Sizes:
    symbols = symbols_of(buffer.size for buffer in dispatch.parameters).union(*(x.symbols for x in dispatch.values))
    return {symbol: size for symbol in symbols if symbol.is_size}


def requested_splits(dispatch: Dispatch, split: Split) -> int | None:
    """None leaves the choice to the cost model."""
    if split == "off" or not (dispatch.chain or can_split(dispatch)):
        return 1
    if isinstance(split, int):
        return split
    return split_count(dispatch, split) if split in PARAMETER_SETS and not dispatch.chain else None


class Ranking:
    """The estimated cycles of a contraction's configs."""

    def __init__(self, dispatch: Dispatch, target: Target, patches: bool = True) -> None:
        self.dispatch, self.target = dispatch, target

        @functools.cache
        def legal(is_split: bool) -> list[ContractionSchedule]:
            return [x for x in candidates(dispatch, target, is_split) if patches or not x.config.patch]

        self._legal = legal

    def _estimates(self, sizes: Sizes, is_split: bool) -> list[Estimate]:
        return [Estimate(self.dispatch, schedule, sizes) for schedule in self._legal(is_split)]

    def partial_options(
        self, sizes: Sizes, also: list[int], only: bool = False
    ) -> Iterator[tuple[LoweringConfig, float]]:
        for estimate in self._estimates(sizes, is_split=True):
            for count in also if only else [*also, *estimate.split_counts()]:
                yield estimate.trimmed(count), estimate.cycles(count)

    def cycles(
        self, sizes: Sizes, splits: int | None, incumbent: LoweringConfig | None = None
    ) -> dict[LoweringConfig, float]:
        if splits and splits > 1:
            return dict(self.partial_options(sizes, [splits], only=True))
        whole = self._estimates(sizes, is_split=False)
        cycles = {estimate.trimmed(1): estimate.cycles(1) for estimate in whole}
        if splits is None and any(estimate.split_counts() for estimate in whole):
            cycles |= self.partial_options(sizes, [incumbent.splits] if incumbent and incumbent.splits > 1 else [])
            cycles |= self._head_options(whole, sizes)
        return cycles

    def _head_options(self, whole: list[Estimate], sizes: Sizes) -> Iterator[tuple[LoweringConfig, float]]:
        """Where the last wave is mostly empty, do the full waves whole and split only the rest over all units."""
        assert self.dispatch.contraction
        rows, units = self.dispatch.contraction.rows, self.target.units
        if self.target.is_cpu or sizes or not rows:
            return
        extent, split = rows[0].extent.offset, {x.config: x for x in self._estimates(sizes, is_split=True)}
        for estimate in whole:
            full_tiles = estimate.tiles // units * units
            row_tiles = estimate.row_tiles * full_tiles // estimate.tiles
            head = extent * row_tiles * estimate.config.workgroup[0] // estimate.rows
            if 0 < head < extent and estimate.config in split and not estimate.config.patch:
                rest, share = split[estimate.config], 1 - head / extent
                if tails := [rest.cycles(count, share) for count in rest.split_counts(share)]:
                    first = estimate.cycles(1, row_tiles / estimate.row_tiles - 1e-9)
                    yield dataclasses.replace(estimate.config, head=head), first + min(tails)
