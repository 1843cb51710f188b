"""Operators that count, or pick by a running count."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.frontends.torch.rules.table import checked, count_to, decomposes, read_or_zero, widen


def _places_of_true(mask: Tensor, count: int) -> Tensor:
    """The first `count` of them in the flattened mask. Where there are fewer, the others are its length."""
    return torch.searchsorted(mask.flatten().cumsum(0), count_to(count, mask), right=True)


@decomposes("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = torch.where(mask, mask.flatten().cumsum(0).view(x.shape) - 1, -1)
    places = checked(places, places < source.numel(), "masked_scatter: the source is too short for the mask")
    return torch.where(mask, read_or_zero(source, places), x).contiguous()


@decomposes("masked_scatter_backward")
def _masked_scatter_backward(gradient: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    gradient, mask = torch.broadcast_tensors(gradient, mask)
    return read_or_zero(gradient, _places_of_true(mask, math.prod(sizes))).view(sizes)


@decomposes("nonzero_static")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not x.ndim or not x.numel():
        return x.new_full((size, x.ndim), fill_value, dtype=torch.int64)
    places = _places_of_true(x != 0, size)
    columns = [places // math.prod(x.shape[axis + 1 :]) % extent for axis, extent in enumerate(x.shape)]
    return torch.where(places[:, None] < x.numel(), torch.stack(columns, 1), fill_value)


@decomposes("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        return NotImplemented
    owners = torch.searchsorted(repeats.cumsum(0), count_to(output_size, repeats), right=True).to(repeats.dtype)
    is_valid = (repeats.sum() == output_size) & (repeats >= 0).all()
    return checked(owners, is_valid, "repeat_interleave: the repeats must be counts that add up to output_size")


@decomposes("mode")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the most frequent values, and its last position."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    rows, order = x.transpose(dim, -1).sort(dim=-1, stable=True)
    counts = count_to(x.shape[dim], x) - torch.searchsorted(rows, rows)
    end = torch.where(rows.isnan(), 0, counts).argmax(-1, keepdim=True)
    values, positions = (part.gather(-1, end).transpose(dim, -1).contiguous() for part in (rows, order))
    return (values, positions) if keepdim else (values.squeeze(dim), positions.squeeze(dim))


def _range_of(x: Tensor, limits: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """That of the data unless `limits` are given, and widened by `margin` if it is a point."""
    low, high = x.aminmax() if not limits and x.numel() else (x.new_full((), n) for n in limits or (0, margin % 1 * 2))
    is_valid = low.isfinite() & high.isfinite() & (low <= high)
    low = checked(low, is_valid, "the range of a histogram must be finite and ascending")
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


def _tally(bins: Tensor, counts: Tensor, weights: Tensor, count: int) -> Tensor:
    """The weights in each bin, where `counts` holds."""
    return weights.new_zeros(count).index_add(0, torch.where(counts, bins, 0), torch.where(counts, weights, 0))


@decomposes("histc")
def _histogram_counts(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    values = widen(x.flatten()) if x.is_floating_point() else x.flatten().double()
    first, last = _range_of(values, None if low == high else (low, high), 1)
    places = ((values - first) * bins / (last - first)).long().clamp(max=bins - 1)
    return _tally(places, (first <= values) & (values <= last), torch.ones_like(places), bins).to(x.dtype)


@decomposes("_histogramdd_bin_edges")
def _bin_edges(points: Tensor, bins: Sequence[int], **options: Any) -> list[Tensor]:
    def along(axis: int, count: int) -> Tensor:
        limits = options.get("range") and options["range"][2 * axis : 2 * axis + 2]
        low, high = _range_of(points[..., axis], limits, 0.5)
        steps, width = count_to(count + 1, points), (high - low) / count
        return torch.where(steps < (count + 1) // 2, low + steps * width, high - (count - steps) * width)

    return [along(axis, count) for axis, count in enumerate(bins)]


@decomposes("_histogramdd_from_bin_tensors")
def _histogram(
    points: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False, **_: Any
) -> Tensor:
    points = points.reshape(-1, len(edges))
    bins, counts, volumes = 0, True, points.new_ones(())
    for values, steps in zip(points.unbind(1), edges, strict=True):
        bins = bins * (len(steps) - 1) + torch.searchsorted(steps[1:-1], values, right=True)
        counts, volumes = (steps[0] <= values) & (values <= steps[-1]) & counts, volumes[..., None] * steps.diff()
    weights = points.new_ones(points.shape[0]) if weight is None else weight.flatten()
    totals = _tally(bins, counts, weights, volumes.numel()).view(volumes.shape)
    return totals / totals.sum() / volumes if density else totals


@decomposes("_histogramdd_from_bin_cts")
def _even_histogram(points: Tensor, bins: Sequence[int], **options: Any) -> Tensor:
    return _histogram(points, _bin_edges(points, bins, **options), **options)


@decomposes("histogram.bin_ct", "histogram.bins_tensor")
def _flat_histogram(x: Tensor, bins: int | Tensor = 100, **options: Any) -> tuple[Tensor, Tensor]:
    points = x.reshape(x.numel(), 1)
    edges = [bins.clone()] if isinstance(bins, Tensor) else _bin_edges(points, [bins], **options)
    return _histogram(points, edges, **options), edges[0]
