"""Steers PyTorch's choice of what a forward pass saves for its backward pass, and what that computes again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node

from tilewright.frontends.torch.seeds import merge_seeds
from tilewright.torch_backend.images import save_images_channels_last
from tilewright.torch_backend.padding import pad_saved_products

aten = torch.ops.aten


def split_joint_graph(joint: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
    """A view is never saved, only what it is a view of: a slice would have to be copied to be a region's input."""
    _take_parts_singly(joint.graph)
    with torch._functorch.config.patch(recompute_views=True):
        forward, backward = min_cut_rematerialization_partition(merge_seeds(joint), inputs, **settings)
    pad_saved_products(forward, backward, settings["num_fwd_outputs"])
    save_images_channels_last(forward, backward, settings["num_fwd_outputs"])
    forward.recompile()
    backward.recompile()
    return forward, backward


def _take_parts_singly(graph: Graph) -> None:
    """The partitioner does not know that these ops give views."""
    for node in graph.find_nodes(op="call_function", target=aten.unbind.int):
        x, axis = _with_axis(node)[:2]
        for part in list(node.users):
            _replace(part, aten.select.int, x, axis, part.args[1])
    for node in graph.find_nodes(op="call_function", target=aten.split_with_sizes.default):
        x, lengths, axis = _with_axis(node)[:3]
        for part in list(node.users) if all(isinstance(length, int) for length in lengths) else ():
            start, number = sum(lengths[: part.args[1]]), part.args[1]
            _replace(part, aten.slice.Tensor, x, axis, start, start + lengths[number])


def _with_axis(node: Node) -> list[Any]:
    """A graph leaves out a last argument that has its default value."""
    return [*node.args, 0]


def _replace(node: Node, target: Any, *arguments: Any) -> None:
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(node.graph.call_function(target, arguments), propagate_meta=True)
    node.graph.erase_node(node)
