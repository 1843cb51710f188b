"""Decides whether a node can be compiled, by translating it alone."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from tilewright.errors import Error
from tilewright.frontends.torch.importer import NUMBER_TYPES, Importer, operands_of
from tilewright.frontends.torch.metadata import example_of, is_dense, tensors_in, type_of
from tilewright.frontends.torch.operators import translator_of
from tilewright.graph.ir import Input
from tilewright.graph.ops import elementwise
from tilewright.graph.sizes import collect_assumptions
from tilewright.torch_backend.placement import placement_for


def is_view(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def is_update(node: Node) -> bool:
    """One of the ops with which AOTAutograd ends a graph that changes its arguments."""
    is_write = node.target in (torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor)
    return is_write and node.args[0].op == "placeholder" and all(user.op == "output" for user in node.users)


def translate(importer: Importer, node: Node) -> None:
    if node.target is torch.ops.aten.copy_.default:
        importer[node] = elementwise.cast(importer[node.args[1]], importer[node.args[0]].dtype)
    else:
        importer.translate(node)


def is_collective(node: Node) -> bool:
    """Communication between processes, which is PyTorch's to do."""
    return "c10d" in getattr(node.target, "namespace", "")


def exposed_by(calls: Iterable[Node]) -> set[Node]:
    """What `as_strided` and its kin read, and the tensors that those are views or updated copies of."""
    exposed: set[Node] = set()
    waiting = [node.args[0] for node in calls if "as_strided" in str(node.target)]
    while waiting:
        if (node := waiting.pop()) not in exposed:
            exposed.add(node)
            waiting += node.all_input_nodes[:1]
    return exposed


def is_float_arithmetic(node: Node) -> bool:
    """PyTorch writes arithmetic on Python floats that vary between calls as ops on float64 scalars."""
    examples = [example_of(x) for x in (node, *operands_of(node))]
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and all(
        isinstance(x, torch.Tensor) and (x.ndim, x.dtype, x.device.type) == (0, torch.float64, "cpu") for x in examples
    )


@dataclass(frozen=True)
class Support:
    size_names: Collection[str]  # of all the sizes that the graph's arguments give
    exposed: Collection[Node]  # whose storage is read between their elements too

    def refusal_of(self, node: Node) -> str | None:
        """Why the node must run in PyTorch."""
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return "it may draw random numbers"
        try:
            self._translate(node)
        except Error as error:
            return str(error)
        return None

    def _translate(self, node: Node) -> None:
        results, importer = tensors_in(example_of(node)), Importer(self.size_names, {})
        if not results or (translator_of(node.target) is None and node.target is not torch.ops.aten.copy_.default):
            raise Error("it has no translation")
        placement_for(results[0].device)
        with collect_assumptions():
            for operand in operands_of(node):
                importer[operand] = _stand_in(operand, results[0].device, importer)
            translate(importer, node)
        for result in results:
            importer.sizes.shape(result.stride())
            if node in self.exposed and not is_view(node) and not is_dense(result):
                raise Error("its result is only a part of its storage")


def _stand_in(operand: Node, device: torch.device, importer: Importer) -> Input:
    example = example_of(operand)
    if type(example) in NUMBER_TYPES:
        return Input(operand.name, NUMBER_TYPES[type(example)], ())
    if not isinstance(example, torch.Tensor):
        raise Error("an operand is not a tensor")
    if example.device != device and (example.ndim or example.device.type != "cpu"):
        raise Error("it moves data between devices")
    return Input(operand.name, type_of(example), importer.sizes.shape(example.shape))
