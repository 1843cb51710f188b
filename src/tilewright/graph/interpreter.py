"""Evaluates Graph IR with NumPy. It folds constants and is the reference for checks; no compiled model uses it."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.arithmetic import OPERATIONS, calculate, identity_of
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.folds import Aggregate, Scan, Search
from tilewright.graph.ir import REPLACE, Assembled, Constant, Graph, Piece, Structured, Tensor
from tilewright.graph.scalar import (
    Apply,
    Check,
    Contract,
    IndexValue,
    Literal,
    Load,
    Reduce,
    Reduction,
    Scalar,
    Source,
    Within,
)
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.maps import Bound, Bounds, linearize

_AFFORDABLE_ELEMENTS = 1 << 22
_AFFORDABLE_GROWTH = 8  # packed weights have several elements to a byte
_MOST_LOOPS = 32  # each is an axis of an array


class _Evaluation:
    """Values over a nest of loops. Each loop is one array axis, which is 1 long in values that ignore it."""

    def __init__(
        self, loops: Sequence[Symbol], array_of: Callable[[Source], Array], sizes: Mapping[Symbol, int]
    ) -> None:
        self.loops, self.array_of, self.sizes = tuple(loops), array_of, sizes
        self.shape = tuple(int(loop.extent.evaluate(sizes)) for loop in loops)
        self.values: dict[Symbol, Any] = {**sizes, **dict(zip(loops, np.indices(self.shape, sparse=True), strict=True))}
        self.results: dict[Scalar, Array] = {}

    def __call__(self, node: Scalar) -> Array:
        if node not in self.results:
            value = np.asarray(self._evaluate(node))
            self.results[node] = value.reshape((1,) * (len(self.loops) - value.ndim) + value.shape)
        return self.results[node]

    def _evaluate(self, node: Scalar) -> Any:
        match node:
            case Literal():
                return node.value
            case IndexValue():
                return np.asarray(node.index.evaluate(self.values), np.int64)
            case Within():
                return self._holds(node.bounds)
            case Apply():
                return calculate(node.operation, node.dtype, *map(self, node.operands))
            case Check():
                if math.prod(self.shape) and np.any(self._holds(node.bounds) & ~self(node.condition)):
                    raise Error(node.message)
                return self(node.condition)
            case Load():
                return self._load(node)
            case Reduce():
                inner = _Evaluation(self.loops + node.loops, self.array_of, self.sizes)
                axes = tuple(range(len(self.loops), len(inner.loops)))
                operand = inner.spanning(node.operand, node.loops)
                wide = operand.astype(np.float64) if node.dtype.is_float else operand
                result = OPERATIONS[node.combiner].reduce(wide, axes, initial=identity_of(node.combiner, node.dtype))  # type: ignore[attr-defined]
                return calculate("cast", node.dtype, result)
            case Contract():
                return self._contract(node)
            case Aggregate():
                return self._aggregate(node)
            case Scan():
                return self._scan(node)
            case Search():
                inner = _Evaluation((*self.loops, node.position), self.array_of, self.sizes)
                return inner.spanning(node.condition, [node.position]).sum(-1)
        raise AssertionError(node)

    def spanning(self, node: Scalar, loops: Sequence[Symbol]) -> Array:
        """The value of `node`, at full length along `loops`."""
        value = self(node)
        shape = [
            full if loop in loops else n for loop, full, n in zip(self.loops, self.shape, value.shape, strict=True)
        ]
        return np.broadcast_to(value, shape)

    def _holds(self, bounds: Bounds) -> Any:
        return functools.reduce(np.logical_and, (bound.evaluate(self.values) for bound in bounds), np.True_)

    def _contract(self, node: Contract) -> Array:
        inner = _Evaluation(self.loops + node.loops, self.array_of, self.sizes)
        left, right = (inner.spanning(operand, node.loops).astype(np.float64) for operand in node.children)
        axes = string.ascii_letters[: len(inner.loops)]
        with np.errstate(all="ignore"):
            result = np.einsum(f"{axes},{axes}->{axes[: len(self.loops)]}", left, right, optimize=True)
        return calculate("cast", node.dtype, result)

    def _aggregate(self, node: Aggregate) -> Array:
        """In two passes, as the combiners are meant to be equal to."""
        inner = _Evaluation(self.loops + node.loops, self.array_of, self.sizes)
        state = [inner.spanning(operand, node.loops).astype(np.float64) for operand in node.operands]
        axes = tuple(range(len(self.loops), len(inner.loops)))
        total = functools.partial(np.sum, axis=axes, keepdims=True)
        with np.errstate(all="ignore"):
            if node.combiner == "moments":
                counts, values, squares = state
                mean = total(counts * values) / np.maximum(total(counts), 1)
                parts = [total(counts), mean, total(squares + counts * (values - mean) ** 2)]
            else:
                values, rests = state
                top = values.max(axes, keepdims=True, initial=-np.inf)
                parts = [top, total((rests + 1) * np.exp(values - np.where(top == -np.inf, 0, top))) - 1]
        return calculate("cast", node.dtype, parts[node.part].squeeze(axes))

    def _scan(self, node: Scan) -> Array:
        operand = _Evaluation(self.loops + node.loops, self.array_of, self.sizes).spanning(node.operand, node.loops)
        rows = operand.reshape(*operand.shape[: len(self.loops)], math.prod(operand.shape[len(self.loops) :]))
        pair: Any = np.logaddexp if node.combiner == "log_add_exp" else OPERATIONS[node.combiner]
        with np.errstate(all="ignore"):
            totals = pair.accumulate(rows.astype(np.float64) if node.dtype.is_float else rows, -1)
        return calculate(
            "cast", node.dtype, np.take_along_axis(totals, self(IndexValue(node.last))[..., None], -1)[..., 0]
        )

    def _load(self, node: Load) -> Array:
        self.values |= {symbol: self(value) for symbol, value in node.lookups}
        flat = self.array_of(node.source).reshape(-1)
        zero = np.zeros((), flat.dtype)
        if not flat.size or not math.prod(self.shape):
            return zero
        offset = linearize(node.map.indices, node.source.shape)
        value = None if node.lookups else self._strided(flat, offset)
        if value is None:
            value = flat.take(offset.evaluate(self.values), mode="clip")
        return np.where(self._holds(node.map.bounds), value, zero) if node.map.bounds else value

    def _strided(self, flat: Array, offset: Index) -> Array | None:
        """An affine load as a view, which spares large weights an index array."""
        strides = [offset.stride(loop) for loop in self.loops]
        steps = [int(stride.evaluate(self.sizes)) for stride in strides if stride is not None]
        if len(steps) < len(strides):
            return None
        start = int(offset.evaluate({**self.sizes, **dict.fromkeys(self.loops, 0)}))
        reaches = [step * (count - 1) for step, count in zip(steps, self.shape, strict=True)]
        before = max(0, -start - sum(reach for reach in reaches if reach < 0))
        after = max(0, start + sum(reach for reach in reaches if reach > 0) + 1 - flat.size)
        if before + after > flat.size + math.prod(self.shape):  # a few elements far out in some padding
            return None
        if before or after:
            flat = np.pad(flat, (before, after))
        shape = [count if step else 1 for step, count in zip(steps, self.shape, strict=True)]
        return np.ndarray(
            shape,
            flat.dtype,
            flat.view(np.uint8),
            (before + start) * flat.itemsize,
            [step * flat.itemsize for step in steps],
        )


def evaluate(
    loops: Sequence[Symbol], body: Scalar, array_of: Callable[[Source], Array], sizes: Mapping[Symbol, int]
) -> Array:
    """`body` at every iteration of `loops`."""
    return np.array(_Evaluation(loops, array_of, sizes).spanning(body, loops), order="C")


def is_affordable(tensors: Sequence[Tensor]) -> bool:
    """Whether evaluating them takes little memory beside the constants that they read. Their sizes must be static."""
    given = {x for tensor in tensors for x in (tensor, *tensor.operands) if isinstance(x, Constant)}
    most = max(_AFFORDABLE_ELEMENTS, _AFFORDABLE_GROWTH * sum(x.array.size for x in given))
    nests = (loops for x in tensors if isinstance(x, Structured) for loops in _nests(x.body, x.axes))
    return all(x.size.offset <= most for x in tensors) and all(
        len(loops) <= _MOST_LOOPS and math.prod(loop.extent.offset for loop in loops) <= most for loops in nests
    )


def _nests(body: Scalar, axes: Sequence[Symbol]) -> Iterator[set[Symbol]]:
    """The loops along which each array of an evaluation is at full length."""
    yield set(axes)
    for node in scalar.walk(body):
        own = node.loops if isinstance(node, Reduction) else [node.position] if isinstance(node, Search) else ()
        yield from ({*child.symbols, *own} for child in node.children if own)


def constant_array(source: Source) -> Array:
    assert isinstance(source, Constant)
    return source.array


def _place(piece: Piece, whole: Array, arrays: Mapping[Source, Array], sizes: Mapping[Symbol, int]) -> None:
    at = _Evaluation(piece.axes, arrays.__getitem__, sizes)
    values, kept = at.values | {symbol: arrays[tensor] for symbol, tensor in piece.lookups}, np.ones(at.shape, bool)
    for symbol, _ in piece.lookups:
        kept &= Bound(symbol, symbol.extent).evaluate(values)
    place = tuple(np.broadcast_to(index, at.shape)[kept] for index in (0, *(x.evaluate(values) for x in piece.place)))
    if piece.combiner in (None, REPLACE):
        whole[None][place] = arrays[piece.tensor][kept]
    else:
        OPERATIONS[piece.combiner].at(whole[None], place, arrays[piece.tensor][kept])  # type: ignore[attr-defined]


def interpret(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """Run a graph op by op. Sums are taken in float64."""
    arrays: dict[Source, Array] = {}
    sizes: dict[Symbol, int] = {}
    tensor: Tensor
    for tensor, array in zip(graph.inputs, inputs, strict=True):
        arrays[tensor] = np.asarray(array, order="C")
        sizes |= {extent: n for extent, n in zip(tensor.shape, array.shape, strict=True) if isinstance(extent, Symbol)}
    for tensor in graph.tensors():
        if isinstance(tensor, Structured):
            arrays[tensor] = evaluate(tensor.axes, tensor.body, arrays.__getitem__, sizes)
        elif isinstance(tensor, Assembled):
            arrays[tensor] = np.empty([extent.evaluate(sizes) for extent in tensor.shape], tensor.dtype.numpy)
            for piece in tensor.pieces:
                _place(piece, arrays[tensor], arrays, sizes)
        elif isinstance(tensor, Constant):
            arrays[tensor] = tensor.array
    return [arrays[tensor] for tensor in graph.outputs.values()]
