"""Lays constant operands out, at compile time, in the order and type in which their contraction reads them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.formation import indices_in
from tilewright.dispatch.ir import Call, Contraction, buffer_of, read
from tilewright.dtypes import Array, DType
from tilewright.graph import interpreter, scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.scalar import Scalar
from tilewright.graph.words import elements_in_word
from tilewright.indexing.expression import Index, as_index, ceil_divide, minimum, round_up, variable
from tilewright.indexing.loops import Loops, Nest, Run
from tilewright.indexing.maps import Bound, extents, flat_position, linearize, open_bounds, trip_count
from tilewright.mapping import release
from tilewright.runtime.arrays import LINE_BYTES, aligned_bytes
from tilewright.targets import Target

_MOST_GROWTH = 8  # padding makes a constant larger, but windows over one could make it huge
_CHUNK_ELEMENTS = 1 << 20
_MOST_ROWS = 12  # each row of a register tile may need an address register


def register_tile(target: Target, columns: Index) -> tuple[int, int]:
    """The accumulator block of a CPU core. Its width is also that of the panels that right operands are packed in."""

    def tile(vectors: int) -> tuple[int, int]:
        spare = vectors + 1  # one row of the right operand and one broadcast element of the left
        return min(_MOST_ROWS, (target.registers - spare) // vectors), vectors * target.float_vector

    def cost(tile: tuple[int, int]) -> float:
        rows, vectors = tile[0], tile[1] // target.float_vector
        waste = 1 if not columns.constant else round_up(columns, tile[1]).offset / columns.constant
        return waste * (1 + (rows + vectors) / (rows * vectors) / 2) * (1 + 1 / rows / vectors) * (1 + rows / 200)

    return min((tile(vectors) for vectors in range(1, 5) if tile(vectors)[0] >= 6), key=cost)


def pack_constants(calls: list[Call], target: Target) -> list[Call]:
    sources = {x for call in calls if call.dispatch.contraction for x in call.reads if isinstance(x, Constant)}
    arena = _Arena(sum(x.array.nbytes for x in sources))
    return [_pack_call(x, x.dispatch.contraction, target, arena) if x.dispatch.contraction else x for x in calls]


class _Arena:
    """Keeps arrays side by side, so that small ones get huge pages too. What it leaves untouched takes no memory."""

    def __init__(self, expected_bytes: int) -> None:
        self._block_bytes, self._free = expected_bytes, aligned_bytes(0)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        count = math.prod(shape) * dtype.bytes
        if self._free.size < count:
            self._free = aligned_bytes(max(self._block_bytes, count))
        taken, self._free = self._free[:count], self._free[round_up(count, LINE_BYTES).offset :]
        taken[...] = 0
        return taken.view(dtype.numpy).reshape(shape)


def _pack_call(call: Call, contraction: Contraction, target: Target, arena: _Arena) -> Call:
    def is_packable(operand: Scalar) -> bool:
        sources = [call.arguments[buffer_of(load)] for load in scalar.loads(operand)]
        count = trip_count([*(x for x in call.dispatch.loops if x in operand.symbols), *contraction.depth]).constant
        if (
            not count
            or any(symbol.is_size for symbol in operand.symbols)
            or trip_count(contraction.depth).constant is None
        ):
            return False
        return all(isinstance(source, Constant) for source in sources) and count <= _MOST_GROWTH * sum(
            x.size.offset for x in sources
        )

    packable = [operand for operand in contraction.node.children if is_packable(operand)]
    if not packable:
        return call
    # Packing makes any order contiguous, so only the other operand keeps depth loops apart.
    others = [operand for operand in contraction.node.children if operand not in packable]
    depth = Run(tuple(Nest(contraction.depth, indices_in(*others)).merge_contiguous().loops))
    values = Run(contraction.depth).values(flat_position(depth.loops))
    # A dot instruction takes whole words, in which neighbours along the depth lie side by side.
    has_dot = target.dot_for(contraction.left.dtype, contraction.right.dtype)
    group, inner = elements_in_word(contraction.left.dtype) if has_dot else 1, depth.loops[-1]
    padded = variable(inner.name, round_up(inner.extent, group))
    depth, inside = Run((*depth.loops[:-1], padded)), open_bounds([Bound(padded, inner.extent)])
    constants: dict[Buffer, Tensor] = {}

    def pack(operand: Scalar) -> Scalar:
        value = scalar.masked(scalar.substitute(scalar.substitute(operand, values), {inner: padded}), inside)
        if operand not in packable:
            return value
        is_right = operand is contraction.right
        free = Run(contraction.columns if is_right else contraction.rows)
        batch = tuple(loop for loop in contraction.batch if loop in operand.symbols)
        panel, length = _arrangement(target, operand, free.extent, depth.inner_extent, is_right)
        layout = _Layout(batch, free, depth.loops, panel, length, group if is_right else 1)
        array = arena.zeros(layout.shape, value.dtype)
        layout.fill(array, value, lambda buffer: interpreter.constant_array(call.arguments[buffer]))
        constant = Constant(array.reshape(-1))
        release(*(interpreter.constant_array(call.arguments[buffer_of(load)]) for load in scalar.loads(operand)))
        buffer = Buffer("right" if is_right else "left", constant.dtype, constant.size, Space.GLOBAL)
        constants[buffer] = constant
        return read(buffer, layout.offset)

    return call.with_dispatch(call.dispatch.with_reduction(contraction.node.over(depth.loops, pack)), constants)


def _arrangement(target: Target, operand: Scalar, width: Index, inner: Index, is_right: bool) -> tuple[int, int]:
    """The panel width along the free loops, and the length that the innermost depth loop is padded to."""
    aligned = target.vector_bytes // operand.dtype.bytes
    if is_right and target.is_cpu:
        return register_tile(target, width)[1], inner.offset
    if is_right and not target.matrix_for(operand.dtype):
        return round_up(width, aligned).offset, inner.offset  # fused multiply-adds take vectors along the columns
    return 1, round_up(inner, 1 if target.is_cpu else aligned).offset


class _Layout(NamedTuple):
    """Of a packed operand: [batch, panels, depth, panel width, group]."""

    batch: Loops
    free: Run
    depth: Loops
    panel: int
    length: int  # of the innermost depth loop, with its padding
    group: int  # neighbours along that loop that lie side by side

    @property
    def shape(self) -> tuple[int, ...]:
        outer = *extents(self.batch), ceil_divide(self.free.extent, self.panel), *extents(self.depth[:-1])
        return *(extent.offset for extent in outer), self.length // self.group, self.panel, self.group

    @property
    def offset(self) -> Index:
        across, (*outer, inner) = flat_position(self.free.loops), self.depth
        at = *self.batch, across // self.panel, *outer, inner // self.group, across % self.panel, inner % self.group
        return linearize(at, tuple(map(as_index, self.shape)))

    def fill(self, array: Array, operand: Scalar, array_of: Callable[[Any], Array]) -> None:
        """A few panels at a time, so that it needs little memory besides."""
        count, within = array.shape[len(self.batch)], variable("within", self.panel)
        at_once, words = max(1, count * _CHUNK_ELEMENTS // array.size), self.depth[-1].extent.offset // self.group
        for first in range(0, count, at_once):
            panels = variable("panel", min(at_once, count - first))
            position = (first + panels) * self.panel + within
            # To read past the end of an array, the interpreter would copy all of it.
            place = minimum(position, self.free.extent - 1) if first else position
            body = scalar.masked(scalar.substitute(operand, self.free.values(place)), self.free.bounds(position))
            values = interpreter.evaluate((*self.batch, panels, *self.depth, within), body, array_of, {})
            part = array[(*[slice(None)] * len(self.batch), slice(first, first + at_once))][..., :words, :, :]
            part[...] = values.reshape(*values.shape[:-2], words, self.group, self.panel).swapaxes(-1, -2)
