"""`precision="int8"`: products with constant weights take bytes. It needs no calibration.

Weights get a scale for each column, and activations a scale and a zero for each row, or under a window for each image.
One scale serves a row badly if a few channels are far larger than the rest. A trained network meets such a channel with
weights that are small, or the same for all columns, so two exact steps come first:

    x @ w  =  (x * gain) @ ((w - common) / gain)  +  x @ common

`common` is each channel's mean over the columns, and `gain` grows with the spread around it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tilewright.dispatch.integers import BYTES, MOST_TERMS, Quantized, product_of
from tilewright.dispatch.ir import windows_of
from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.graph import interpreter, scalar
from tilewright.graph.ir import Constant, Graph, Structured, Tensor, new_loops, positions, stored, tensor_of
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.scalar import Contract, Load, Scalar, apply
from tilewright.indexing.expression import ZERO, Index, variable
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import IndexMap, trip_count
from tilewright.targets import Target

_LEAST_DEPTH, _LEAST_COLUMNS = 32, 16  # a smaller product does not repay the rounding of its activations
_STEPS = 254  # one to spare, so that the zero can be a whole number and nothing needs clamping
_LEAST_WIDTH = 1e-30
_LEAST_SPREAD = 1e-4  # against the greatest
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class _Product(NamedTuple):
    op: Structured
    depth: Loops
    activation: Load
    weight: Load

    @staticmethod
    def of(op: Tensor) -> _Product | None:
        if not isinstance(op, Structured) or not isinstance(node := op.body, Contract):
            return None
        sides = [x for x in node.children if isinstance(x, Load) and not x.lookups and x.dtype.is_float]
        sides.sort(key=lambda x: isinstance(x.source, Constant))
        if [isinstance(x.source, Constant) for x in sides] != [False, True]:
            return None
        product = _Product(op, node.loops, *sides)
        own = trip_count(loop for loop in product.columns if loop not in product.activation.symbols).constant or 0
        is_static = not any(x.is_size or x.extent.constant is None for x in (*product.weight.symbols, *node.loops))
        is_large = own >= _LEAST_COLUMNS and _LEAST_DEPTH <= trip_count(node.loops).offset <= MOST_TERMS
        return product if is_static and is_large else None

    @property
    def columns(self) -> Loops:
        return tuple(axis for axis in self.op.axes if axis in self.weight.symbols)

    @property
    def rows(self) -> Loops:
        return tuple(axis for axis in self.op.axes if axis in self.activation.symbols)

    def weights(self) -> Array:
        """A new array, by the depth and then the columns."""
        value = scalar.cast(self.weight, DType.FLOAT32)
        return interpreter.evaluate((*self.depth, *self.columns), value, interpreter.constant_array, {})

    @property
    def input_key(self) -> Hashable:
        """The same for products that read the same activations in the same way."""
        loops = *self.rows, *self.depth
        names = tuple(variable(f"n{number}", loop.extent) for number, loop in enumerate(loops))
        return scalar.substitute(self.activation, dict(zip(loops, names, strict=True))), names[len(self.rows) :]

    @property
    def read(self) -> Load:
        """Of a tensor with an axis for each loop, unless that would repeat the pixels of overlapping windows."""
        if windows_of(self.activation):
            return self.activation
        loops = *self.rows, *self.depth
        return Load(tensor_of(stored(self.activation, loops, self.op.name)), IndexMap(positions(loops)), ())


class _Input:
    """The rounded activations of some products that share them."""

    def __init__(self, product: _Product, moments: list[tuple[Array, Array]]) -> None:
        """`moments` are the mean and the variance of each one's weights, for each position in the depth."""
        depth, read, name = product.depth, product.read, product.op.name
        self.is_by_loops = read is not product.activation
        axes = new_loops(read.source.shape)
        at, places = positions(axes), list(zip(axes, read.map.indices, strict=True))
        along = tuple(axis for axis, index in places if not index.variables.isdisjoint(depth))
        self.kept = [axis not in along for axis in axes]
        channels = {index: axis for axis, index in places if index in depth}

        means, variances = map(np.stack, zip(*moments, strict=True))
        is_centered = len(channels) == len(depth) and self.is_by_loops
        self.common = means.mean(0) * is_centered
        taps = tuple(n for n, loop in enumerate(depth) if loop not in channels)
        spread = np.sqrt((variances + (means - self.common) ** 2).mean(0).mean(taps, keepdims=True))
        self.gain = np.sqrt(np.maximum(spread / (spread.max() or 1), _LEAST_SPREAD))

        def by_channel(array: Array) -> Scalar:
            return Constant(array).read(channels.get(loop, ZERO) for loop in depth)

        def by_row(value: Scalar) -> Load:
            return stored(value, [axis for axis in axes if axis not in along], name)

        plain = scalar.cast(tensor_of(read).read(at), DType.FLOAT32)
        value = plain * by_channel(self.gain)
        low, high = (by_row(apply(x, by_row(reduce_over(x, along, value)), 0)) for x in ("minimum", "maximum"))
        width = apply("maximum", high - low, _LEAST_WIDTH)
        rate, scale = by_row(_STEPS / width), by_row(width * (1 / _STEPS))
        moved = by_row(apply("ceil", -low * rate) + _ROUNDER)
        zero = by_row(scalar.bitcast(moved, DType.INT32) & scalar.literal(255, DType.INT32))
        byte = scalar.cast(scalar.bitcast(apply("fma", value, rate, moved), DType.INT32), DType.UINT8)
        self.bytes, self.zero, self.scale = map(tensor_of, (stored(byte, axes, name), zero, scale))
        self.offset = is_centered and tensor_of(by_row(reduce_over("add", along, plain * by_channel(self.common))))

    def body_of(self, product: _Product) -> Scalar:
        op, depth, at = product.op, product.depth, product.read.map
        row: list[Index] = [index for index, is_kept in zip(at.indices, self.kept, strict=True) if is_kept]
        left = Quantized(self.bytes.read(at.indices), self.zero.read(row), self.scale.read(row), at.bounds)

        weights, each = product.weights(), (..., *[None] * len(product.columns))
        weights -= self.common[each]
        weights /= self.gain[each]
        over_depth = tuple(range(len(depth)))
        scales = np.maximum(np.maximum(weights.max(over_depth), -weights.min(over_depth)), _LEAST_WIDTH) / 127
        weights /= scales
        rounded = Constant(np.rint(weights, out=weights).astype(np.int8)).read(positions(depth + product.columns))
        right = Quantized(rounded, scale=Constant(scales).read(positions(product.columns)))

        sides = (left, right) if product.activation is op.body.children[0] else (right, left)
        return product_of(op, depth, *sides) + self.offset.read(row) if self.offset else product_of(op, depth, *sides)


