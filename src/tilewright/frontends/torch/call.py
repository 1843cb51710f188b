"""One call of an ATen operator, as its translator sees it."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.torch.metadata import (
    Sizes,
    element_type,
    example_of,
    is_dense,
    storage_order,
    tensors_in,
    type_of,
    typical,
)
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import elementwise, views
from tilewright.indexing.expression import ONE, Index, as_index
from tilewright.indexing.maps import Shape


class Number(NamedTuple):
    """A Python float or bool whose value arrives with each call."""

    tensor: Tensor


class Call:
    """Arguments go by their names in the operator's schema, or by position."""

    def __init__(self, node: Node, find: Callable[[Node], Any], sizes: Sizes) -> None:
        self.node, self._find, self._sizes = node, find, sizes
        self.name, self.overload = node.target._schema.name.removeprefix("aten::"), node.target._overloadname
        self._arguments = {
            x.name: node.args[position] if position < len(node.args) else node.kwargs.get(x.name, x.default_value)
            for position, x in enumerate(node.target._schema.arguments)
        }

    def _given(self, key: str | int) -> Any:
        return list(self._arguments.values())[key] if isinstance(key, int) else self._arguments.get(key)

    def __getitem__(self, key: str | int) -> Any:
        """A tensor, a value that is known now, or None if this overload has no such argument."""

        def known(node: Node) -> Any:
            value = self._find(node)
            if isinstance(value, Number) or (isinstance(value, Index) and value.constant is None):
                raise Error(f"argument {key!r} must be a constant")
            return value.constant if isinstance(value, Index) else value

        return map_arg(self._given(key), known)

    def is_computed(self, key: str | int) -> bool:
        """Whether a tensor argument begins a storage that the graph made, whatever a caller passes."""
        node = self._given(key)
        while getattr(node.target, "is_view", False) or node.target is operator.getitem:
            node = node.args[0]
        return bool(node.op == "call_function")

    def has(self, key: str) -> bool:
        return self._given(key) is not None

    @property
    def x(self) -> Tensor:
        return self.operand(0)

    @property
    def along(self) -> Tensor:
        """The first operand, with the one axis that PyTorch lets a scalar pretend to have."""
        return self.vector(0)

    def vector(self, key: str | int) -> Tensor:
        x = self.operand(key)
        return x if x.rank else views.reshape(x, [ONE])

    def operand(self, key: str | int, dtype: DType | None = None) -> Tensor:
        """A tensor or a number, as a tensor of `dtype`."""
        value = map_arg(self._given(key), self._find)
        if isinstance(value, Number):
            value = value.tensor
        elif isinstance(value, Index):
            value = views.full((), scalar.index_value(value))
        elif isinstance(value, int | float):
            value = views.full((), scalar.literal(value, dtype or self.dtype))
        if not isinstance(value, Tensor):
            raise Error(f"argument {key!r} must be a tensor or a real number")
        if value.dtype.is_float and dtype and not dtype.is_float and dtype is not DType.BOOL and dtype.bytes < 4:
            value = elementwise.cast(value, DType.INT64)  # PyTorch wraps what does not fit, where a cast saturates
        return elementwise.cast(value, dtype) if dtype and value.dtype is not dtype else value

    def index(self, key: str) -> Index:
        return _as_size(map_arg(self._given(key), self._find))

    def indices(self, key: str) -> list[Index]:
        return list(map(_as_size, map_arg(self._given(key), self._find)))

    def axis(self, key: str = "dim") -> int:
        return views.normalize_axis(self[key], max(self.x.rank, 1))

    def axes(self, key: str = "dim") -> set[int]:
        """No axes means all of them."""
        given, rank = self[key], self.x.rank
        given = [given] if isinstance(given, int) else given
        return {views.normalize_axis(axis, rank) for axis in given or range(rank)} if rank else set()

    def promoted_type(self, *keys: str | int) -> DType:
        examples = [map_arg(self._given(key), example_of) for key in keys]
        stand_ins = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        return element_type(torch.result_type(*(stand_ins.get(type(x), x) for x in examples)))

    def dense_strides(self, key: str | int) -> Shape:
        """Of a tensor argument that fills its storage."""
        example = example_of(self._given(key))
        if (
            not is_dense(example)
            or typical(example.untyped_storage().size()) != typical(example.numel()) * example.itemsize
        ):
            raise Error("its operand is only a part of its storage")
        return self._sizes.shape(example.stride())

    def storage(self, key: str | int) -> Tensor:
        """The elements of a tensor argument that fills its storage, in the order that they lie there."""
        self.dense_strides(key)
        x = self.operand(key)
        return views.reshape(views.transpose(x, storage_order(example_of(self._given(key)))), [x.size])

    @cached_property
    def example(self) -> torch.Tensor:
        return tensors_in(example_of(self.node))[0]

    @property
    def dtype(self) -> DType:
        """Of the first result."""
        return type_of(self.example)

    @property
    def shape(self) -> Shape:
        """Of the first result."""
        return self.shape_of(0)

    def shape_of(self, result: int) -> Shape:
        return self._sizes.shape(tensors_in(example_of(self.node))[result].shape)


def per_axis(values: Sequence[int] | int, rank: int) -> list[int]:
    """One value stands for all axes."""
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def _as_size(value: object) -> Index:
    if not isinstance(value, int | Index):
        raise Error("a size must be an integer")
    return as_index(value)


Translator = Callable[[Call], Tensor | Sequence[Tensor | None]]
# By "name.overload", or by "name" for every overload. Results are cast to the type that PyTorch gives them, and
# need not have its axes of length 1.
TRANSLATORS: dict[str, Translator] = {}


T = TypeVar("T", bound=Translator)


def translates(*names: str) -> Callable[[T], T]:
    def register(translator: T) -> T:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register
