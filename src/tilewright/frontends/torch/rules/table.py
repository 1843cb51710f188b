"""The table of our own decompositions, and what they share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from tilewright.frontends.torch.library import define

Rule = Callable[..., Any]  # may give NotImplemented, to leave the operator as it is
RULES: dict[Any, Rule] = {}

R = TypeVar("R", bound=Rule)


def _overload(name: str) -> Any:
    """Of ATen, by "name.overload", or by "name" for the default."""
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def decomposes(*names: str, table: dict[Any, Rule] = RULES) -> Callable[[R], R]:
    """An operator whose sizes depend on data stays as it is: its parts would not compile either."""

    def register(rule: R) -> R:
        def decompose(*arguments: Any, **keywords: Any) -> Any:
            sized = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor | torch.SymInt)]
            return NotImplemented if free_unbacked_symbols(sized) else rule(*arguments, **keywords)

        table.update(dict.fromkeys(map(_overload, names), decompose))
        return rule

    return register


def _check_uncompiled(x: Tensor, condition: Tensor, message: str) -> Tensor:
    torch._assert_async(condition.all(), message)
    return x.clone()


# `x`, but the call ends in an error unless `condition`, which broadcasts to it, holds.
checked = define(
    "checked(Tensor x, Tensor condition, str message) -> Tensor", _check_uncompiled, lambda x, *_: x.clone()
)


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device)


def read_or_zero(x: Tensor, places: Tensor) -> Tensor:
    """Of the flattened tensor. The place just past its end, which is also -1, reads zero."""
    return torch.constant_pad_nd(x.flatten(), (0, 1)).take(places)
