"""What a GPU kernel does while the one before it is still running.

A buffer is *fixed* if no kernel of the program writes it, as with weights. Copies of fixed buffers go to a subgroup of
their own that does not wait, and the fixed buffers that lanes will read are fetched into the cache. Everything else
waits as late as it can.
"""

import dataclasses
from collections.abc import Collection

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.ir import buffer_of
from tilewright.distribute.synchronization import needs_one_lane
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Load
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, minimum, variable
from tilewright.indexing.maps import Bound
from tilewright.runtime.overlap import FETCHING_WORKGROUPS
from tilewright.targets import Target
from tilewright.thread.builder import Builder
from tilewright.thread.ir import AHEAD, AHEAD_SHARE, IS_INDEPENDENT, Address, Let, Value
from tilewright.tile import ir as tile
from tilewright.tile.ir import Role, Workgroup
from tilewright.tile.roles import divide_producer

_WAVES = 8  # a kernel with more workgroups for each unit hides its latencies anyway
_FEW_ELEMENTS = 1 << 14
_GRAIN_BYTES, _LEAST_SHARE_BYTES, _MOST_SHARE_BYTES = 16, 2 << 10, 64 << 10


class HeadStart:
    """Where one role waits for the kernel before, and where it lets the one after start."""

    def __init__(
        self, builder: Builder, workgroup: Workgroup, role: Role, fixed: Collection[Buffer], target: Target
    ) -> None:
        self._builder, self._number = builder, workgroup.number
        # The launch plan takes two writers of a buffer to be independent, but an update is not.
        statements = (x for other in workgroup.roles for x in tile.statements(other.body))
        updates = any(isinstance(x, tile.Store) and x.combiner for x in statements)
        is_free = ZERO if updates else IS_INDEPENDENT
        waits, only_copies = target.has_dependent_launch and not _may_start_early(role, fixed), needs_one_lane(role)
        self._has_waited = Value(DType.INT32, mutable=True) if waits and only_copies else None
        if self._has_waited:
            builder.move(self._has_waited, builder.index(is_free))
        self._fetches_ahead = target.has_dependent_launch and only_copies and role is workgroup.roles[0]
        self._starts_next_on_data = waits and not only_copies and _shares_units(workgroup, fixed, target)
        if waits and not only_copies:
            self._wait_unless(is_free)
            if not self._starts_next_on_data:
                builder.call("start_dependents")  # only after the wait, as the next kernel may not wait at all

    def before_copy(self) -> None:
        if self._has_waited:
            self._builder.add(Let(flag := variable("has_waited", 2), self._has_waited))
            self._wait_unless(flag)
            self._builder.move(self._has_waited, self._builder.index(ONE))

    def _wait_unless(self, flag: Index) -> None:
        with self._builder.when(Bound(flag, ONE)):
            self._builder.call("await_dependencies")

    def on_data(self) -> None:
        if self._starts_next_on_data:
            self._builder.call("start_dependents")

    def finish(self) -> None:
        if self._fetches_ahead:  # the copy engine works in order, so this comes after the kernel's own copies
            _fetch_ahead(self._builder, self._number)


def _shares_units(workgroup: Workgroup, fixed: Collection[Buffer], target: Target) -> bool:
    """Whether the next kernel would start beside this one, where its weights would hold up this one's first loads."""
    first, *others = workgroup.roles
    if not workgroup.number.extent.is_below(target.units + 1):
        return False
    if others:
        return (workgroup.occupancy or 1) > 1
    has_weights = any(not buffer.size.is_below(_FEW_ELEMENTS) for buffer in workgroup.parameters if buffer in fixed)
    return not has_weights and sum(isinstance(statement, tile.Combine) for statement in first.body) > 1


def with_early_copies(workgroup: Workgroup, fixed: Collection[Buffer]) -> Workgroup:
    def is_early(copy: tile.Statement) -> bool:
        return isinstance(copy, tile.BulkLoad) and copy.tensor_map.buffer in fixed

    roles = (divide_producer(x, "early", 1, is_early) if needs_one_lane(x) else (x,) for x in workgroup.roles)
    return dataclasses.replace(workgroup, roles=sum(roles, ()))


def lane_loads(role: Role) -> list[Load]:
    """From global memory."""
    statements = (x.store if isinstance(x, tile.StagedStore) else x for x in tile.statements(role.body))
    loads = scalar.loads(*(x.value for x in statements if isinstance(x, tile.Assign | tile.Store)))
    return [load for load in loads if buffer_of(load).space is Space.GLOBAL]


def _may_start_early(role: Role, fixed: Collection[Buffer]) -> bool:
    """Whether it is a producer that reads only fixed buffers."""
    statements = list(tile.statements(role.body))
    read = [
        *map(buffer_of, lane_loads(role)),
        *(x.tensor_map.buffer for x in statements if isinstance(x, tile.BulkLoad)),
    ]
    fills_only = any(isinstance(x, tile.Fill) for x in statements) and not any(
        isinstance(x, tile.Drain) for x in statements
    )
    return fills_only and all(buffer in fixed for buffer in read)


def prefetch(builder: Builder, workgroup: Workgroup, buffers: Collection[Buffer], target: Target) -> None:
    """One lane of each workgroup must run this. The first few share each buffer."""
    number = workgroup.number
    is_small = number.extent.constant and number.extent.constant <= _WAVES * target.units
    for buffer in buffers if is_small else ():
        grains = (buffer.size.constant or 0) * buffer.dtype.bytes // _GRAIN_BYTES
        share = max(_LEAST_SHARE_BYTES // _GRAIN_BYTES, -(-grains // min(number.extent.offset, target.units)))
        if grains and share * _GRAIN_BYTES <= _MOST_SHARE_BYTES:
            first = number % number.extent * share
            with builder.when(Bound(first, as_index(grains))):
                start = Address(buffer, first * (_GRAIN_BYTES // buffer.dtype.bytes))
                builder.call("prefetch", start, minimum(grains - first, share) * _GRAIN_BYTES)
    if not needs_one_lane(workgroup.roles[0]):
        _fetch_ahead(builder, number)


def _fetch_ahead(builder: Builder, number: Index) -> None:
    """The weights of a later launch, which this one's arguments name."""
    with builder.when(Bound(ZERO, AHEAD_SHARE), Bound(number, as_index(FETCHING_WORKGROUPS))):
        builder.call("prefetch", Address(AHEAD, number * AHEAD_SHARE), AHEAD_SHARE)
