"""Stores of a tile in registers: direct, or through staged memory."""

import itertools
from collections.abc import Sequence

from tilewright.dispatch.ir import buffer_of, read
from tilewright.distribute.functions import expand_functions
from tilewright.distribute.vectors import Evaluator, Lane, Point
from tilewright.graph.scalar import Load
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, variable
from tilewright.indexing.layout import Layout, Level, element_of
from tilewright.indexing.maps import open_bounds
from tilewright.thread.ir import Address
from tilewright.tile.ir import StagedStore, Store

_REGISTERS_AT_ONCE = 16
_PASSES_AT_ONCE = 4


def emit_stores(evaluate: Evaluator, stores: Sequence[Store]) -> None:
    """They have one layout. A register's values for all of them are worked out before any is stored."""
    lane, values = evaluate.lane, [expand_functions(store.value, evaluate.target) for store in stores]
    points = list(lane.points(stores[0].layout))
    for first in range(0, len(points), _REGISTERS_AT_ONCE):
        evaluate.prefetch(values, batch := points[first : first + _REGISTERS_AT_ONCE])
        for point in batch:
            for store, result in zip(stores, [evaluate(value, point) for value in values], strict=True):
                lookups = [(symbol, expand_functions(position, lane.target)) for symbol, position in store.lookups]
                for piece in evaluate.looked_up(lookups, point):
                    part = lane.builder.extract(result, piece.start, piece.width)
                    evaluate.store(store.buffer, store.offset, store.bounds, part, piece, store.combiner)


def emit_copy(lane: Lane, store: Store) -> None:
    """Any vector that cannot be shown to suit the asynchronous copy goes through registers."""
    builder, evaluate, load, copy = lane.builder, Evaluator(lane), store.value, lane.target.async_copy
    assert copy
    assert isinstance(load, Load)
    for point in lane.points(store.layout):
        width = evaluate.access_width(buffer_of(load), load.map.indices[0], load.map.bounds, point)
        if (size := width * load.dtype.bytes) < copy.least_bytes:
            evaluate.store(store.buffer, store.offset, store.bounds, evaluate(load, point), point)
            continue
        for piece in point.pieces(width):
            values = piece.narrowed(0, 1).values
            destination = store.offset.substitute(values) - (lane.lane * width if copy.is_linear else 0)
            source = Address(buffer_of(load), load.map.indices[0].substitute(values))
            with builder.when(*(bound.substitute(values) for bound in store.bounds)):
                is_inside = builder.test(*open_bounds(bound.substitute(values) for bound in load.map.bounds))
                name = "linear_copy" if copy.is_linear else "async_copy"
                builder.call(name, Address(store.buffer, destination), source, is_inside, size=size)


def emit_staged_store(lane: Lane, staged: StagedStore) -> None:
    """A subgroup's slots are its own, so it needs no barrier but among its lanes."""
    builder, piece, value = lane.builder, staged.piece, expand_functions(staged.store.value, lane.target)
    row, column = staged.store.layout.coordinates
    evaluate = Evaluator(lane)

    def corner(point: Point) -> tuple[Index, Index]:
        return point.values[row] // piece.major * piece.major, point.values[column] // piece.minor * piece.minor

    groups = [(at, list(points)) for at, points in itertools.groupby(lane.points(staged.store.layout), corner)]
    slots = max(count for count in range(1, staged.slots + 1) if len(groups) % count == 0)
    slot_size = staged.buffer.size // (staged.slots * staged.store.layout.count(Level.SUBGROUP))
    # A fence is slow, so one serves several pieces: all if they fit, or else half of the slots while the others drain.
    at_once = slots if slots == len(groups) else max(1, slots // 2) if slots % 2 == 0 else 1
    for first in range(0, len(groups), at_once):
        starts = [(lane.subgroup * staged.slots + n % slots) * slot_size for n in range(first, first + at_once)]
        batch = list(zip(starts, groups[first : first + at_once], strict=True))
        if staged.box:
            with builder.in_one_lane():
                builder.call("bulk_store_wait", pending=slots - at_once)
        builder.call("subgroup_barrier")
        for start, (_, points) in batch:
            evaluate.prefetch([value], points)
            offset = start + piece.offset(row % piece.major, column % piece.minor)
            for point, result in [(point, evaluate(value, point)) for point in points]:
                evaluate.store(staged.buffer, offset, (), result, point)
        if not staged.box:
            builder.call("subgroup_barrier")
            for start, (at, _) in batch:
                _carry_on(lane, staged, start, at)
            continue
        builder.call("async_fence")
        builder.call("subgroup_barrier")
        with builder.in_one_lane():
            for start, (at, _) in batch:
                coordinates = (index.substitute({row: at[0], column: at[1]}) for index in staged.box.coordinates)
                builder.call("bulk_store", staged.box.tensor_map, Address(staged.buffer, start), *coordinates)


def _carry_on(lane: Lane, staged: StagedStore, start: Index, corner: tuple[Index, Index]) -> None:
    """Store a staged piece with neighbouring lanes on neighbouring columns, in the widest vectors that are legal."""
    store, piece, evaluate = staged.store, staged.piece, Evaluator(lane)

    def passes(width: int) -> tuple[Symbol, list[tuple[Point, Index]]]:
        across = min(lane.target.lanes, piece.minor // width)
        lanes = lane.target.lanes // across, across
        layout = Layout.blocked((lanes[0], piece.minor), (1, 1), lanes, (1, width))
        turn, points = variable("turn", piece.major // lanes[0]), []
        for register in range(layout.count(Level.REGISTER)):
            row, column = layout.position(ZERO, lane.lane, register, element_of(width))
            row += turn * lanes[0]
            values = dict(zip(store.layout.coordinates, (corner[0] + row, corner[1] + column), strict=True))
            points.append((Point(register, 0, width, values), start + piece.offset(row, column)))
        return turn, points

    widest = min(lane.target.vector_bytes // staged.buffer.dtype.bytes, piece.size // lane.target.lanes)
    width = evaluate.access_width(store.buffer, store.offset, store.bounds, passes(widest)[1][0][0])
    turn, points = passes(width)
    with lane.builder.loop(turn, ZERO, turn.extent, ONE, _PASSES_AT_ONCE):
        for point, source in points:
            evaluate.store(
                store.buffer, store.offset, store.bounds, evaluate(read(staged.buffer, source), point), point
            )
