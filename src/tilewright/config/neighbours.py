"""Makes room on a unit for two small contractions that run one after the other.

A kernel starts on its weights while the one before it runs, but only if both fit. One that does not fit starts cold,
which costs more than shallower rings do.
"""

import itertools
from collections.abc import Callable

from tilewright.config.contraction import ContractionSchedule
from tilewright.config.cost import Estimate
from tilewright.config.lowering import LoweringConfig
from tilewright.config.schedules import schedules_of
from tilewright.config.selection import Variant
from tilewright.config.staged import STAGING_ALIGNMENT
from tilewright.dispatch.ir import Call, Dispatch
from tilewright.targets import Target

_LEAST_BYTES = 2 << 20  # of weights; fewer arrive soon enough from a cold start


def share_units(
    calls: list[Call], variants_of: Callable[[Dispatch], list[Variant]], target: Target
) -> dict[Dispatch, list[Variant]]:
    """New variants for the dispatches that should take only half of a unit."""
    if not target.has_dependent_launch:
        return {}
    written = {tensor for call in calls for tensor in call.writes}

    def weight_bytes(call: Call) -> int:
        fixed = (buffer for buffer in call.dispatch.streamed if call.arguments[buffer] not in written)
        return sum((buffer.size.constant or 0) * buffer.dtype.bytes for buffer in fixed)

    pairs = (pair for pair in itertools.pairwise(calls) if weight_bytes(pair[1]) >= _LEAST_BYTES)
    changed = {}
    for pair in dict.fromkeys((first.dispatch, second.dispatch) for first, second in pairs):
        variants = [variants_of(dispatch)[0] for dispatch in pair]
        if not all(variant.roomy for variant in variants):
            continue
        sizes = [_staged_bytes(x, variant.config, target) for x, variant in zip(pair, variants, strict=True)]
        if all(sizes) and sum(sizes) > target.staging_bytes - STAGING_ALIGNMENT:
            for dispatch, variant, size in zip(pair, variants, sizes, strict=True):
                if variant.roomy and 2 * size > target.staging_bytes - STAGING_ALIGNMENT:
                    changed[dispatch] = [Variant(variant.roomy)]
    return changed


def _staged_bytes(dispatch: Dispatch, config: LoweringConfig, target: Target) -> int:
    """0 unless it is one kernel of one wave."""
    schedule, *others = schedules_of(dispatch, target, config)
    assert isinstance(schedule, ContractionSchedule)
    is_one_wave = Estimate(dispatch, schedule, {}).tiles * config.splits <= target.units
    return schedule.staging_bytes if is_one_wave and not others else 0
