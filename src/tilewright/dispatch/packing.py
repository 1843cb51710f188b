"""Lays constant operands out, at compile time, in the order and type in which their contraction reads them."""

import numpy as np

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.formation import indices_in
from tilewright.dispatch.ir import Call, Contraction, buffer_of, read
from tilewright.dtypes import Array
from tilewright.graph import interpreter, scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.scalar import Scalar
from tilewright.graph.words import elements_in_word
from tilewright.indexing.expression import Index, as_index, ceil_divide, round_up, variable
from tilewright.indexing.loops import Loops, Nest, Run
from tilewright.indexing.maps import Bound, flat_position, linearize, open_bounds, trip_count
from tilewright.mapping import release
from tilewright.runtime.arrays import LINE_BYTES, aligned_bytes
from tilewright.targets import Target

_MOST_GROWTH = 8  # padding makes a constant larger, but windows over one could make it huge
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

    def copy(self, array: Array) -> Array:
        if self._free.size < array.nbytes:
            self._free = aligned_bytes(max(self._block_bytes, array.nbytes))
        flat = self._free[: array.nbytes].view(array.dtype)
        flat.reshape(array.shape)[...] = array
        self._free = self._free[round_up(array.nbytes, LINE_BYTES).offset :]
        return flat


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
    group = (
        elements_in_word(contraction.left.dtype) if target.dot_for(*(x.dtype for x in contraction.node.children)) else 1
    )
    constants: dict[Buffer, Tensor] = {}

    inner = depth.loops[-1]
    padded = variable(inner.name, round_up(inner.extent, group))
    depth, inside = Run((*depth.loops[:-1], padded)), open_bounds([Bound(padded, inner.extent)])

    def pack(operand: Scalar) -> Scalar:
        value = scalar.masked(scalar.substitute(scalar.substitute(operand, values), {inner: padded}), inside)
        if operand not in packable:
            return value
        is_right = operand is contraction.right
        free = Run(contraction.columns if is_right else contraction.rows)
        batch = tuple(loop for loop in contraction.batch if loop in operand.symbols)
        panel, length = _arrangement(target, operand, free.extent, depth.inner_extent, is_right)
        array, offset = _packed(value, call, batch, free, depth, panel, length, group if is_right else 1)
        constant = Constant(arena.copy(array))
        release(*(interpreter.constant_array(call.arguments[buffer_of(load)]) for load in scalar.loads(operand)))
        buffer = Buffer("right" if is_right else "left", constant.dtype, constant.size, Space.GLOBAL)
        constants[buffer] = constant
        return read(buffer, offset)

    return call.with_dispatch(call.dispatch.with_reduction(contraction.node.over(depth.loops, pack)), constants)


def _arrangement(target: Target, operand: Scalar, width: Index, inner: Index, is_right: bool) -> tuple[int, int]:
    """The panel width along the free loops, and the length that the innermost depth loop is padded to."""
    aligned = target.vector_bytes // operand.dtype.bytes
    if is_right and target.is_cpu:
        return register_tile(target, width)[1], inner.offset
    if is_right and not target.matrix_for(operand.dtype):
        return round_up(width, aligned).offset, inner.offset  # fused multiply-adds take vectors along the columns
    return 1, round_up(inner, 1 if target.is_cpu else aligned).offset


def _packed(
    operand: Scalar, call: Call, batch: Loops, free: Run, depth: Run, panel: int, length: int, group: int
) -> tuple[Array, Index]:
    """The operand as [batch, panels, depth, panel width, group], and the offset of each of its elements there."""
    panels, within = variable("panel", ceil_divide(free.extent, panel)), variable("within", panel)
    position = panels * panel + within
    body = scalar.masked(scalar.substitute(operand, free.values(position)), free.bounds(position))
    sources = {load.source: interpreter.constant_array(call.arguments[buffer_of(load)]) for load in scalar.loads(body)}
    array = interpreter.evaluate((*batch, panels, *depth.loops, within), body, sources.__getitem__, {})
    if padding := length - depth.inner_extent.offset:
        array = np.pad(array, [*[(0, 0)] * (array.ndim - 2), (0, padding), (0, 0)])
    array = array.reshape(*array.shape[:-2], length // group, group, panel).swapaxes(-1, -2)
    across, (*outer, inner) = flat_position(free.loops), depth.loops
    at = *batch, across // panel, *outer, inner // group, across % panel, inner % group
    return array, linearize(at, tuple(map(as_index, array.shape)))
