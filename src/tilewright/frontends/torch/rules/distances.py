"""Norms, and distances between rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from tilewright.frontends.torch.rules.table import count_to, decomposes, read_or_zero


@decomposes("linalg_vector_norm")
def _vector_norm(x: Tensor, p: float = 2, axes: Sequence[int] | None = None, *rest: Any, **options: Any) -> Tensor:
    """PyTorch's own, which in 2.11 keeps an axis of length 1 if it is counted from the end."""
    axes = axes and torch._prims_common.canonicalize_dims(x.ndim, axes)
    return decomposition_table[torch.ops.aten.linalg_vector_norm.default](x, p, axes, *rest, **options)


@decomposes("_cdist_forward")
def _distances(left: Tensor, right: Tensor, p: float, _: int | None = None) -> Tensor:
    differences = left.unsqueeze(-2) - right.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p if left.shape[-1] else 1, -1)


@decomposes("_cdist_backward")
def _distances_backward(gradient: Tensor, left: Tensor, right: Tensor, p: float, distances: Tensor) -> Tensor:
    differences, distances = left.unsqueeze(-2) - right.unsqueeze(-3), distances.unsqueeze(-1)
    if p in (0, math.inf):
        slopes = (differences.abs() == distances) & (p > 0)
    else:
        slopes = torch.where(differences == 0, 0, (differences.abs() / distances) ** (p - 1))
    return (differences.sign() * slopes * gradient.unsqueeze(-1)).sum(-2)


@decomposes("_pdist_forward")
def _pair_distances(x: Tensor, p: float = 2) -> Tensor:
    rows, columns = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return _distances(x, x, p)[rows, columns]


@decomposes("_pdist_backward")
def _pair_distances_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    rows = count_to(x.shape[0], x)
    low, high = torch.minimum(rows, rows[:, None]), torch.maximum(rows, rows[:, None])
    pairs = torch.where(low == high, -1, low * (2 * x.shape[0] - low - 3) // 2 + high - 1)
    return _distances_backward(read_or_zero(gradient, pairs), x, x, p, read_or_zero(distances, pairs))
