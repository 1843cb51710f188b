"""Decomposes random operators into draws of bits, uniform numbers and normal numbers (see `seeds`)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.frontends.torch.rules.table import Rule, checked, decomposes, widen
from tilewright.frontends.torch.seeds import draw

SAMPLERS: dict[Any, Rule] = {}


def _samples(*names: str) -> Callable[[Rule], Rule]:
    """An operator stays as it is if it has a generator of its own, or gives complex numbers or pinned memory."""

    def register(rule: Rule) -> Rule:
        def decompose(*arguments: Any, generator: Any = None, **keywords: Any) -> Any:
            types = [keywords.get("dtype"), *(x.dtype for x in arguments if isinstance(x, Tensor))]
            if generator or keywords.get("pin_memory") or any(x and x.is_complex for x in types):
                return NotImplemented
            return rule(*arguments, **keywords)

        decomposes(*names, table=SAMPLERS)(decompose)
        return rule

    return register


def _wide(distribution: str, x: Tensor) -> Tensor:
    """In at least float32, so that a small probability is not rounded away."""
    return draw(distribution, x.shape, torch.promote_types(x.dtype, torch.float32), x.device)


def _like(x: Tensor, values: Tensor, **options: Any) -> Tensor:
    """With the type and the strides that eager mode gives."""
    return torch.ops.aten.copy(torch.empty_like(x, **options), values)


@_samples("uniform")
def _uniform(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    torch._check(low <= high, lambda: f"the range from {low} to {high} is empty")
    if (low, high) == (0, 1):
        return _like(x, draw("uniform", x.shape, x.dtype, x.device))
    values = (_wide("uniform", x) * (high - low) + low).to(x.dtype)
    return _like(x, torch.where(values == high, low, values))  # rounding may reach the open end


@_samples("normal_functional")
def _normal(x: Tensor, mean: float | Tensor = 0, std: float | Tensor = 1) -> Tensor:
    if not isinstance(std, Tensor):
        torch._check(std >= 0, lambda: f"the standard deviation is {std}; it must not be negative")
    return _like(x, _wide("normal", x) * std + mean)


@_samples("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
def _normal_of_tensors(mean: float | Tensor, std: float | Tensor = 1) -> Tensor:
    return _normal(torch.add(mean, std).contiguous(), mean, std)


@_samples("normal.float_float")
def _normal_of_numbers(mean: float, std: float, size: Sequence[int], **options: Any) -> Tensor:
    return _normal(torch.empty(size, **options), mean, std)


def _integers(x: Tensor, *limits: int) -> Tensor:
    """Taking a remainder of 63 bits favours no value by more than `(high - low) / 2**63`."""
    low, high = (0, *limits)[-2:]
    torch._check(low < high, lambda: f"the range from {low} to {high} is empty")
    bits = draw("bits", x.shape, torch.int64, x.device)
    if high - low >= 2**63:
        span = high - low - 2**64  # int64 wraps, so the signed bits are shifted by at most one span
        return _like(x, torch.where(bits < low, bits + span, torch.where(bits > high - 1, bits - span, bits)))
    return _like(x, (bits & 2**63 - 1).fmod(high - low) + low)


@_samples("randint", "randint.low")
def _randint(*arguments: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    *limits, size = arguments
    return _integers(torch.empty(size, dtype=dtype or torch.int64, **options), *limits)


@_samples("randperm")
def _permutation(count: int, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    result = torch.empty(count, dtype=dtype or torch.int64, **options)
    return _like(result, draw("bits", result.shape, torch.int64, result.device).argsort())


@_samples("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def _bernoulli(x: Tensor, p: float | Tensor | None = None) -> Tensor:
    if isinstance(p, float):
        torch._check(0 <= p <= 1, lambda: f"the probability is {p}; it must be from 0 to 1")
    return _like(x, _wide("uniform", x) < (x if p is None else p))


@_samples("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = _like(x, _wide("uniform", x) >= p, dtype=torch.bool)
    return x * keep * (0 if p == 1 else 1 / (1 - p)), keep


@_samples("rrelu_with_noise_functional")
def _randomized_relu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> tuple[Tensor, Tensor]:
    if not training:
        return torch.ops.aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, _uniform(x, lower, upper), 1)
    return x * slopes, slopes


def _positive_uniform(x: Tensor) -> Tensor:
    """In (0, 1)."""
    values = _wide("uniform", x)
    return values.clamp(min=torch.finfo(values.dtype).eps / 4)


@_samples("exponential")
def _exponential(x: Tensor, rate: float = 1) -> Tensor:
    torch._check(rate > 0, lambda: f"the rate is {rate}; it must be positive")
    return _like(x, _positive_uniform(x).log() / -rate)


@_samples("geometric")
def _geometric(x: Tensor, p: float) -> Tensor:
    torch._check(0 < p < 1, lambda: f"the probability is {p}; it must lie between 0 and 1")
    return _like(x, (_positive_uniform(x).log() / math.log1p(-p)).ceil())


@_samples("cauchy")
def _cauchy(x: Tensor, median: float = 0, sigma: float = 1) -> Tensor:
    torch._check(sigma > 0, lambda: f"the scale is {sigma}; it must be positive")
    return _like(x, ((_wide("uniform", x) - 0.5) * math.pi).tan() * sigma + median)


@_samples("log_normal")
def _log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Tensor:
    torch._check(std > 0, lambda: f"the standard deviation is {std}; it must be positive")
    return _like(x, (_wide("normal", x) * std + mean).exp())


@_samples("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    weights = widen(weights)
    is_valid = ((weights >= 0) & weights.isfinite()).all() & (weights.sum(-1) > 0).all()
    weights = checked(weights, is_valid, "multinomial: the weights must be finite and not negative, and not all zero")
    if count == 1 or not replacement:  # the first to finish of exponential races
        speeds = weights / _exponential(weights)
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices
    totals = weights.double().cumsum(-1)
    shares = draw("uniform", [*weights.shape[:-1], count], totals.dtype, weights.device)
    return torch.searchsorted(totals[..., :-1], shares * totals[..., -1:], right=True)


def _filling(make: Rule, fill: Rule) -> Rule:
    return lambda model, *arguments, **options: fill(make(model, **options), *arguments)


_samples("rand")(_filling(torch.empty, _uniform))
_samples("randn")(_filling(torch.empty, _normal))
_samples("rand_like")(_filling(torch.empty_like, _uniform))
_samples("randn_like")(_filling(torch.empty_like, _normal))
_samples("randint_like", "randint_like.low_dtype")(_filling(torch.empty_like, _integers))
