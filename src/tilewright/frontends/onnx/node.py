"""One ONNX node, as its translator sees it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph.ir import Tensor
from tilewright.graph.ops.views import normalize_axis
from tilewright.graph.sizes import known_indices, known_integers
from tilewright.indexing.expression import Index, as_index

_REQUIRED = object()


def element_type(code: int) -> DType:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"element type {code} is not one that ONNX defines")
    return DType.of(onnx.helper.tensor_dtype_to_np_dtype(code))


def describe(proto: onnx.NodeProto) -> str:
    return f"node {proto.name or next(iter(proto.output), '')!r} ({proto.op_type})"


@dataclass
class Node:
    proto: onnx.NodeProto
    opset: int
    inputs: list[Tensor | None]

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise Error(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Tensor]:
        return [self[position] for position in range(max(1, len(self.inputs)))]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        declared: Any = onnx.defs.get_schema(self.proto.op_type).attributes
        for given in self.proto.attribute:
            if given.name in declared and given.type != int(wanted := declared[given.name].type):
                found = onnx.AttributeProto.AttributeType.Name(given.type)
                raise Error(f"attribute {given.name!r} has type {found}; it must be {wanted.name}")
        values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in self.proto.attribute}
        return {
            name: value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in values.items()
        }

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if (value := self.attributes.get(name, default)) is _REQUIRED:
            raise Error(f"attribute {name!r} is missing")
        return value

    def choice(self, name: str, *options: str) -> str:
        """A word from `options`, of which the first is the default."""
        if (value := self.attributes.get(name) or options[0]) not in options:
            raise Error(f"{name} {value!r} is not supported; use {' or '.join(map(repr, options))}")
        return str(value)

    def axis(self, default: Any = _REQUIRED) -> int:
        return normalize_axis(self.attribute("axis", default), self[0].rank)

    def integers(self, name: str, position: int) -> list[int] | None:
        """A list that older opsets give as an attribute and newer ones as an input."""
        tensor = self.optional(position)
        return self.attributes.get(name) if tensor is None else known_integers(tensor)

    def sizes(self, name: str, position: int) -> list[Index]:
        """Like `integers`, for a list that must be there and may be symbolic."""
        if name in self.attributes:
            return list(map(as_index, self.attributes[name]))
        return known_indices(self[position])

    def __str__(self) -> str:
        return describe(self.proto)
