"""Layers that are short formulas of other operators."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.frontends.torch.rules.table import count_to, decomposes, widen


@decomposes("_trilinear")
def _trilinear(*arguments: Any) -> Tensor:
    operands, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = operands[0].ndim + len(missing[0])

    def others(axes: Sequence[int]) -> str:
        return "".join(chr(ord("a") + axis) for axis in range(rank) if axis not in axes and axis - rank not in axes)

    return torch.einsum(f"{','.join(map(others, missing))}->{others(summed)}", *operands).contiguous()


@decomposes("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    along = (gradient * (v / norms)).sum([axis for axis in range(v.ndim) if axis != dim], keepdim=True)
    return (g / norms * (gradient - v / norms * along)).to(v.dtype), along.to(g.dtype)


@decomposes("fractional_max_pool2d", "fractional_max_pool3d")
def _fractional_pool(x: Tensor, taps: Sequence[int], size: Sequence[int], samples: Tensor) -> tuple[Tensor, Tensor]:
    """The maxima of all windows, of which each image's `samples` pick some that are almost evenly spaced."""
    rank = len(taps)
    values, places = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")(x, taps, [1] * rank)
    phases = samples[: x.shape[0] if x.ndim > rank + 1 else 1].reshape(*x.shape[:-rank], rank)
    for axis, phase in zip(range(-rank, 0), (phases.flip(-1) if rank == 2 else phases).unbind(-1), strict=True):
        last, phase = values.shape[axis] - 1, phase.view(*phase.shape, *[1] * rank)
        steps = count_to(size[axis], x).view(-1, *[1] * (-axis - 1))
        spacing = phase.new_full((), last) / max(size[axis] - 1, 1)
        starts = torch.where(
            steps < size[axis] - 1, ((steps + phase) * spacing).long() - (phase * spacing).long(), last
        )
        values, places = (part.take_along_dim(starts, axis) for part in (values, places))
    return values, places


@decomposes("fractional_max_pool2d_backward", "fractional_max_pool3d_backward")
def _fractional_pool_backward(
    gradient: Tensor, x: Tensor, taps: Sequence[int], _: Sequence[int], places: Tensor
) -> Tensor:
    zeros = x.new_zeros(x.shape).flatten(-len(taps))
    return zeros.scatter_add(-1, places.flatten(-len(taps)), gradient.flatten(-len(taps))).view(x.shape)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    near, far = (1.5 * distance - 2.5) * distance * distance + 1, (1 - distance) * (distance - 2) ** 2 * 0.5
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _resize_smoothly(
    kernel: Callable[[Tensor], Tensor], radius: int, x: Tensor, size: Sequence[int], *options: Any
) -> Tensor:
    """With a kernel that widens as the image shrinks. If `options` begin with the input's shape, the gradient."""
    is_gradient = not isinstance(options[0], bool)
    old_size, aligns_corners, *factors = (*(options if is_gradient else (x.shape, *options)), None, None)
    if not x.is_floating_point():
        return NotImplemented
    result = widen(x)
    for old, new, factor in zip(map(int, old_size[2:]), map(int, size), factors, strict=False):  # they decide the taps
        scale = ((old - 1) / max(new - 1, 1) * (new > 1)) if aligns_corners else 1 / factor if factor else old / new
        width = max(scale, 1)
        centers = (count_to(new, x).to(result.dtype)[:, None] + 0.5) * scale
        pixels = (centers - radius * width + 0.5).floor() + count_to(2 * math.ceil(radius * width) + 1, x)
        weights = kernel((pixels + 0.5 - centers).abs() / width) * ((pixels >= 0) & (pixels < old))
        weights, pixels = weights / weights.sum(1, keepdim=True), pixels.long().clamp(0, old - 1)
        rows = result.transpose(2, 3)  # so after both axes they are back in order
        if is_gradient:
            shares = (rows[..., None] * weights).flatten(3)
            result = rows.new_zeros(*rows.shape[:3], old).index_add(3, pixels.flatten(), shares)
        else:
            result = torch.where(weights == 0, 0, rows[..., pixels] * weights).sum(4)
    return result.to(x.dtype).contiguous(memory_format=torch._prims_common.suggest_memory_format(x))


for _name, _kernel in {"bilinear": (_triangle, 1), "bicubic": (_cubic, 2)}.items():
    decomposes(f"_upsample_{_name}2d_aa", f"_upsample_{_name}2d_aa_backward")(
        functools.partial(_resize_smoothly, *_kernel)
    )


@decomposes("hardshrink_backward", "softshrink_backward")
def _shrink_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0, gradient)


@decomposes("_int_mm")
def _integer_matmul(left: Tensor, right: Tensor) -> Tensor:
    return left.int() @ right.int()
