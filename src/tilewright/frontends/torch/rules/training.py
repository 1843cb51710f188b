"""Decompositions that let a training step save less for its backward pass.

PyTorch saves the smallest values from which cheap elementwise operators give the rest, so each rule offers it some.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilewright.frontends.torch.call import per_axis
from tilewright.frontends.torch.library import define
from tilewright.frontends.torch.rules.table import checked, count_to, decomposes, widen

_NONE, _MEAN, _SUM = range(3)  # the reductions of a loss


@decomposes("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Saves the logits, which may be narrower than the result, and two numbers for each row.

    An operator of our own could find both in one pass, but PyTorch computes nothing again across an unknown one.
    """
    if not torch.is_grad_enabled() or x.numel() == 0:
        return NotImplemented
    peak = widen(x).amax(dim, keepdim=True)
    result = x - peak - (x - peak).exp().sum(dim, keepdim=True).log()
    return (result if half_to_float else result.to(x.dtype)).contiguous()


def _labels(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[int, Tensor, Tensor]:
    """The axis of classes, where along it each label is, and the label's weight. Comparing fuses; a scatter cannot."""
    axis = min(x.ndim - 1, 1)
    target = target.long().reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
    counts = target != ignored
    is_valid = ~counts | (target >= 0) & (target < x.shape[axis])
    target = checked(torch.where(counts, target, -1), is_valid, "nll_loss: a label is out of range")
    weights = counts.to(widen(x).dtype) if weight is None else torch.where(counts, widen(weight)[target], 0)
    return axis, count_to(x.shape[axis], x).view(-1, *[1] * (x.ndim - axis - 1)) == target, weights


@decomposes("nll_loss_forward", "nll_loss2d_forward")
def _likelihood_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    axis, is_label, weights = _labels(x, target, weight, ignored)
    losses = (torch.where(is_label, -widen(x), 0).sum(axis, keepdim=True) * weights).squeeze(axis)
    if reduction == _NONE and x.ndim > 1:
        return losses.to(x.dtype).contiguous(), x.new_zeros(())
    total = losses.sum() / weights.sum() if reduction == _MEAN else losses.sum()
    return total.to(x.dtype), weights.sum().to(x.dtype)


@decomposes("nll_loss_backward", "nll_loss2d_backward")
def _likelihood_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    axis, is_label, weights = _labels(x, target, weight, ignored)
    gradient = widen(gradient.unsqueeze(axis) if gradient.ndim and x.ndim > 1 else gradient)
    shares = -weights * (gradient / total if reduction == _MEAN else gradient)
    return torch.where(is_label, shares.to(x.dtype), 0).contiguous()


def _pool_backward_uncompiled(gradient: Tensor, places: Tensor, shape: Sequence[int], *window: Any) -> Tensor:
    rank = len(window[0])
    pixels = torch.arange(math.prod(shape[-rank:]), device=places.device).view(1, *shape[-rank:])
    firsts = -getattr(torch, f"max_pool{rank}d")(-pixels.double(), *window).long()
    whole = places if places.dtype == torch.int64 else firsts + (places - firsts) % 256**places.itemsize
    backward = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices_backward")
    return _like_images(gradient, places, shape).copy_(backward(gradient, gradient.new_empty(shape), *window, whole))


def _like_images(gradient: Tensor, places: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    layout = torch._prims_common.suggest_memory_format(places)
    return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


_narrow_pool_backward = define(
    "max_pool_backward(Tensor grad_output, Tensor indices, SymInt[] shape, int[] kernel_size, int[] stride,"
    " int[] padding, int[] dilation, bool ceil_mode) -> Tensor",
    _pool_backward_uncompiled,
    _like_images,
)


def _pool_backward(rank: int, gradient: Tensor, x: Tensor, taps: Sequence[int], *rest: Any) -> Tensor:
    """Saves only as many low bits of each maximum's place as tell the pixels of a window apart."""
    strides, padding, dilation, rounds_up, places = rest
    taps, strides, padding, dilation = (per_axis(n, rank) for n in (taps, strides or taps, padding, dilation))
    reach = sum((taps[axis] - 1) * dilation[axis] * math.prod(x.shape[x.ndim + axis + 1 :]) for axis in range(-rank, 0))
    fitting = (t for t in (torch.uint8, torch.int16, torch.int32) if statically_known_true(reach < 256**t.itemsize))
    places = places.to(next(fitting, torch.int64))
    return _narrow_pool_backward(gradient, places, x.shape, taps, strides, padding, dilation, rounds_up)


for _rank in 2, 3:
    decomposes(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_pool_backward, _rank))
