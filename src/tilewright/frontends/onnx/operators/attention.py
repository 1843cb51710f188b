"""Attention, in ONNX's own form and in those of ONNX Runtime. Heads are laid out [batch, heads, length, depth]."""

import math
from collections.abc import Sequence

import onnx

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, translates
from tilewright.frontends.onnx.operators.quantized import integer_product, rescaled
from tilewright.frontends.onnx.values import Value
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import arranging, contractions, decoding, views
from tilewright.graph.ops.attention import Attention
from tilewright.graph.ops.elementwise import arithmetic, cast, pointwise
from tilewright.graph.ops.views import At, with_axis
from tilewright.graph.scalar import Scalar, index_value, select
from tilewright.graph.sizes import assume_equal, assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, as_index


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, length, heads * depth]. A tensor of rank 4 has been split already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1:
        raise Error(f"cannot split {list(x.shape)} into {heads} heads; it must have rank 3 or 4")
    return views.transpose(arranging.split_axis(x, 2, heads), [0, 2, 1, 3])


def join_heads(x: Tensor) -> Tensor:
    return arranging.merge_axes(views.transpose(x, [0, 2, 1, 3]), 2)


def _after_past(past: Tensor | None, x: Tensor) -> Tensor:
    return views.concatenate([past, x], 2) if past else x


def _attend(
    node: Node, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, lookahead: Index | None
) -> Tensor:
    scale = node.attribute("scale", 0) or max(node.static(query.shape[3], "the depth of a head"), 1) ** -0.5
    if mask:
        shape = [*query.shape[:3], key.shape[2]]
        for found, wanted in zip(views.broadcast_shape(mask.shape, shape)[::-1], shape[::-1], strict=False):
            assume_equal(found, wanted, f"the mask is {list(mask.shape)}; it must broadcast to {shape}")
    assume_equal(key.shape[1], value.shape[1], "the key and the value must have as many heads")
    return Attention(query, key, value, scale, mask, lookahead).forward()[0]


