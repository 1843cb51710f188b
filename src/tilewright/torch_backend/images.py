"""Keeps the activations of a convolutional network channels-last, as a CPU's kernels write and read them.

A tensor that is saved for the backward pass, or only goes from one region to another, need not have eager's strides.
"""

import functools
from collections.abc import Callable

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tilewright.frontends.torch.metadata import example_of, is_dense, storage_order, tensors_in
from tilewright.torch_backend.placement import placement_for
from tilewright.torch_backend.saved_tensors import change_saved, hidden_saved, insert_after
from tilewright.torch_backend.support import is_view

aten = torch.ops.aten
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def save_images_channels_last(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
    images = _images(forward.graph)
    for node, argument in hidden_saved(forward, backward, result_count):
        if node in images:
            stored = _clone(_FORMATS[example_of(node).ndim], node)
            change_saved(node, argument, stored, functools.partial(_clone, torch.contiguous_format))


def pass_images_channels_last(graph: Graph, is_private: Callable[[Node], bool]) -> None:
    """`is_private` says whether only regions write and read a tensor. Their ports follow its example."""
    for node in filter(is_private, _images(graph)):
        with detect_fake_mode(example := example_of(node)):
            node.meta["val"] = torch.empty_like(example, memory_format=_FORMATS[example.ndim])


def _images(graph: Graph) -> set[Node]:
    """The channels-first results of convolutions on a CPU, and the images that are computed from them."""
    images: set[Node] = set()
    for node in graph.nodes:
        is_derived = not is_view(node) and not images.isdisjoint(node.all_input_nodes)
        has_rank = any(x.ndim in _FORMATS for x in tensors_in(example_of(node)))
        if has_rank and (node.target in _CONVOLUTIONS or is_derived):
            images.add(node)
    return {node for node in images if isinstance(x := example_of(node), torch.Tensor) and _is_channels_first(x)}


def _is_channels_first(example: torch.Tensor) -> bool:
    if not example.is_cpu or example.layout != torch.strided or example.is_nested or free_unbacked_symbols(example):
        return False
    return (
        placement_for(example.device).target.is_cpu
        and storage_order(example) == list(range(example.ndim))
        and is_dense(example)
    )


def _clone(memory_format: torch.memory_format, node: Node) -> Node:
    return insert_after(node, aten.clone.default, memory_format=memory_format)
