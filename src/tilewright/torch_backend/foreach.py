"""Writes the `_foreach` operators, which optimisers use, as one ordinary op for each tensor of their lists."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_PREFIX = "_foreach_"
_NOT_AS_IN_TORCH: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, left, right, value=1: torch.addcdiv(x, left, right, value=value),
    "addcmul": lambda x, left, right, value=1: torch.addcmul(x, left, right, value=value),
    "copy": torch.ops.aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "zero": torch.zeros_like,
}


@functools.cache
def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    return {target: functools.partial(_for_each, function) for target, function in _operators()}


def _operators() -> Iterator[tuple[Any, Callable[..., Any]]]:
    for name in {x.removeprefix(_PREFIX).rstrip("_") for x in dir(torch) if x.startswith(_PREFIX)}:
        if function := _NOT_AS_IN_TORCH.get(name) or getattr(torch, name, None):
            packet = getattr(torch.ops.aten, _PREFIX + name)
            for target in (getattr(packet, overload) for overload in packet.overloads()):
                takes_tensor_of_scalars = "Tensor scalars" in str(target._schema)
                if not target._schema.is_mutable and not takes_tensor_of_scalars:
                    yield target, function


def _for_each(function: Callable[..., Any], *arguments: Any, **named: Any) -> list[torch.Tensor]:
    count = next(len(x) for x in arguments if isinstance(x, list | tuple))
    columns = (x if isinstance(x, list | tuple) else [x] * count for x in arguments)
    return [function(*row, **named) for row in zip(*columns, strict=True)]
