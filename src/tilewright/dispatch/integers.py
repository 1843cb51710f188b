"""Sums of products of bytes, whether a model takes them in integers or between dequantisations.

With a dot instruction, the zeros and the scales move out of the sum, which then reads the bytes as they are:

    sum(k: (x[i, k] - a) * s * (w[k, j] - b) * t)
        ->    (contract(k: x[i, k], w[k, j]) - a * sum(k: w[k, j] - b) - b * sum(k: x[i, k])) * s * t

Without one, an integer sum is cut into runs that float32 adds up exactly, so that the kernels for floats can do it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilewright.dispatch.ir import windows_of
from tilewright.dtypes import DType
from tilewright.graph import interpreter, scalar
from tilewright.graph.ir import Constant, Graph, Structured, Tensor, compute, new_loops, stored, tensor_of
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.scalar import Apply, Contract, Literal, Load, Reduce, Scalar
from tilewright.indexing.expression import as_index, ceil_divide
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import Bound, Bounds, IndexMap, open_bounds, trip_count
from tilewright.targets import Target

BYTES = DType.UINT8, DType.INT8  # of the two operands of a dot instruction
MOST_TERMS = 1 << 15  # so many products of differences of bytes fit int32
_EXACT_TERMS = 256  # and so many add up exactly in float32
_NO_ZERO = scalar.literal(0, DType.INT32)


class Quantized(NamedTuple):
    """`(byte - zero) * scale` where the bounds hold, and 0 elsewhere. Only the byte varies along the sum."""

    byte: Scalar
    zero: Scalar = _NO_ZERO  # in int32, and within the range of the byte
    scale: Scalar | None = None
    bounds: Bounds = ()

    @property
    def padded(self) -> Scalar:
        """The byte, which outside the bounds is the zero."""
        if self.zero is _NO_ZERO:
            return scalar.masked(self.byte, self.bounds)
        inside, zero = scalar.restrict(self.byte, self.bounds), scalar.cast(self.zero, self.byte.dtype)
        return scalar.select(scalar.within(self.bounds), inside, zero)

    def in_type(self, dtype: DType) -> Quantized:
        if self.byte.dtype is dtype:
            return self
        flipped = scalar.apply("xor", scalar.bitcast(self.byte, DType.UINT8), 128)
        return self._replace(byte=scalar.bitcast(flipped, dtype), zero=self.zero + (-128 if dtype.is_signed else 128))


def multiply_bytes(graph: Graph, target: Target) -> Graph:
    has_dot = bool(target.dot_for(*BYTES))
    in_floats = functools.cache(lambda x: compute(x.shape, lambda at: scalar.cast(x.read(at), DType.FLOAT32)))

    def rewritten(op: Structured) -> Scalar | None:
        match op.body:
            case Reduce("add", depth, Apply("multiply", DType.INT32, sides)):
                pass
            case Contract(depth) if has_dot and trip_count(depth).is_below(MOST_TERMS + 1):
                sides = op.body.children
            case _:
                return None
        left, right = (_as_quantized(side, depth) for side in sides)
        if not left or not right:
            return None
        if not has_dot:
            return _in_exact_runs(op, depth, sides, in_floats)
        if left.byte.dtype is right.byte.dtype:  # the sum of the constant side costs nothing, so the other gets a zero
            types = BYTES[::-1] if _is_constant(left.byte) else BYTES
            left, right = left.in_type(types[0]), right.in_type(types[1])
        return product_of(op, depth, left, right)

    bodies = functools.cache(rewritten)
    if not any(isinstance(x, Structured) and bodies(x) for x in graph.tensors()):
        return graph
    return graph.transform(lambda op: Structured(op.axes, body, op.name) if (body := bodies(op)) else op)


def product_of(op: Structured, depth: Loops, left: Quantized, right: Quantized) -> Scalar:
    """A new body for an op that sums their products over `depth`."""

    def total(term: Scalar) -> Scalar:
        return stored(Reduce("add", depth, term), [x for x in op.axes if x in term.symbols], op.name)

    left, right = (x._replace(zero=_settled(x.zero)) for x in (left, right))
    sums: Scalar = stored(Contract(depth, left.padded, right.padded), op.axes, op.name)
    if left.zero is not _NO_ZERO:
        sums -= left.zero * total(scalar.cast(right.padded, DType.INT32) - right.zero)
    if right.zero is not _NO_ZERO:
        sums -= right.zero * total(scalar.cast(left.padded, DType.INT32))
    return functools.reduce(Scalar.__mul__, filter(None, (left.scale, right.scale)), scalar.cast(sums, op.dtype))


def _as_quantized(value: Scalar, depth: Loops) -> Quantized | None:
    """Looks through the elementwise ops that lead from a byte to `value`."""
    match value:
        case Load(source, at, ()) if value.dtype in BYTES:
            return Quantized(Load(source, IndexMap(at.indices), ()), bounds=at.bounds)
        case Load(Structured() as source, at, ()) if not source.body.depth:
            found = _as_quantized(source.element(IndexMap(at.indices)), depth)
            return found and found._replace(bounds=found.bounds + at.bounds)
        case Apply("cast", DType.INT32 | DType.FLOAT32, (narrow,)) if not narrow.dtype.is_float:
            return _as_quantized(narrow, depth)
        case Apply("subtract", DType.INT32 | DType.FLOAT32, (first, second)):
            found = _as_quantized(first, depth)
            if found and found == Quantized(found.byte) and (zero := _as_zero(second, found.byte.dtype)):
                return found._replace(zero=zero) if zero.symbols.isdisjoint(depth) else None
        case Apply("multiply", DType.FLOAT32, (first, second)) if second.symbols.isdisjoint(depth):
            if (found := _as_quantized(first, depth)) and not found.scale:
                return found._replace(scale=second)
    return None


def _as_zero(value: Scalar, dtype: DType) -> Scalar | None:
    """In int32, if `dtype` holds it."""
    if isinstance(value, Literal):
        return scalar.cast(value, DType.INT32) if scalar.literal(value.value, dtype).value == value.value else None
    found = _as_quantized(value, ())
    is_plain = found and found == Quantized(found.byte) and found.byte.dtype is dtype
    return scalar.cast(found.byte, DType.INT32) if found and is_plain else None


def _is_constant(value: Scalar) -> bool:
    return all(isinstance(load.source, Constant) for load in scalar.loads(value))


def _settled(zero: Scalar) -> Scalar:
    """As a literal, if it is the same for every channel."""
    if not _is_constant(zero) or any(symbol.is_size or symbol.extent.constant is None for symbol in zero.symbols):
        return zero
    first, *others = np.unique(interpreter.evaluate(tuple(zero.symbols), zero, interpreter.constant_array, {}))
    return zero if others else scalar.literal(first, zero.dtype)


def _in_exact_runs(
    op: Structured, depth: Loops, sides: tuple[Scalar, ...], in_floats: Callable[[Tensor], Tensor]
) -> Scalar | None:
    (*taps, inner), loads = depth, [side for side in sides if isinstance(side, Load)]
    most, length = _EXACT_TERMS // (trip_count(taps).constant or _EXACT_TERMS + 1), inner.extent.constant
    if not most or len(loads) < len(sides) or length == 0:
        return None
    runs = ceil_divide(inner.extent, most)
    if length and windows_of(op.body):  # one more bound would look like a window too
        runs = as_index(next(n for n in range(runs.offset, length + 1) if length % n == 0))
    run, term = new_loops([runs, ceil_divide(inner.extent, runs) if length else most])
    at = run % runs * term.extent + term
    operands = (scalar.substitute(Load(in_floats(tensor_of(x)), x.map, ()), {inner: at}) for x in loads)
    left, right = (scalar.restrict(x, open_bounds([Bound(at, inner.extent)])) for x in operands)
    sums = stored(Contract((*taps, term), left, right), (run, *op.axes), op.name)
    return reduce_over("add", (run,), stored(scalar.cast(sums, DType.INT32), (run, *op.axes), op.name))
