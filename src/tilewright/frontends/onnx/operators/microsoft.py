"""The fused ops that ONNX Runtime's optimiser and quantiser write. Its attention is in `attention`."""

import functools
from functools import partial

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.frontends.onnx.operators.casts import numbers
from tilewright.frontends.onnx.operators.layers import swapped_if
from tilewright.frontends.onnx.operators.pointwise import ACTIVATIONS
from tilewright.frontends.onnx.operators.quantized import integer_product, rescaled
from tilewright.frontends.onnx.values import Coded, folded
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import codes, contractions, elementwise, quantization, recurrent, reductions, selection, views
from tilewright.graph.ops.elementwise import arithmetic, cast
from tilewright.graph.ops.norms import root_mean_square_norm
from tilewright.graph.ops.views import normalize_axis
from tilewright.graph.scalar import Scalar
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ZERO, Index, as_index

_GELUS = {"Gelu": elementwise.gelu, "BiasGelu": elementwise.gelu, "FastGelu": elementwise.gelu_by_tanh}


def _sum(first: Tensor, *others: Tensor | None) -> Tensor:
    return functools.reduce(partial(arithmetic, Scalar.__add__), filter(None, others), first)


@translates(*(f"com.microsoft.{name}" for name in _GELUS))
def _gelu(node: Node) -> Tensor:
    return arithmetic(_GELUS[node.op], _sum(node[0], node.optional(1)))


@translates("com.microsoft.QuickGelu")
def _quick_gelu(node: Node) -> Tensor:
    return arithmetic(lambda x: x * elementwise.sigmoid(x * node.attribute("alpha", 1.702)), node[0])


@translates("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(node: Node) -> list[Tensor]:
    x = _sum(node[0], node[1], node.optional(4))
    return [*reductions.layer_norm(x, [x.rank - 1], node[2], node.optional(3), node.attribute("epsilon", 1e-12)), x]


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_root_mean_square(node: Node) -> list[Tensor]:
    x = _sum(node[0], node[1], node.optional(3))
    result, inverse = root_mean_square_norm(x, x.rank - 1, node[2], node.attribute("epsilon", 1e-12))
    return [result, views.full(inverse.shape, scalar.literal(0, inverse.dtype)), inverse, x]


@translates("com.microsoft.EmbedLayerNormalization")
def _embed(node: Node) -> list[Tensor]:
    words, segments = node.of_rank(0, 2), node.optional(1)
    places = node.optional(8) or selection.counting(words.shape[1])
    lookups = [(2, words), (3, places), *([(4, segments)] if segments else [])]
    x = _sum(*(views.take(node.of_rank(table, 2), ids, 0, str(node), wraps=False) for table, ids in lookups))
    result, *_ = reductions.layer_norm(x, [2], node[5], node[6], node.attribute("epsilon", 1e-12))
    mask = node.shaped(7, *words.shape) if node.optional(7) else views.full(words.shape, scalar.FALSE)
    return [result, reductions.reduce("add", cast(cast(mask, DType.BOOL), DType.INT32), [1], keep_axes=False), x]


@translates("com.microsoft.FusedMatMul")
def _fused_matmul(node: Node) -> Tensor:
    node.allow_only(range(2), "alpha transA transB")
    left, right = (swapped_if(node[n], node.attribute(name, 0)) for n, name in enumerate(["transA", "transB"]))
    return cast(
        contractions.scale_and_add(contractions.matmul(left, right), node.attribute("alpha", 1.0), None, 0), left.dtype
    )


@translates("com.microsoft.FusedConv", "com.microsoft.FusedGemm")
def _activated(node: Node) -> Tensor:
    product = TRANSLATORS[node.op.removeprefix("Fused")](node)
    assert isinstance(product, Tensor)
    if (name := node.attribute("activation", "")).lower() not in ACTIVATIONS:
        raise Error(f"activation {name!r} is not supported; export the model without this fusion")
    function, defaults = ACTIVATIONS[name.lower()]
    named = [node.attribute(f"activation_{key}", default) for key, default in defaults.items()]
    if len(values := node.attribute("activation_params", named)) != len(named):
        raise Error(f"activation {name!r} takes {len(named)} parameters, not {len(values)}")
    return arithmetic(lambda x: function(x, *values), _sum(product, node.optional(3)))


@translates("com.microsoft.MatMulIntegerToFloat")
def _integer_to_float(node: Node) -> Tensor:
    totals = integer_product(node[0], node.optional(4), node[1], node.optional(5))
    return _sum(rescaled(totals, node[2], node[3]), node.optional(6))


@translates("com.microsoft.DynamicQuantizeMatMul")
def _quantizing_matmul(node: Node) -> Tensor:
    x, scale, zero = quantization.quantize_by_range(node[0])
    return _sum(rescaled(integer_product(x, zero, node[1], node.optional(3)), scale, node[2]), node.optional(4))


def _bits(node: Node) -> int:
    if (bits := node.attribute("bits", 4)) not in (2, 4, 8):
        raise Error(f"bits is {bits}; use 2, 4 or 8")
    return int(bits)


def _unpacked(words: Tensor, bits: int, length: Index) -> Tensor:
    """The first `length` codes of each row."""
    whole = codes.unpack(words, bits)
    assume_nonnegative(whole.shape[-1] - length, f"{words.name!r} is too short for rows of {length}")
    return views.strided_slice(whole, whole.rank - 1, ZERO, length)


def _in_blocks(x: Tensor, scales: Tensor, zeros: Tensor | float, axis: int, block: int) -> Tensor:
    zeros = zeros if isinstance(zeros, Tensor) else views.full(scales.shape, scalar.literal(zeros, DType.FLOAT32))
    scale, zero = (quantization.spread(parameter, x, axis, block) for parameter in (scales, zeros))
    return quantization.dequantize(x, scale, zero, scales.dtype)


@translates("com.microsoft.MatMulNBits")
def _matmul_in_blocks(node: Node) -> Tensor:
    node.allow_only([0, 1, 2, 3, 5], "K N bits block_size accuracy_level")
    bits, depth, columns, block = _bits(node), *(as_index(node.attribute(name)) for name in ("K", "N", "block_size"))
    words, scales, zeros = (x and views.reshape(x, [columns, x.size // columns]) for x in map(node.optional, (1, 2, 3)))
    if words is None or scales is None:
        raise Error("it needs a weight and scales")
    if zeros and not zeros.dtype.is_float:
        zeros = _unpacked(zeros, bits, scales.shape[1])
    weight = _in_blocks(_unpacked(words, bits, depth), scales, zeros or 1 << bits - 1, 1, block.offset)
    return cast(recurrent.project(node[0], folded(weight), node.optional(5)), node[0].dtype)


@translates("com.microsoft.GatherBlockQuantized")
def _gather_in_blocks(node: Node) -> Tensor:
    node.allow_only(range(4), "bits block_size gather_axis quantize_axis")
    data, scales, block = numbers(node, 0), node[2], node.attribute("block_size", 128)
    zeros: Tensor | float = 0 if node.value(3) is None else numbers(node, 3)
    if not isinstance(node.value(0), Coded):
        data, bits = codes.unpack(data, _bits(node)), _bits(node)
        zeros = _unpacked(zeros, bits, scales.shape[-1]) if isinstance(zeros, Tensor) else 1 << bits - 1
    table = _in_blocks(data, scales, zeros, node.attribute("quantize_axis", 1), block)
    return views.take(folded(table), node[1], normalize_axis(node.attribute("gather_axis", 0), data.rank), str(node))
