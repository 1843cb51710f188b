"""Decides whether a node can be compiled, by translating it alone."""

from collections.abc import Collection

import torch
from torch.fx import Node

from tilewright.errors import Error
from tilewright.frontends.torch.importer import NUMBER_TYPES, Importer, operands_of
from tilewright.frontends.torch.metadata import example_of, is_dense, tensors_in, type_of
from tilewright.frontends.torch.operators import translator_of
from tilewright.graph.ir import Input
from tilewright.graph.sizes import collect_assumptions
from tilewright.torch_backend.placement import placement_for


def is_view(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def refusal_of(node: Node, size_names: Collection[str], storage_is_read: bool) -> str | None:
    """Why the node must run in PyTorch. `storage_is_read` says that the graph may look between a tensor's elements."""
    if translator_of(node.target) is None:
        return (
            "it is random"
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            else "it has no translation"
        )
    results, importer = tensors_in(example_of(node)), Importer(size_names, {})
    if not results:
        return "it gives no tensor"
    try:
        placement_for(results[0].device)
        with collect_assumptions():
            for operand in operands_of(node):
                importer[operand] = _stand_in(operand, results[0].device, importer)
            importer.translate(node)
        for result in results:
            importer.sizes.shape(result.stride())
            if storage_is_read and not is_view(node) and not is_dense(result):
                return "its result is only a part of its storage"
    except Error as error:
        return str(error)
    return None


def _stand_in(operand: Node, device: torch.device, importer: Importer) -> Input:
    example = example_of(operand)
    if type(example) in NUMBER_TYPES:
        return Input(operand.name, NUMBER_TYPES[type(example)], ())
    if not isinstance(example, torch.Tensor):
        raise Error("an operand is not a tensor")
    if example.device != device and (example.ndim or example.device.type != "cpu"):
        raise Error("it moves data between devices")
    return Input(operand.name, type_of(example), importer.sizes.shape(example.shape))
