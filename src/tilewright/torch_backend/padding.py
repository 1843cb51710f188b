"""Pads the rows of a tensor that is saved for the backward pass, such as logits over 50257 words, to whole vectors.

    forward:   x = mm(a, b)               ->  saved = padded_rows(mm(a, b), 50264);  x = clone(saved[..., :50257])
    backward:  x is an argument           ->  saved is the argument;                 x = clone(saved[..., :50257])

Within a region none of these moves data. The clone keeps PyTorch's strides right where an op of its own reads `x`.
"""

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node

from tilewright.frontends.torch.call import Call, translates
from tilewright.frontends.torch.library import define
from tilewright.frontends.torch.metadata import example_of
from tilewright.graph.ir import Assembled, Piece, Tensor, new_loops, positions
from tilewright.torch_backend.support import is_view

aten = torch.ops.aten
_VECTOR_BYTES = 16
_SHORTEST_ROW = 1024


def _pad_uncompiled(x: torch.Tensor, length: int) -> torch.Tensor:
    return torch.nn.functional.pad(x, (0, length - x.shape[-1]))


_padded_rows = define("padded_rows(Tensor x, int length) -> Tensor", _pad_uncompiled, _pad_uncompiled)


@translates("tilewright::padded_rows")
def _translate(call: Call) -> Tensor:
    """The padding is neither written nor read."""
    axes = new_loops(call.x.shape)
    return Assembled(call.dtype, call.shape, (Piece(call.x, axes, positions(axes)),))


def pad_saved_products(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
    """The forward graph's outputs after its first `result_count` are the saved ones."""
    output = forward.graph.output_node()
    results, saved = set(output.args[0][:result_count]), output.args[0][result_count:]
    arguments = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in saved:
        if node.name in arguments and (length := _padded_length(node)) and not _is_seen(node, results):
            readers, argument = [user for user in node.users if user is not output], arguments[node.name]
            padded = _insert_after(node, _padded_rows, length)
            output.replace_input_with(node, padded)
            _read_without_padding(padded, node, readers, example_of(node).shape[-1])
            argument.meta["val"] = example_of(padded)
            _read_without_padding(argument, argument, list(argument.users), example_of(node).shape[-1])
    forward.recompile()
    backward.recompile()


def _padded_length(node: Node) -> int | None:
    if node.target not in (aten.mm.default, aten.addmm.default, aten.bmm.default):
        return None
    length, grain = example_of(node).shape[-1], _VECTOR_BYTES // example_of(node).itemsize
    is_ragged = isinstance(length, int) and length > _SHORTEST_ROW and length % grain
    return -(-length // grain) * grain if is_ragged else None


def _is_seen(node: Node, results: set[Node]) -> bool:
    """Whether the caller gets the tensor or a view of it, which must have eager's strides."""
    return node in results or any(_is_seen(user, results) for user in node.users if is_view(user))


def _read_without_padding(padded: Node, old: Node, readers: list[Node], length: int) -> None:
    new = _insert_after(_insert_after(padded, aten.slice.Tensor, -1, 0, length), aten.clone.default)
    for reader in readers:
        reader.replace_input_with(old, new)


def _insert_after(operand: Node, target: Any, *settings: int) -> Node:
    """Or, after an argument, just before its first reader."""
    graph, example = operand.graph, example_of(operand)
    place = min(operand.users) if operand.op == "placeholder" else operand.next
    with graph.inserting_before(place), detect_fake_mode(example):
        node = graph.call_function(target, (operand, *settings))
        node.meta["val"] = target(example, *settings)
    return node
