"""Translators from ATen operators to the op library."""

import torch

from tilewright.frontends.torch.call import TRANSLATORS, Translator
from tilewright.frontends.torch.operators import indexing, layers, pointwise, reductions, shapes, special  # noqa: F401


def translator_of(target: object) -> Translator | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name = target._schema.name.removeprefix("aten::")
    return TRANSLATORS.get(f"{name}.{target._overloadname}") or TRANSLATORS.get(name)
