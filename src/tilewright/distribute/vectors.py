"""Evaluates a tile's scalar expression for the vectors that one lane holds.

A layout turns the tile's coordinates into expressions of the lane and of the position in a vector. An access whose
offset then steps by one along the vector, and whose bounds hold for all of it or none, is one wide instruction.
Anything else is cut into narrower ones on a GPU, and left to masks and gathers on a CPU.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.ir import buffer_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.folds import Recomputed, Search
from tilewright.graph.scalar import Scalar
from tilewright.graph.words import Word
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, variable
from tilewright.indexing.layout import Layout, Level, element_of
from tilewright.indexing.maps import Bound, Bounds, open_bounds, symbols_of
from tilewright.program import fault_code
from tilewright.targets import Target
from tilewright.thread import ir
from tilewright.thread.builder import Builder
from tilewright.thread.ir import STATUS, Value
from tilewright.tile.ir import Fragment, RowFragment

_SEARCH_BITS = 40  # of the longest row that memory could hold


class Point(NamedTuple):
    """Some consecutive elements of one register."""

    register: int
    start: int
    width: int
    values: dict[Symbol, Index]

    def narrowed(self, start: int, width: int) -> Point:
        element = {element_of(self.width): element_of(width) % width + start}
        values = {symbol: value.substitute(element) for symbol, value in self.values.items()}
        return Point(self.register, self.start + start, width, values)

    def pieces(self, width: int) -> list[Point]:
        return [self] if width == self.width else [self.narrowed(start, width) for start in range(0, self.width, width)]

    def width_of(self, *parts: Index | Bound) -> int:
        return self.width if element_of(self.width) in symbols_of(parts) else 1


@dataclass(eq=False)
class Held(Scalar):
    """A value that has been emitted already."""

    value: Value

    def __post_init__(self) -> None:
        self.dtype = self.value.dtype


class Lane:
    """What stays the same for one role: who the lane is, and the registers of its fragments."""

    def __init__(self, builder: Builder, target: Target, subgroup: Index, lane: Index) -> None:
        self.builder, self.target, self.subgroup, self.lane = builder, target, subgroup, lane
        self._registers: dict[Fragment, list[Value]] = {}
        self._rows: dict[Layout, list[Index]] = {}
        self.serial_numbers = itertools.count()

    def registers(self, fragment: Fragment) -> list[Value]:
        if fragment not in self._registers:
            width, count = fragment.layout.count(Level.ELEMENT), fragment.layout.count(Level.REGISTER)
            self._registers[fragment] = [Value(fragment.dtype, width, mutable=True) for _ in range(count)]
        return self._registers[fragment]

    def register_for_row(self, fragment: RowFragment, point: Point) -> Value:
        row = fragment.layout.coordinates[0]
        if fragment.layout not in self._rows:
            self._rows[fragment.layout] = [own.values[row] for own in self.points(fragment.layout)]
        return self.registers(fragment)[self._rows[fragment.layout].index(point.values[row])]

    def points(self, layout: Layout) -> Iterator[Point]:
        width = layout.count(Level.ELEMENT)
        for register in range(layout.count(Level.REGISTER)):
            position = layout.position(self.subgroup, self.lane, register, element_of(width))
            yield Point(register, 0, width, dict(zip(layout.coordinates, position, strict=True)))


class Evaluator:
    """Emits expressions in straight-line code. A value that several registers or statements share is computed once."""

    def __init__(self, lane: Lane) -> None:
        self.lane, self.builder, self.target = lane, lane.builder, lane.target
        self._results: dict[tuple[Scalar, tuple[Index, ...]], Value] = {}

    def __call__(self, root: Scalar, point: Point) -> Value:
        """Without recursion through operations, since expanded functions make chains of thousands."""
        values: dict[Scalar, Value] = {}
        stack = [root]
        while stack:
            if (node := stack[-1]) not in values:
                key = node, tuple(value for symbol, value in point.values.items() if symbol in node.symbols)
                if key in self._results:
                    values[node] = self._results[key]
                elif not isinstance(node, scalar.Apply):
                    values[node] = self._results[key] = self._emit(node, point)
                elif missing := [operand for operand in reversed(node.operands) if operand not in values]:
                    stack += missing
                    continue
                else:
                    operands = map(values.__getitem__, node.operands)
                    values[node] = self._results[key] = self.builder.compute(node.operation, node.dtype, *operands)
            stack.pop()
        return values[root]

    def forget(self, *written: Fragment | Buffer) -> None:
        """Drop what was computed from their old values. Operands come before their users."""
        stale: set[object] = set(written)
        for key in list(self._results):
            node = key[0]
            if not stale.isdisjoint((node, *node.children)) or (isinstance(node, scalar.Load) and node.source in stale):
                stale.add(node)
                del self._results[key]

    def prefetch(self, nodes: Sequence[Scalar], points: Sequence[Point]) -> None:
        """Issue the global loads of several registers together, so that their latencies overlap."""
        for load, point in itertools.product(early_loads(nodes), points):
            self(load, point)

    def _emit(self, node: Scalar, point: Point) -> Value:
        match node:
            case scalar.Literal():
                self.builder.add(ir.Constant(result := Value(node.dtype), node.bits))
                return result
            case scalar.IndexValue():
                index = node.index.substitute(point.values)
                self.builder.add(ir.IndexOf(result := Value(node.dtype, point.width_of(index)), index))
                return result
            case scalar.Within():
                return self._test(node.bounds, point)
            case scalar.Check():
                return self._check(node, point)
            case scalar.Load():
                return self._joined([x for at in self.looked_up(node.lookups, point) for x in self._load(node, at)])
            case Search():
                groups = [point.pieces(1)] if self.target.is_cpu else [[piece] for piece in point.pieces(1)]
                return self._joined([count for pieces in groups for count in self._search(node, pieces)])
            case Recomputed():
                return self._recomputed(node, point)
            case Word():
                return self._word(node, point)
            case Held():
                return node.value
            case RowFragment():
                return self.lane.register_for_row(node, point)
            case Fragment():
                return self.builder.extract(self.lane.registers(node)[point.register], point.start, point.width)
        raise AssertionError(node)

    def _word(self, node: Word, point: Point) -> Value:
        """Elements that lie side by side are read as one longer vector."""
        count, width = node.position.extent.offset, point.width_of(*(point.values.get(x, x) for x in node.symbols))
        element = element_of(width * count)
        values = {x: at.substitute({element_of(point.width): element // count}) for x, at in point.values.items()}
        longer = Point(point.register, 0, width * count, values | {node.position: element % count})
        offsets = [load.map.indices[0].substitute(longer.values) for load in scalar.loads(node)]
        if {offset.stride(element) for offset in offsets} - {ZERO} != {ONE}:
            return self(node.spelled_out(), point)
        self.builder.call("as_words", self(node.operand, longer), results=[result := Value(node.dtype, width)])
        return result

    def _test(self, bounds: Bounds, point: Point) -> Value:
        bounds = _placed(bounds, point)
        self.builder.add(ir.Test(result := Value(DType.BOOL, point.width_of(*bounds)), bounds))
        return result

    def _check(self, node: scalar.Check, point: Point) -> Value:
        fails = self(scalar.within(node.bounds) & ~node.condition, point)
        with self.builder.when(reduce_vector(self.builder, fails, "or")):
            self.builder.add(
                ir.Constant(code := Value(STATUS.dtype), scalar.literal(fault_code(node.message), STATUS.dtype).bits)
            )
            self.builder.add(ir.Store(code, STATUS, ZERO, ()))
        return self(node.condition, point)

    def _joined(self, parts: list[Value]) -> Value:
        return parts[0] if len(parts) == 1 else self.builder.compute("join", parts[0].dtype, *parts)

    def _bound(self, symbol: Symbol, value: Value, point: Point) -> Point:
        renamed = variable(f"{symbol}_{next(self.lane.serial_numbers)}", symbol.extent)
        self.builder.add(ir.Let(renamed, value))
        return point._replace(values=point.values | {symbol: renamed})

    def looked_up(self, lookups: Sequence[tuple[Symbol, Scalar]], point: Point) -> Iterator[Point]:
        """The point with the lookups' variables bound: whole, or if they differ along the vector, in elements."""
        found = {symbol: self(value, point) for symbol, value in lookups}
        for piece in point.pieces(1) if any(value.width > 1 for value in found.values()) else [point]:
            for symbol, value in found.items():
                piece = self._bound(symbol, self.builder.extract(value, piece.start - point.start, 1), piece)
            yield piece

    def _search(self, node: Search, points: list[Point]) -> list[Value]:
        """The count is built from its highest bit down, so that every lane takes the same number of steps.

        A CPU halves the range instead. No branch then depends on data, and several searches advance together.
        """
        length, is_cpu = node.position.extent, self.target.is_cpu
        bits = next((n for n in range(_SEARCH_BITS) if length.is_below(1 << n)), _SEARCH_BITS)
        bit, limit = variable(f"bit{next(self.lane.serial_numbers)}", bits), scalar.index_value(length)
        self.prefetch([node], points)
        zero = self(scalar.literal(0, node.dtype), points[0])
        counts = [self.builder.move(Value(node.dtype, mutable=True), zero) for _ in points]
        if is_cpu:
            step = scalar.apply("shift_right", scalar.apply("shift_right", limit, scalar.index_value(bit)) + 1, 1)
        else:
            step = scalar.apply("shift_left", 1, scalar.index_value(bit.extent - 1 - bit))
        is_inside = step > 0 if is_cpu else scalar.apply("less_equal", Held(counts[0]) + step, limit)
        with self.builder.loop(bit, ZERO, bit.extent, ONE):
            inner = self._nested()
            with self.builder.when(inner(is_inside, points[0])):
                for count, point in zip(counts, points, strict=True):
                    longer = Held(count) + step
                    holds = Held(inner(node.condition, inner._bound(node.position, inner(longer - 1, point), point)))
                    self.builder.move(count, inner(scalar.select(holds, longer, Held(count)), point))
        return counts

    def _recomputed(self, node: Recomputed, point: Point) -> Value:
        builder, is_finite = self.builder, scalar.apply("abs", node.value) < math.inf
        result = builder.move(Value(node.dtype, point.width, mutable=True), self(node.value, point))
        with builder.when(reduce_vector(builder, self(~is_finite, point), "or")):
            total = Value(node.dtype, point.width, mutable=True)
            builder.move(total, self._nested()(scalar.literal(0, node.dtype), point))
            with builder.loop(node.position, ZERO, node.position.extent, ONE):
                builder.move(total, self._nested()(Held(total) + node.term, point))
            builder.move(result, self._nested()(scalar.select(is_finite, node.value, Held(total)), point))
        return result

    def _nested(self) -> Evaluator:
        """For an inner block, whose values are not in scope after it."""
        inner = Evaluator(self.lane)
        inner._results = dict(self._results)
        return inner

    def _load(self, node: scalar.Load, point: Point) -> Iterator[Value]:
        for _, width, offset, bounds in self._accesses(buffer_of(node), node.map.indices[0], node.map.bounds, point):
            part = Value(node.dtype, width)
            if any(bound.never_holds for bound in bounds):
                self.builder.add(ir.Constant(part, bytes(node.dtype.bytes)))
            else:
                self.builder.add(ir.Load(part, buffer_of(node), offset, bounds))
            yield part

    def store(
        self, buffer: Buffer, offset: Index, bounds: Bounds, value: Value, point: Point, combiner: str | None = None
    ) -> None:
        if point.width_of(offset.substitute(point.values)) < point.width:  # a reduced vector holds one result
            point = point.narrowed(0, 1)
        for start, width, at, open_ones in self._accesses(buffer, offset, bounds, point):
            if not any(bound.never_holds for bound in open_ones):
                part = self.builder.extract(value, start, width)
                part = part if part.width == width else self.builder.move(Value(part.dtype, width), part)
                self.builder.add(ir.Store(part, buffer, at, open_ones, combiner))

    def access_width(self, buffer: Buffer, offset: Index, bounds: Bounds, point: Point) -> int:
        return self._accesses(buffer, offset, bounds, point)[0][1]

    def _accesses(
        self, buffer: Buffer, offset: Index, bounds: Bounds, point: Point
    ) -> list[tuple[int, int, Index, Bounds]]:
        """The widest legal cut of an access: each piece's first element, width, offset and bounds."""

        def cut(width: int) -> Iterator[tuple[int, int, Index, Bounds]]:
            for piece in point.pieces(width):
                yield piece.start - point.start, width, offset.substitute(piece.values), _placed(bounds, piece)

        def is_legal(access: tuple[int, int, Index, Bounds]) -> bool:
            _, width, at, open_ones = access
            element = element_of(width)
            is_dense = at.stride(element) is ONE and (at - element).alignment % width == 0
            return (
                is_dense
                and element not in symbols_of(open_ones)
                and width * buffer.dtype.bytes <= self.target.vector_bytes
            )

        (whole,) = cut(point.width)
        if point.width_of(whole[2], *whole[3]) == 1:
            return [(0, 1, *whole[2:])]
        if self.target.is_cpu:
            return [whole]
        width = point.width
        while width > 1 and not all(map(is_legal, cut(width))):
            width //= 2
        return list(cut(width))


def early_loads(nodes: Sequence[Scalar]) -> list[scalar.Load]:
    """Those from global memory, less the ones that an inner loop repeats."""
    searched = {x.position for x in scalar.walk(*nodes) if isinstance(x, Search | Word | Recomputed)}
    return [x for x in scalar.loads(*nodes) if buffer_of(x).space is Space.GLOBAL and searched.isdisjoint(x.symbols)]


def _placed(bounds: Bounds, point: Point) -> Bounds:
    """The bounds at a point. One that an aligned vector cannot straddle is tested on the first element alone."""
    element = element_of(point.width)

    def uniform(bound: Bound) -> Bound:
        first = bound.position - element
        is_aligned = first.alignment % point.width == 0 and bound.extent.alignment % point.width == 0
        return Bound(first, bound.extent) if is_aligned and element not in first.symbols else bound

    return open_bounds(uniform(bound.substitute(point.values)) for bound in bounds)


def reduce_vector(builder: Builder, vector: Value, combiner: str) -> Value:
    while vector.width > 1:
        half = vector.width // 2
        vector = builder.compute(
            combiner, vector.dtype, builder.extract(vector, 0, half), builder.extract(vector, half, half)
        )
    return vector
