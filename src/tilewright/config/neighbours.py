"""Configs for small contractions that start on their weights while the kernel before them runs.

The cost model ranks a kernel that starts cold. With the weights on their way already, narrower tiles on more units are
faster. And two contractions in a row must fit on one unit, or the second starts cold after all, which costs more than
shallower rings do.
"""

import functools
import itertools
import math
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


def suit_neighbours(
    calls: list[Call], variants_of: Callable[[Dispatch], list[Variant]], target: Target
) -> dict[Dispatch, list[Variant]]:
    """New variants for some of the dispatches."""
    if not target.has_dependent_launch:
        return {}
    written = {tensor for call in calls for tensor in call.writes}

    def has_weights(call: Call) -> bool:
        fixed = (buffer for buffer in call.dispatch.streamed if call.arguments[buffer] not in written)
        return sum((buffer.size.constant or 0) * buffer.dtype.bytes for buffer in fixed) >= _LEAST_BYTES

    @functools.cache
    def narrowest(dispatch: Dispatch, occupancy: int) -> tuple[LoweringConfig, int] | None:
        """With its staged bytes."""
        best = variants_of(dispatch)[0]
        if not best.rivals or not _staged_bytes(dispatch, best.config, target):
            return None
        configs = sorted((x for x in best.rivals if x.occupancy == occupancy), key=lambda x: math.prod(x.workgroup))
        return next(((x, size) for x in configs if (size := _staged_bytes(dispatch, x, target))), None)

    pairs = {(x.dispatch, y.dispatch): None for x, y in itertools.pairwise(calls) if has_weights(y)}
    chosen = {second: whole for _, second in pairs if (whole := narrowest(second, 1))}
    for pair in pairs:
        sizes = [whole[1] for dispatch in pair if (whole := narrowest(dispatch, 1))]
        halves = {dispatch: half for dispatch in pair if (half := narrowest(dispatch, 2))}
        if sum(sizes) > target.staging_bytes - STAGING_ALIGNMENT and halves.keys() == set(pair):
            chosen |= halves
    return {dispatch: [Variant(config)] for dispatch, (config, _) in chosen.items()}


def _staged_bytes(dispatch: Dispatch, config: LoweringConfig, target: Target) -> int:
    """0 unless it is one kernel of one wave."""
    schedule, *others = schedules_of(dispatch, target, config)
    assert isinstance(schedule, ContractionSchedule)
    is_one_wave = Estimate(dispatch, schedule, {}).tiles * config.splits <= target.units
    return schedule.staging_bytes if is_one_wave and not others else 0
