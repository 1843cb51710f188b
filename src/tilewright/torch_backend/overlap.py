"""Keeps a graph that writes to an argument right when its arguments overlap in another way than when it was traced.

AOTAutograd builds the overlaps that it saw into the graph, and no guard checks them. So a call with other overlaps
gets a compile of its own.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch.fx import GraphModule

_MOST_PATTERNS = 8
Function = Callable[..., Any]


def guard_overlaps(
    module: GraphModule,
    examples: Sequence[Any],
    are_written: Sequence[bool],
    compiled: Function,
    compile_anew: Function,
) -> Function:
    """`are_written` is for AOTAutograd's inputs, which are not the module's if it merged some or took them apart."""
    watched = [n for n, x in enumerate(examples) if _is_plain(x)]
    written = {n for n in watched if (are_written[n] if len(are_written) == len(examples) else any(are_written))}
    if len(watched) < 2 or not written:
        return compiled
    expected = _overlaps(examples, watched, written)

    @functools.lru_cache(_MOST_PATTERNS)
    def for_pattern(*_: object) -> Any:
        """At fixed sizes, as PyTorch fails to compare a dynamic tensor with a parameter."""
        return compile_anew(GraphModule(module, copy.deepcopy(module.graph)).forward, dynamic=False)

    def call(*arguments: Any) -> Any:
        if (pattern := _overlaps(arguments, watched, written)) == expected:
            return compiled(*arguments)
        return for_pattern(pattern, *(size for size in arguments if isinstance(size, int)))(*arguments)

    return call


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided


def _owners(x: torch.Tensor) -> int:
    """Of its storage. Dynamo itself guards against one tensor being given twice."""
    storage = x.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata))


_ALONE = _owners(torch.empty(1, device="cpu"))


def _overlaps(arguments: Sequence[Any], watched: list[int], written: set[int]) -> tuple[Any, ...]:
    """Where each argument lies that shares elements with another, in a storage that is written."""
    if all(_owners(arguments[position]) == _ALONE for position in written):  # then hundreds of parameters cost nothing
        return ()
    by_storage = defaultdict(list)
    for position in watched:
        by_storage[arguments[position].untyped_storage()].append(position)
    places = []
    for group in by_storage.values():
        if len(group) > 1 and not written.isdisjoint(group):
            tensors = [arguments[position] for position in group]
            for n in sorted(compute_overlapping_tensors(tensors, symbolic=False)):
                x = tensors[n]
                places.append((group[0], group[n], x.storage_offset(), x.shape, x.untyped_storage().nbytes()))
    return tuple(places)
