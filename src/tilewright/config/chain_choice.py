"""Which config a chain gets: the legal one with the least estimated cycles."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping

from tilewright.config.chain import ChainSchedule, tiled_rows, width_of
from tilewright.config.contraction import staging_limit
from tilewright.config.cpu_chain import cpu_chain_candidates, cpu_tile_cycles
from tilewright.config.lockstep_chain import lockstep_chain_candidates, lockstep_tile_cycles
from tilewright.config.lowering import LoweringConfig
from tilewright.dispatch.ir import Dispatch
from tilewright.indexing.expression import Symbol
from tilewright.indexing.maps import count_at, trip_count
from tilewright.targets import Target

_STEPS = 32, 64, 80, 96, 112, 128, 160, 176, 208, 256
_FMA_STEPS, _FMA_TILES = (8, 16, 32, 64), [(4, 4), (4, 8), (8, 8), (8, 16), (8, 32)]  # subgroups, and rows of each
_OCCUPANCIES = 1, 2, 3
_SLOTS = (3, 2, 2), (2, 2, 2), (3, 1, 2), (3, 1, 1), (2, 1, 2), (2, 1, 1), (2, 1, 0)  # stages of each kind, best first
_STEP_CYCLES, _TILE_CYCLES, _COMBINE_CYCLES = 250, 1500, 2400
_CYCLES_FOR_A_WEIGHT = 9  # of one lane; the exponential unit takes 8
_LOAD_CYCLES = 800  # for lanes to fetch a mask
_MASK_CYCLES = 4  # more in a step that tests its elements
_CONTENTION = 0.15  # the share of the lesser of two overlapped jobs that is not hidden
_EXPOSURE = 0.6  # and how much more of it shows without a lag
_MOST_SHARES = 32
_LONG = 32  # a dynamic number of keys is taken to be this many times the probe


def choose_chain_config(
    dispatch: Dispatch, target: Target, sizes: Mapping[Symbol, int], splits: int | None
) -> LoweringConfig:
    assert dispatch.chain
    keys = count_at(dispatch.chain.keys[-1].extent, {symbol: size * _LONG for symbol, size in sizes.items()})
    cycles = chain_cycles(dispatch, target, sizes, splits, keys)
    return min(cycles, key=cycles.__getitem__)


def chain_cycles(
    dispatch: Dispatch, target: Target, sizes: Mapping[Symbol, int], splits: int | None, keys: int | None = None
) -> dict[LoweringConfig, float]:
    options = {}
    for_gpu = _candidates if target.copy_engine else lockstep_chain_candidates
    for schedule in (cpu_chain_candidates if target.is_cpu else for_gpu)(dispatch, target):
        for count in [splits] if splits else _split_counts(schedule, sizes, keys):
            config = dataclasses.replace(schedule.config, splits=count)
            config = dataclasses.replace(config, store_stages=0) if count > 1 else config
            options[config] = estimate_chain(schedule, sizes, count, keys)
    return options


def _candidates(dispatch: Dispatch, target: Target) -> Iterator[ChainSchedule]:
    assert dispatch.chain
    matrix = target.matrix_for(dispatch.chain.products[0].left.dtype)
    width, thread = width_of(dispatch.chain, matrix), (1, 2 if matrix else target.float_vector)
    height, keys = trip_count(tiled_rows(dispatch.chain)), dispatch.chain.keys[-1].extent
    tiles = [(teams, matrix.rows) for teams in (1, 2, 3)] if matrix else _FMA_TILES
    steps = _STEPS if matrix else _FMA_STEPS
    for (teams, rows), (shorter, step) in itertools.product(tiles, itertools.pairwise((0, *steps))):
        is_too_tall = matrix and teams > 1 and height.is_below((teams - 1) * rows + 1)
        if is_too_tall or (shorter and keys.is_below(shorter + 1)):
            continue
        for occupancy in _OCCUPANCIES if matrix and teams == 1 and step >= rows else [1]:
            tiling = LoweringConfig((teams * rows, width), step, (rows, width), thread, occupancy=occupancy)
            schedules = (ChainSchedule(dispatch, target, x) for x in _with_slots(tiling, bool(matrix)))
            fitting = next((x for x in schedules if x.staging_bytes <= staging_limit(target, tiling)), None)
            yield from [fitting] if fitting and not fitting.problem() else []


def _with_slots(tiling: LoweringConfig, stages_results: bool) -> Iterator[LoweringConfig]:
    for masks, (stages, staying, stores) in itertools.product((1, 0), _SLOTS):
        yield dataclasses.replace(
            tiling, stages=stages, halo_stages=staying, epilogue_stages=masks, store_stages=stores * stages_results
        )


def _counts(schedule: ChainSchedule, sizes: Mapping[Symbol, int], keys: int | None) -> tuple[int, int]:
    """Tiles, and the steps of each. `keys` stands in for the number that the sizes give."""
    height, step = schedule.config.workgroup[0], schedule.config.reduction
    keys = keys or count_at(schedule.keys.extent, sizes)
    tiles = count_at(trip_count(schedule.outer_loops), sizes) * -(-count_at(schedule.rows.extent, sizes) // height)
    return tiles, -(-keys // step)


def _split_counts(schedule: ChainSchedule, sizes: Mapping[Symbol, int], keys: int | None) -> set[int]:
    tiles, steps = _counts(schedule, sizes, keys)
    return {1, max(1, min(schedule.target.units // tiles, steps, _MOST_SHARES))}


def estimate_chain(schedule: ChainSchedule, sizes: Mapping[Symbol, int], splits: int, keys: int | None = None) -> float:
    config, chain, teams = schedule.config, schedule.chain, schedule.teams
    (tiles, whole_steps), height, stride = _counts(schedule, sizes, keys), config.workgroup[0], config.reduction
    steps: float = -(-whole_steps // splits)
    masked_steps = float(schedule.keys.extent.alignment % stride != 0)
    if schedule.weights.diagonals and splits == 1:
        masked_steps = (height + stride - math.gcd(height, stride)) / stride
        steps = min(steps, (steps + masked_steps) / 2)
    target, passes = schedule.target, count_at(trip_count(chain.keys[:-1]), sizes)
    waves = math.ceil(tiles * splits / target.units)
    together = min(config.occupancy, waves)
    if not target.copy_engine:
        rows = count_at(schedule.rows.extent, sizes)
        tile = (
            cpu_tile_cycles(schedule, rows / -(-rows // height), steps * passes)
            if target.is_cpu
            else lockstep_tile_cycles(schedule, steps * passes, together)
        )
        return tile * waves + target.launch_cycles * (splits > 1)
    depth = sum(map(schedule.depth_of, chain.products)) + len(chain.sums) * config.workgroup[1]
    matrix = config.subgroup[0] * stride * depth / (schedule.matrix or schedule.target).products_per_cycle
    if not schedule.matrix:  # small tiles load more for each product, and four subgroups run side by side
        matrix, teams = matrix * 4 * (1 + 6 / config.subgroup[0] + 12 / stride), teams // 4
    lanes = (
        stride
        / 2
        * (
            max(_CYCLES_FOR_A_WEIGHT, schedule.weights.operations)
            + _MASK_CYCLES * (masked_steps / steps + len(schedule.preloaded))
        )
    )
    overlapped = max(matrix, lanes) + _CONTENTION * min(matrix, lanes)
    copying = sum(x.bytes for x in set(schedule.passing.values())) / schedule.target.cache_bytes_per_cycle
    exposed = 0 if schedule.lags else _EXPOSURE * min(matrix, lanes)
    latency = (overlapped if schedule.lags else matrix + lanes) + _LOAD_CYCLES * bool(schedule.preloaded)
    step = max(teams * together * overlapped + exposed, latency, copying * together) + _STEP_CYCLES
    if schedule.pairs_tiles and splits == 1:
        row_tiles = -(-count_at(schedule.rows.extent, sizes) // height)
        waves = 2 * math.ceil(tiles // row_tiles * -(-row_tiles // 2) / schedule.target.units)
    tile = passes * steps * step + _TILE_CYCLES * (1 + _CONTENTION / 2 * (together - 1))
    return math.ceil(waves / together) * tile + _COMBINE_CYCLES * (splits > 1)