@translates("Attention")
def _attention(node: Node) -> Sequence[Value]:
    """The fused op takes the common cases, and ONNX's function body the others."""
    is_windowed = any(node.attribute(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    is_unusual = node.attribute("softcap", 0) or node.attribute("softmax_precision", 0) == onnx.TensorProto.DOUBLE
    if is_windowed or is_unusual or node.optional(6) or node.wants(3) or node[2].dtype is not node[0].dtype:
        return node.scope.expand(node)
    query = split_heads(node[0], node.attribute("q_num_heads", 0))
    key, value = (
        _after_past(node.optional(n + 3), split_heads(node[n], node.attribute("kv_num_heads", 0))) for n in (1, 2)
    )
    if (mask := node.optional(3)) and mask.rank and mask.shape[-1] is not key.shape[2]:
        hidden = scalar.literal(False if mask.dtype is DType.BOOL else -math.inf, mask.dtype)
        none = [ZERO] * mask.rank
        mask = views.pad(mask, none, [*none[1:], key.shape[2] - mask.shape[-1]], hidden)
    lookahead = (node[4].shape[2] if node.optional(4) else ZERO) if node.attribute("is_causal", 0) else None
    result = _attend(node, query, key, value, mask, lookahead)
    return [join_heads(result) if node[0].rank == 3 else result, key, value]


def _masked_attention(node: Node, heads: Sequence[Tensor], padding: Tensor | None, bias: Tensor | None) -> Tensor:
    """`padding` has a length for each sequence, or is zero at each key to hide."""
    query, key, value = heads
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if padding:
        if padding.rank == 1:
            lengths = cast(views.reshape(padding, [batch]), DType.INT64)
            seen: Tensor = compute([batch, ONE, ONE, keys], lambda at: index_value(at[3]) < lengths.read(at[:1]))
        else:
            seen = cast(views.reshape(padding, [batch, ONE, queries if padding.rank == 3 else ONE, keys]), DType.BOOL)
        penalty = scalar.literal(node.attribute("mask_filter_value", -10000.0), query.dtype.computed)
        penalties = pointwise(lambda is_seen: select(is_seen, 0, penalty), seen)
        bias = arithmetic(Scalar.__add__, penalties, cast(bias, penalty.dtype)) if bias else penalties
    return join_heads(
        _attend(node, query, key, value, bias, keys - queries if node.attribute("unidirectional", 0) else None)
    )


@translates("com.microsoft.MultiHeadAttention")
def _multi_head(node: Node) -> list[Tensor]:
    node.allow_only(range(8), "num_heads scale mask_filter_value unidirectional")
    operands = [node.of_rank(0, 3), node.of_rank(1, 3, 4), node.of_rank(2, 3, 4)]
    if node.optional(3):
        widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in operands]
        biases = arranging.pieces(node.of_rank(3, 1), 0, widths)
        operands = [
            arithmetic(Scalar.__add__, x, b) if x.rank == 3 else x for x, b in zip(operands, biases, strict=True)
        ]
    query, key, value = (split_heads(x, node.attribute("num_heads")) for x in operands)
    key, value = _after_past(node.optional(6), key), _after_past(node.optional(7), value)
    return [_masked_attention(node, [query, key, value], node.optional(4), node.optional(5)), key, value]


@translates("com.microsoft.Attention", "com.microsoft.QAttention")
def _projected(node: Node) -> list[Tensor]:
    x, weight = node.of_rank(0, 3), node.of_rank(1, 2)
    if node.op == "QAttention":
        node.allow_only(range(9), "num_heads scale mask_filter_value unidirectional")
        totals = integer_product(x, node.optional(6), weight, node.optional(7))
        product, dtype = rescaled(totals, node[3], node[4]), node[4].dtype
        padding, past, bias = node.optional(5), node.optional(8), None
    else:
        node.allow_only(range(6), "num_heads scale mask_filter_value unidirectional qkv_hidden_sizes")
        product, dtype = contractions.matmul(x, weight), weight.dtype
        padding, past, bias = map(node.optional, (3, 4, 5))
    projected = contractions.scale_and_add(product, 1, node.optional(2), 1)
    widths = list(map(as_index, node.attribute("qkv_hidden_sizes", []))) or [weight.shape[1] // 3] * 3
    operands = arranging.pieces(cast(projected, dtype), 2, widths)
    query, key, value = (split_heads(x, node.attribute("num_heads")) for x in operands)
    if past:
        if past.rank != 5 or past.shape[0].constant != 2:
            raise Error(f"the past is {list(past.shape)}; it must be the keys and the values, stacked")
        key, value = _after_past(arranging.row(past, 0), key), _after_past(arranging.row(past, 1), value)
    result = _masked_attention(node, [query, key, value], padding, bias)
    return [result, arranging.stack([key, value], 0)] if node.wants(1) else [result]


@translates("com.microsoft.RotaryEmbedding")
def _rotary(node: Node) -> Tensor:
    node.allow_only(range(4), "num_heads rotary_embedding_dim interleaved", scale=[1])
    x, ids, tables = node.of_rank(0, 3, 4), cast(node[1], DType.INT64), [node.of_rank(n, 2) for n in (2, 3)]
    heads_by_width = x.shape[-1] // (2 * tables[0].shape[1]) if x.rank == 3 else ONE
    heads = split_heads(x, node.attribute("num_heads", 0) or node.static(heads_by_width, "the number of heads"))
    if width := node.attribute("rotary_embedding_dim", 0):
        assume_nonnegative(tables[0].shape[1] - width // 2, f"the tables are too narrow for {width} features")
        tables = [views.strided_slice(table, 1, ZERO, as_index(width // 2)) for table in tables]
    if ids.rank == 2:
        node.shaped(1, heads.shape[0], heads.shape[2])

    def position(at: At) -> Scalar:
        if ids.rank == 2:
            return ids.read([at[0], at[2]])
        return scalar.cast(node.scalar(1), ids.dtype) + index_value(at[2])

    result = decoding.rotate(heads, tables, position, bool(node.attribute("interleaved", 0)), str(node))
    return join_heads(result) if x.rank == 3 else result


@translates("com.microsoft.GroupQueryAttention")
def _grouped_query(node: Node) -> list[Tensor]:
    """Each sequence has its own length. Its new keys follow its past ones, in a cache that never shrinks."""
    known = "num_heads kv_num_heads scale do_rotary rotary_interleaved local_window_size"
    node.allow_only(range(11), known, causal=[1], smooth_softmax=[0, -1], k_quant_type=["NONE"], v_quant_type=["NONE"])
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if node.optional(1):
        query, key, value = (split_heads(node.of_rank(n, 3), shared if n else heads) for n in range(3))
    else:
        packed = split_heads(node.of_rank(0, 3), heads + 2 * shared)
        query, key, value = arranging.pieces(packed, 1, list(map(as_index, (heads, shared, shared))))
    batch, count, total = query.shape[0], query.shape[2], node.size("total", 6)
    lasts = cast(views.reshape(node[5], [batch]), DType.INT64)
    is_prompt = index_value(total).equals(index_value(count))
    starts = pointwise(lambda last: select(is_prompt, 0, last + 1 - index_value(count)), lasts)

    def position(at: At) -> Scalar:
        return starts.read(at[:1]) + index_value(at[2])

    if node.attribute("do_rotary", 0):
        ids = cast(node.shaped(9, batch, count), DType.INT64) if node.optional(9) else None
        tables, interleaves = [node.of_rank(n, 2) for n in (7, 8)], bool(node.attribute("rotary_interleaved", 0))
        angle = (lambda at: ids.read([at[0], at[2]])) if ids else position
        query, key = (decoding.rotate(x, tables, angle, interleaves, str(node)) for x in (query, key))

    pasts = [node.optional(n) and node.shaped(n, *with_axis(key.shape, 2, node.of_rank(n, 4).shape[2])) for n in (3, 4)]
    key, value = (
        decoding.append_to_cache(past, x, starts, total, str(node)) for past, x in zip(pasts, (key, value), strict=True)
    )
    window = node.attribute("local_window_size", -1)

    def is_seen(at: At) -> Scalar:
        age = position(at) - index_value(at[3])
        return ~(age < 0) & (age < window) if window > 0 else ~(age < 0)

    mask: Tensor = compute([batch, ONE, count, total], is_seen)
    if node.optional(10):
        mask = pointwise(lambda seen, bias: select(seen, bias, -math.inf), mask, node[10])
    keys, values = (views.strided_slice(x, 2, ZERO, total) for x in (key, value))
    return [join_heads(_attend(node, query, keys, values, mask, None)), key, value]
