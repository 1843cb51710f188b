"""Sequences and optionals. Their lengths are settled when the model is compiled, so they cost nothing when it runs."""

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.frontends.onnx.values import Value, tensors_in
from tilewright.graph import limits
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.ops import arranging, views
from tilewright.graph.ops.views import normalize_axis
from tilewright.indexing.expression import as_index


def _sequence(node: Node) -> list[Tensor]:
    if not isinstance(value := node.value(0), list):
        raise Error("input 0 must be a sequence")
    return value


def _position(node: Node, position: int, default: int, highest: int) -> int:
    length, (found, *_) = len(_sequence(node)), node.integers("position", position) or [default]
    if not -length <= found <= highest:
        raise Error(f"position {found} is out of range for a sequence of {length}")
    return found + length if found < 0 else found


TRANSLATORS |= {
    "Optional": lambda node: [node.value(0)],
    "OptionalHasElement": lambda node: Constant(np.array(node.value(0) is not None), ""),
    "SequenceAt": lambda node: _sequence(node)[_position(node, 1, 0, len(_sequence(node)) - 1)],
    "SequenceConstruct": lambda node: [node.operands],
    "SequenceEmpty": lambda node: [[]],
    "SequenceLength": lambda node: Constant(np.array(len(_sequence(node)), np.int64), ""),
}


@translates("OptionalGetElement")
def _element(node: Node) -> list[Value]:
    if node.value(0) is None:
        raise Error("the optional is empty")
    return [node.value(0)]


@translates("SequenceInsert")
def _insert(node: Node) -> list[Value]:
    tensors = _sequence(node)
    position = _position(node, 2, len(tensors), len(tensors))
    return [[*tensors[:position], node[1], *tensors[position:]]]


@translates("SequenceErase")
def _erase(node: Node) -> list[Value]:
    tensors = _sequence(node)
    position = _position(node, 1, -1, len(tensors) - 1)
    return [[*tensors[:position], *tensors[position + 1 :]]]


@translates("SplitToSequence")
def _split(node: Node) -> list[Value]:
    x, axis, split = node[0], node.axis(0), node.optional(1)
    if split and split.rank:
        return [arranging.pieces(x, axis, node.sizes("split", 1))]
    length, (step, *_) = node.static(x.shape[axis], "the size to split"), node.integers("split", 1) or [1]
    if step < 1:
        raise Error(f"the pieces have size {step}; it must be positive")
    limits.LIST.check(len(range(0, length, step)), "the sequence")
    pieces = arranging.pieces(x, axis, [as_index(min(step, length - start)) for start in range(0, length, step)])
    return [pieces if split or node.attribute("keepdims", 1) else [arranging.row(y, 0, axis) for y in pieces]]


@translates("ConcatFromSequence")
def _concatenate(node: Node) -> Tensor:
    tensors, stacks = _sequence(node), bool(node.attribute("new_axis", 0))
    if not tensors:
        raise Error("the sequence is empty")
    axis = normalize_axis(node.attribute("axis"), tensors[0].rank + stacks)
    return arranging.stack(tensors, axis) if stacks else views.concatenate(tensors, axis)


@translates("SequenceMap")
def _map(node: Node) -> list[Value]:
    body, length = node.attribute("body"), len(_sequence(node))
    if len(body.input) != len(node.inputs) or any(isinstance(x, list) and len(x) != length for x in node.inputs):
        raise Error("the sequences must have one length, and the subgraph one input for each of the node's")
    results: list[list[Tensor]] = [[] for _ in body.output]
    for n in range(length):
        given = {y.name: x[n] if isinstance(x, list) else x for x, y in zip(node.inputs, body.input, strict=True)}
        for result, value in zip(results, node.scope.run(body, given, as_index(n)), strict=True):
            result += tensors_in(value)
    return list(results)
