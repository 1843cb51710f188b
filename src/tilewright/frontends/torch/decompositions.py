"""Chooses which of PyTorch's decompositions bring a graph down to the operators that have translators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tilewright.frontends.torch.operators import translator_of
from tilewright.frontends.torch.rules import RULES

# `detach` must become `alias` though it could be translated: whatever passes through it is saved, never computed again.
_BEYOND_THE_CORE = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional addmv
    _addmm_activation batch_norm_backward as_strided_copy detach dist ldexp narrow_copy
    native_batch_norm native_group_norm permute_copy rrelu_with_noise_backward tril_indices triu_indices unbind_copy
    upsample_bicubic2d upsample_bilinear2d upsample_nearest2d upsample_trilinear3d view_copy
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_THE_CORE.split()])
    rules = {**core_aten_decompositions(), **more}
    return {target: rule for target, rule in rules.items() if not stays_whole(target)} | RULES


def stays_whole(target: Any) -> bool:
    """Random operators are left to `sampling`, which only a caller that can draw seeds applies."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and "attention" not in str(target)
    return is_random or translator_of(target) is not None