def quantize_contractions(graph: Graph, target: Target) -> Graph:
    if not target.dot_for(*BYTES):
        raise Error(
            f"precision='int8' needs a CPU with AVX-512 VNNI or AVX-VNNI, and target='cpu'; {target.name} has no such "
            "instruction, so use 'bf16' or 'f32'"
        )
    keys: dict[Loops, Hashable] = {}  # by the op's axes, which it keeps when it is rebuilt
    moments: dict[Hashable, list[tuple[Array, Array]]] = defaultdict(list)
    for product in filter(None, map(_Product.of, graph.tensors())):
        if np.isfinite(found := _moments(product)).all():
            keys[product.op.axes] = product.input_key
            moments[product.input_key].append(found)
    inputs: dict[Hashable, _Input] = {}

    def quantize(op: Structured) -> Tensor:
        if op.axes not in keys or not (product := _Product.of(op)):
            return op
        if (key := keys[op.axes]) not in inputs:
            inputs[key] = _Input(product, moments[key])
        return Structured(op.axes, inputs[key].body_of(product), op.name)

    return graph.transform(quantize)


def _moments(product: _Product) -> tuple[Array, Array]:
    weights = product.weights()
    rows = weights.reshape(*weights.shape[: len(product.depth)], -1)
    with np.errstate(all="ignore"):
        means = rows.mean(-1)
        rows -= means[..., None]
        return means, np.einsum("...n,...n->...", rows, rows) / np.float32(rows.shape[-1])
