"""Embedding bags, and embeddings of bounded norm."""

import math

import torch
from torch import Tensor

from tilewright.frontends.torch.rules.table import checked, count_to, decomposes, read_or_zero, widen

_SUM, _MEAN, _MAXIMUM = range(3)  # the modes of an embedding bag


@decomposes("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scales_by_frequency: bool = False,
    mode: int = _SUM,
    _is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    """The results, the bag of each index, the size of each bag, and for maxima the rows that they came from."""
    count, places = offsets.shape[0] - has_last_offset, count_to(indices.shape[0], indices)
    is_valid = (offsets[:1] == 0).all() & (offsets.diff() >= 0).all() & (offsets <= indices.shape[0]).all()
    offsets = checked(offsets, is_valid, "embedding_bag: the offsets must ascend from 0 and lie within the indices")
    bags = torch.searchsorted(offsets, places, right=True) - 1
    is_used, bags = (indices != padding) & (bags < count), bags.clamp(max=count - 1)
    sizes = indices.new_zeros(count).index_add(0, bags, is_used.to(indices.dtype))
    rows = widen(torch.embedding(table, indices))
    results, winners = rows.new_zeros(count, table.shape[1]), sizes.clone()
    if mode == _MAXIMUM:
        targets, rows = bags[:, None].expand(rows.shape), torch.where(is_used[:, None], rows, -math.inf)
        results = (results - math.inf).scatter_reduce(0, targets, rows, "amax")
        wins = ((rows == results[bags]) | rows.isnan()) & is_used[:, None]
        first = torch.full_like(results, indices.shape[0], dtype=torch.int64)
        first = first.scatter_reduce(0, targets, torch.where(wins, places[:, None], indices.shape[0]), "amin")
        results, winners = torch.where(sizes[:, None] > 0, results, 0), read_or_zero(indices, first)
    else:
        rows = rows if weights is None else rows * weights[:, None]
        results = results.index_add(0, bags, torch.where(is_used[:, None], rows, 0))
        results = results / sizes.clamp(min=1)[:, None] if mode == _MEAN else results
    return results.to(table.dtype), bags.to(indices.dtype), sizes, winners


@decomposes("_embedding_bag_backward")
def _embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    _offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    scales_by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    if is_sparse:
        return NotImplemented
    if mode == _MAXIMUM:
        shares = torch.where(sizes[:, None] > 0, gradient, 0)
        return gradient.new_zeros(rows, gradient.shape[1]).scatter_add(0, winners.long(), shares)
    shares = (gradient / sizes.clamp(min=1)[:, None] if mode == _MEAN else gradient)[bags]
    shares = shares if weights is None else shares * weights[:, None]
    return torch.ops.aten.embedding_dense_backward(shares, indices, rows, padding, scales_by_frequency)


@decomposes("_embedding_bag_per_sample_weights_backward")
def _embedding_bag_weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, _offsets: Tensor, bags: Tensor, _mode: int, padding: int = -1
) -> Tensor:
    return torch.where(indices == padding, 0, (gradient[bags] * table[indices]).sum(1))


@decomposes("embedding_renorm")
def _renormalize_rows(table: Tensor, indices: Tensor, limit: float, p: float) -> Tensor:
    rows = table[indices := indices.flatten()]
    norms = torch.linalg.vector_norm(rows, p, -1, keepdim=True)
    return table.index_put([indices], torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows))
