"""One ONNX node, as its translator sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import onnx

from tilewright.errors import Error
from tilewright.frontends.onnx.values import Coded, Value, folded, sizes_in
from tilewright.graph.control import ValuesNeededError
from tilewright.graph.ir import Constant, Input, Tensor, in_order
from tilewright.graph.ops import control, views
from tilewright.graph.scalar import Scalar, index_of
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE, Index, Symbol, as_index

if TYPE_CHECKING:
    from tilewright.frontends.onnx.scope import Scope

Translator = Callable[["Node"], Tensor | Coded | Sequence[Value]]
TRANSLATORS: dict[str, Translator] = {}  # the name of an op outside the standard domain starts with its own

T = TypeVar("T", bound=Translator)
_REQUIRED = object()
_LONGEST_SPECIALIZED = 64  # elements of an input whose values get a program of their own


def translates(*names: str) -> Callable[[T], T]:
    def register(translator: T) -> T:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def full_name(proto: onnx.NodeProto) -> str:
    return f"{domain_of(proto)}.{proto.op_type}".lstrip(".")


def callee_of(proto: onnx.NodeProto) -> str:
    """The name of the model's own function that it calls, if there is one."""
    return f"{full_name(proto)}:{proto.overload}".removesuffix(":")


def describe(proto: onnx.NodeProto) -> str:
    return f"node {proto.name or next(iter(proto.output), '')!r} ({proto.op_type})"


@functools.cache
def schema_of(name: str, opset: int = 2**31 - 1) -> Any:
    """None if ONNX defines no such op."""
    domain, _, op = name.rpartition(".")
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None


@dataclass
class Node:
    proto: onnx.NodeProto
    scope: Scope
    inputs: list[Value]

    @property
    def op(self) -> str:
        return self.proto.op_type

    @property
    def opset(self) -> int:
        return self.scope.opsets.get(domain_of(self.proto), 1)

    @property
    def label(self) -> str:
        """No other node has it."""
        return self.scope.prefix + str(next(filter(None, self.proto.output), ""))

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise Error(f"input {position} is missing")
        return tensor

    def value(self, position: int) -> Value:
        return self.inputs[position] if position < len(self.inputs) else None

    def optional(self, position: int) -> Tensor | None:
        if isinstance(value := self.value(position), Coded):
            raise Error(f"input {position} is {value.form}; cast it to float32 first")
        if isinstance(value, list):
            raise Error(f"input {position} is a sequence; it must be a tensor")
        return value

    def of_rank(self, position: int, *ranks: int) -> Tensor:
        if (x := self[position]).rank not in ranks:
            raise Error(f"input {position} has rank {x.rank}; it must have {' or '.join(map(str, ranks))}")
        return x

    def shaped(self, position: int, *shape: Index | int) -> Tensor:
        x = self.of_rank(position, len(shape))
        for found, wanted in zip(x.shape, shape, strict=True):
            assume_equal(found, as_index(wanted), f"input {position} is {list(x.shape)}; it must be {list(shape)}")
        return x

    def scalar(self, position: int) -> Scalar:
        """The one element of an input."""
        assume_equal(self[position].size, ONE, f"input {position} is {list(self[position].shape)}; it must be a scalar")
        return control.elements_of(views.reshape(self[position], []))[0]

    @property
    def operands(self) -> list[Tensor]:
        return [self[position] for position in range(max(1, len(self.inputs)))]

    def wants(self, output: int) -> bool:
        return any(self.proto.output[output : output + 1])

    @cached_property
    def attribute_protos(self) -> dict[str, onnx.AttributeProto]:
        """Inside a function, an attribute may stand for one of the caller's, or be absent if that one is."""
        bound = self.scope.attributes
        given = {x.name: bound.get(x.ref_attr_name) if x.ref_attr_name else x for x in self.proto.attribute}
        return {name: proto for name, proto in given.items() if proto is not None}

    @cached_property
    def attributes(self) -> dict[str, Any]:
        declared = schema.attributes if (schema := schema_of(full_name(self.proto))) else {}
        for name, given in self.attribute_protos.items():
            if name in declared and given.type != int(wanted := declared[name].type):
                found = onnx.AttributeProto.AttributeType.Name(given.type)
                raise Error(f"attribute {name!r} has type {found}; it must be {wanted.name}")
        values = {name: onnx.helper.get_attribute_value(proto) for name, proto in self.attribute_protos.items()}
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

    def allow_only(self, inputs: Collection[int], attributes: str, **harmless: Collection[Any]) -> None:
        """For ops that gain options without a new version. Any other attribute must be harmless, by default zero."""
        extra = [f"input {n}" for n, value in enumerate(self.inputs) if value is not None and n not in inputs]
        for name, value in self.attributes.items():
            if name not in attributes.split() and value not in harmless.get(name, [0, "", []]):
                extra.append(f"attribute {name!r}")
        if extra:
            raise Error(f"{extra[0]} is not supported; export the model without it")

    def axis(self, default: Any = _REQUIRED) -> int:
        return views.normalize_axis(self.attribute("axis", default), self[0].rank)

    def integers(self, name: str, position: int) -> list[int] | None:
        """A list that decides axes or a rank. Older opsets give it as an attribute, and newer ones as an input."""
        return self.attributes.get(name) if (x := self.optional(position)) is None else self.known(x)

    def known(self, x: Tensor) -> list[int]:
        if x.dtype.is_float:
            raise Error(f"{x.name!r} is {x.dtype}; it must hold integers")
        if x.size.constant is not None:
            indices = [index_of(value) for value in control.elements_of(x)]
            if all(index and index.constant is not None for index in indices):
                return [index.offset for index in indices if index]
        if not isinstance(x := folded(x), Constant):
            raise self.needs_values(x)
        return list(map(int, x.array.reshape(-1)))

    def static(self, size: Index, what: str) -> int:
        if size.constant is None:
            raise self._deferred(f"{what} is {size}, but must not depend on data", [], size.symbols)
        return size.constant

    def of_known_length(self, position: int) -> Tensor:
        self.static(self[position].size, f"the length of input {position}")
        return self[position]

    def needs_values(self, x: Tensor) -> Error:
        problem = f"the values of {x.name!r} decide axes, a rank or the length of a sequence"
        inputs = [source for source in in_order([x]) if isinstance(source, Input)]
        return self._deferred(f"{problem}, so they must come from constants or small inputs", inputs, sizes_in(x))

    def _deferred(self, problem: str, inputs: Collection[Input], sizes: Collection[Symbol]) -> Error:
        """An error that a call can resolve, if it gives all that is needed."""
        given = self.scope.model.inputs
        are_small = all(x in given and (x.size.constant or 0) <= _LONGEST_SPECIALIZED for x in inputs)
        if are_small and (inputs or sizes) and all(any(size in x.shape for x in given) for size in sizes):
            names = [x.name for x in inputs if x.size.constant is not None]  # the others must first prove to be small
            return ValuesNeededError(problem, names, [size.name for size in sizes])
        return Error(problem)

    def sizes(self, name: str, position: int) -> list[Index]:
        """Like `integers`, for a list that must be there. It may be symbolic, or depend on data."""
        if name in self.attributes:
            return list(map(as_index, self.attributes[name]))
        return control.read_sizes(self.of_known_length(position), f"{self.label}.{name}")

    def size(self, name: str, position: int) -> Index:
        return control.read_size(self[position], f"{self.label}.{name}")

    def __str__(self) -> str:
        return describe(self.proto)
