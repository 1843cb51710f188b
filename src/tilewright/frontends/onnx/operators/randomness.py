"""Random ops. Each call, node and iteration draws its own numbers; a `seed` makes the series repeatable."""

import zlib
from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, translates
from tilewright.frontends.onnx.values import element_type
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import elementwise, random, reductions, scans, sorting, views
from tilewright.graph.ops.elementwise import arithmetic, cast, pointwise, widen
from tilewright.graph.scalar import Scalar, apply, index_value, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, as_index


def _draw(node: Node, distribution: random.Distribution, shape: Sequence[Index], dtype: DType) -> Tensor:
    model = node.scope.model
    model.is_random = True
    if "seed" in node.attributes:
        seed: Scalar = index_value(as_index(zlib.crc32(np.float32(node.attributes["seed"]).tobytes())))
    else:
        seed = model.seed.read([ONE]) + zlib.crc32(node.label.encode())
    for counter in (model.seed.read([ZERO]), *map(index_value, node.scope.iterations)):
        seed = random.bits(seed, counter, DType.INT64)
    return random.draw(distribution, views.full((), seed), shape, dtype)


def _result_type(node: Node, default: DType) -> DType:
    return element_type(node.attributes["dtype"]) if "dtype" in node.attributes else default


@translates("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(node: Node) -> Tensor:
    is_like = node.op.endswith("Like")
    shape = node[0].shape if is_like else list(map(as_index, node.attribute("shape")))
    if not (dtype := _result_type(node, node[0].dtype if is_like else DType.FLOAT32)).is_float:
        raise Error(f"the result would be {dtype}; set dtype to a float type")
    for extent in shape:
        assume_nonnegative(extent, f"the shape {list(shape)} has a negative size")
    if "Normal" in node.op:
        distribution, start, scale = random.normal, node.attribute("mean", 0.0), node.attribute("scale", 1.0)
    else:
        distribution, start = random.uniform, node.attribute("low", 0.0)
        scale = node.attribute("high", 1.0) - start
    return arithmetic(lambda value: value * scale + start, _draw(node, distribution, shape, dtype))


@translates("Bernoulli")
def _bernoulli(node: Node) -> Tensor:
    elementwise.require_floats(x := cast(node[0], node[0].dtype.computed))
    hits = arithmetic(Scalar.__lt__, _draw(node, random.uniform, x.shape, x.dtype), x)
    return cast(hits, _result_type(node, node[0].dtype))


@translates("Multinomial")
def _multinomial(node: Node) -> Tensor:
    totals = scans.scan("add", reductions.softmax(cast(node.of_rank(0, 2), DType.FLOAT32), [1]), 1)
    draws = _draw(node, random.uniform, [totals.shape[0], as_index(node.attribute("sample_size", 1))], totals.dtype)
    assume_nonnegative(totals.shape[1] - 1, "there must be at least one class")
    draws = compute(draws.shape, lambda at: draws.read(at) * totals.read([at[0], totals.shape[1] - 1]))
    last = index_value(totals.shape[1] - 1)
    classes = pointwise(lambda n: apply("minimum", n, last), sorting.insertion_points(totals, draws, after_equals=True))
    return cast(classes, _result_type(node, DType.INT32))


@translates("Dropout")
def _dropout(node: Node) -> list[Tensor]:
    x, is_training = node[0], scalar.cast(node.scalar(2), DType.BOOL) if node.optional(2) else scalar.FALSE
    if is_training is scalar.FALSE:
        return [x, views.full(x.shape, scalar.TRUE if node.opset >= 10 else scalar.literal(1, x.dtype))]
    given = scalar.cast(node.scalar(1), DType.FLOAT32) if node.optional(1) else scalar.literal(0.5, DType.FLOAT32)
    ratio = select(is_training, given, 0)
    kept = pointwise(lambda draw: ~(draw < ratio), _draw(node, random.uniform, x.shape, DType.FLOAT32))
    factor = scalar.cast(1 / (1 - ratio), x.dtype.computed)
    return [
        pointwise(lambda keeps, value: scalar.cast(select(keeps, widen(value) * factor, 0), x.dtype), kept, x),
        kept,
    ]
