"""Operators of our own, which decompositions put into PyTorch's graphs."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("tilewright", "FRAGMENT")


def define(schema: str, uncompiled: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """`uncompiled` serves a graph that is left to PyTorch, and `fake` gives the results' types and strides."""
    name = _library.define(schema, tags=tags)
    _library.impl(name, uncompiled, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{name}", fake, lib=_library)
    return getattr(torch.ops.tilewright, name).default
