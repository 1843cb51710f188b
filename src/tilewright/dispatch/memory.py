"""Plans the workspace. Tensors whose lives do not overlap share a slot, which is as large as its largest tenant."""

import functools
from collections.abc import Mapping, Sequence

from tilewright.graph.ir import Tensor
from tilewright.indexing.expression import Index, maximum
from tilewright.indexing.maps import typical


def plan_memory(steps: Sequence[Mapping[Tensor, Index]]) -> tuple[dict[Tensor, int], list[Index]]:
    """From the bytes of each intermediate that each step touches, each one's slot and each slot's bytes."""
    last_use = {tensor: position for position, step in enumerate(steps) for tensor in step}
    slot_of: dict[Tensor, int] = {}
    tenants: list[dict[Index, None]] = []
    capacity: list[int] = []
    free: list[int] = []
    for position, step in enumerate(steps):
        for tensor, size in step.items():
            if tensor in slot_of:
                continue
            need = typical(size)
            if not free:
                free.append(len(tenants))
                tenants.append({})
                capacity.append(0)
            # Among equal fits the slot freed last wins, as it is the likeliest to be in cache.
            slot = min(reversed(free), key=lambda slot: (max(0, need - capacity[slot]), capacity[slot] > 4 * need))
            free.remove(slot)
            slot_of[tensor], tenants[slot][size], capacity[slot] = slot, None, max(capacity[slot], need)
        free += (slot_of[tensor] for tensor in step if last_use[tensor] == position)
    return slot_of, [functools.reduce(maximum, sizes) for sizes in tenants]
