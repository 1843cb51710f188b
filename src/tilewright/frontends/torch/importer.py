"""Reads nodes of a functional ATen graph into Graph IR."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.torch.call import Call, Number
from tilewright.frontends.torch.metadata import Sizes, example_of, type_of
from tilewright.frontends.torch.operators import translator_of
from tilewright.graph.ir import Input, Tensor, compute, name_new_ops
from tilewright.graph.ops import elementwise, views
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE
from tilewright.indexing.maps import Shape

NUMBER_TYPES = {
    **dict.fromkeys([torch.SymFloat, float], DType.FLOAT64),
    **dict.fromkeys([torch.SymBool, bool], DType.BOOL),
}


def is_size(node: Node) -> bool:
    return type(example_of(node)) in (int, torch.SymInt)


def operands_of(node: Node) -> list[Node]:
    """Sizes are left out: their examples say how to compute them."""
    return [operand for operand in node.all_input_nodes if not is_size(operand)]


class Importer:
    """Use it while assumptions are being collected."""

    def __init__(self, size_names: Iterable[str], fixed_sizes: Mapping[str, int]) -> None:
        self.sizes = Sizes(size_names, fixed_sizes)
        self._values: dict[Node, Any] = {}

    def __getitem__(self, node: Node) -> Any:
        return self.sizes.index(example_of(node)) if is_size(node) else self._values[node]

    def __setitem__(self, node: Node, tensor: Tensor) -> None:
        self._values[node] = Number(tensor) if type(example_of(node)) in NUMBER_TYPES else tensor

    def declare(self, node: Node, order: Iterable[int]) -> tuple[Input, Tensor]:
        """An input with the node's axes in that order, and the tensor to read it through."""
        example = example_of(node)
        if type(example) in NUMBER_TYPES:
            number = Input(node.name, NUMBER_TYPES[type(example)], ())
            return number, number
        extents = [example.shape[axis] for axis in order]
        declared = Input(node.name, type_of(example), tuple(map(self.sizes.declare, extents)))
        return declared, _with_shape(declared, self.sizes.shape(extents))

    def translate(self, node: Node) -> None:
        if node.target is operator.getitem:
            self._values[node] = self[node.args[0]][node.args[1]]
            return
        if (translator := translator_of(node.target)) is None:
            raise Error("it has no translation")
        results, example = translator(Call(node, self.__getitem__, self.sizes)), example_of(node)
        if isinstance(results, Tensor):
            self._values[node] = self._conform(results, example, node.name)
        else:
            self._values[node] = [
                None if result is None or x is None else self._conform(result, x, node.name)
                for result, x in zip(results, example, strict=True)
            ]

    def _conform(self, result: Tensor, example: torch.Tensor, name: str) -> Tensor:
        """Give the result PyTorch's type, and its way of writing each size, so that equal sizes look equal."""
        shape, dtype = self.sizes.shape(example.shape), type_of(example)
        if result.dtype is not dtype:
            result = elementwise.cast(result, dtype)
        if result.rank != len(shape) or [n is ONE for n in result.shape] != [n is ONE for n in shape]:
            result = views.reshape(result, shape)
        result = _with_shape(result, shape)
        name_new_ops(result, name)
        return result


def _with_shape(x: Tensor, shape: Shape) -> Tensor:
    """`shape` is that of `x`, perhaps written in another way."""
    for found, expected in zip(x.shape, shape, strict=True):
        assume_equal(found, expected, f"the shape is {list(x.shape)}, but must be {list(shape)}")
    return x if x.shape == shape else compute(shape, x.read)
