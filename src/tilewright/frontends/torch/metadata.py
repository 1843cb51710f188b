"""Reads types, sizes and strides from the example values that PyTorch leaves on a graph's nodes."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.indexing.expression import Index, as_index, ceil_divide, maximum, minimum, size
from tilewright.indexing.maps import Shape

_SIZE_FUNCTIONS: dict[str, Callable[[Index, Index], Index]] = {
    "Add": Index.__add__,
    "Mul": Index.__mul__,
    "Max": maximum,
    "Min": minimum,
}
_SIZE_DIVISIONS: dict[str, Callable[[Index, Index], Index]] = {
    "CeilDiv": ceil_divide,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], Index.__floordiv__),
    **dict.fromkeys(["Mod", "PythonMod"], Index.__mod__),
}


def example_of(node: Node) -> Any:
    if node.op == "get_attr":
        return functools.reduce(getattr, node.target.split("."), node.graph.owning_module)
    return node.meta.get("val")


def tensors_in(example: Any) -> list[torch.Tensor]:
    return [x for x in (example if isinstance(example, list | tuple) else [example]) if isinstance(x, torch.Tensor)]


def element_type(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in map(str, DType):
        raise Error(f"type {name} is not supported")
    return DType(name)


def type_of(example: torch.Tensor) -> DType:
    if example.layout != torch.strided or example.is_nested:
        raise Error("sparse and nested tensors are not supported")
    return element_type(example.dtype)


def symbol_name(value: Any) -> str | None:
    """The name of the size that `value` is, if it is a lone symbol."""
    return str(value.node.expr) if isinstance(value, torch.SymInt) and value.node.expr.is_Symbol else None


def typical(value: int | torch.SymInt) -> int:
    """The value in the call that was traced. Asking for it this way adds no guard."""
    if not isinstance(value, torch.SymInt):
        return value
    hint = value.node.maybe_as_int() if value.node.hint is None else value.node.hint
    if hint is None:
        raise Error("a size depends on data")
    return int(hint)


def storage_order(example: torch.Tensor) -> list[int]:
    """The axes from the largest stride to the smallest. Those of length 1 stay where they are."""
    long = [axis for axis, extent in enumerate(example.shape) if typical(extent) > 1]
    by_stride = iter(sorted(long, key=lambda axis: -typical(example.stride(axis))))
    return [next(by_stride) if axis in long else axis for axis in range(example.ndim)]


def inverse_order(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_dense(example: torch.Tensor) -> bool:
    """Whether the elements fill the start of the storage, each place once."""
    expected = 1
    for axis in reversed(storage_order(example)):
        extent = typical(example.shape[axis])
        if extent > 1 and typical(example.stride(axis)) != expected:
            return typical(example.numel()) == 0
        expected *= extent
    return typical(example.storage_offset()) == 0


class Sizes:
    """Turns PyTorch's symbolic integers into indices."""

    def __init__(self, names: Iterable[str], fixed: Mapping[str, int]) -> None:
        self._names, self._fixed = set(names), fixed
        self.used: dict[str, None] = {}
        self.declared: dict[str, None] = {}  # the sizes that lie on an axis of an input
        self._formulas: dict[str, str] = {}

    def named(self, name: str) -> Index:
        return as_index(self._fixed[name]) if name in self._fixed else size(name)

    def declare(self, extent: int | torch.SymInt) -> Index:
        """An input's extent must be a constant or a lone size, so a formula gets a size of its own."""
        if not isinstance(extent, torch.SymInt) or extent.node.expr.is_Integer:
            return self.index(extent)
        name = symbol_name(extent) or self._formulas.setdefault(str(extent), f"extent{len(self._formulas)}")
        self.declared[name] = None
        return self.named(name)

    def index(self, value: int | torch.SymInt) -> Index:
        return self._convert(value.node.expr) if isinstance(value, torch.SymInt) else as_index(value)

    def shape(self, values: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.index, values))

    def _convert(self, expression: Any) -> Index:
        if expression.is_Integer:
            return as_index(int(expression))
        if expression.is_Symbol:
            if expression.name not in self._names:
                raise Error("a size does not follow from the sizes of the inputs")
            self.used[expression.name] = None
            return self.named(expression.name)
        function, operands = type(expression).__name__, list(map(self._convert, expression.args))
        if function in _SIZE_FUNCTIONS:
            return functools.reduce(_SIZE_FUNCTIONS[function], operands)
        if function in _SIZE_DIVISIONS and expression.args[1].is_nonnegative:
            return _SIZE_DIVISIONS[function](*operands)
        if function in ("Pow", "PowByNatural") and (operands[1].constant or 0) > 0:
            return functools.reduce(Index.__mul__, operands[:1] * operands[1].offset)
        raise Error(f"the size {expression} is not supported")
