"""Pads the rows of a tensor that is saved for the backward pass, such as logits over 50257 words, to whole vectors.

    forward:   x = mm(a, b)               ->  saved = padded_rows(mm(a, b), 50264);  x = clone(saved[..., :50257])
    backward:  x is an argument           ->  saved is the argument;                 x = clone(saved[..., :50257])

Within a region none of these moves data. The clone keeps PyTorch's strides right where an op of its own reads `x`.
"""

import functools

import torch
from torch.fx import GraphModule, Node

from tilewright.frontends.torch.call import Call, translates
from tilewright.frontends.torch.library import define
from tilewright.frontends.torch.metadata import example_of
from tilewright.graph.ir import Assembled, Piece, Tensor, new_loops, positions
from tilewright.torch_backend.saved_tensors import change_saved, hidden_saved, insert_after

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
    for node, argument in hidden_saved(forward, backward, result_count):
        if length := _padded_length(node):
            unpad = functools.partial(_without_padding, example_of(node).shape[-1])
            change_saved(node, argument, insert_after(node, _padded_rows, length), unpad)


def _padded_length(node: Node) -> int | None:
    if node.target not in (aten.mm.default, aten.addmm.default, aten.bmm.default):
        return None
    length, grain = example_of(node).shape[-1], _VECTOR_BYTES // example_of(node).itemsize
    is_ragged = isinstance(length, int) and length > _SHORTEST_ROW and length % grain
    return -(-length // grain) * grain if is_ragged else None


def _without_padding(length: int, padded: Node) -> Node:
    return insert_after(insert_after(padded, aten.slice.Tensor, -1, 0, length), aten.clone.default)
