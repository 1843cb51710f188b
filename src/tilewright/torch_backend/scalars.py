"""Keeps Dynamo from dropping a write to a float64 CPU scalar.

It takes such a tensor for a Python float that may vary. When AOTAutograd finds no use made of that, it has Dynamo trace
again with the float as a constant, which deletes every unused op that gives the tensor, even one that writes to it.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import GraphModule


@contextlib.contextmanager
def writes_to_scalars_kept(module: GraphModule) -> Iterator[None]:
    """AOTAutograd asks for no new trace if the float counts as a constant already. A new trace must not think so."""
    unused = (node for node in module.graph.nodes if node.op != "placeholder" and not node.users)
    numbers = (getattr(node.meta.get("example_value"), "item_memo", None) for node in unused)
    names = {str(x) for x in numbers if isinstance(x, torch.SymFloat)} - TensorifyState.force_specializations
    TensorifyState.force_specializations |= names
    try:
        yield
    finally:
        TensorifyState.force_specializations -= names
