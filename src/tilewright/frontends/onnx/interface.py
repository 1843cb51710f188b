"""A model's inputs and outputs, as the flat lists of tensors that a program has."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import onnx

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.scope import initializer_name
from tilewright.frontends.onnx.values import Coded, Value, any_type, element_type, tensors_in
from tilewright.graph.ir import Constant, Input, Tensor
from tilewright.indexing.expression import Index, as_index, size
from tilewright.program import Signature

Form: TypeAlias = int | tuple[int, ...] | None  # a tensor's rank, those in a sequence, or an empty optional


def _declared(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """One that has an initializer is a constant instead."""
    constants = set(map(initializer_name, (*model.graph.initializer, *model.graph.sparse_initializer)))
    return [value for value in model.graph.input if value.name not in constants]


def open_inputs(model: onnx.ModelProto) -> list[str]:
    """Those whose form only a call can tell."""
    return [value.name for value in _declared(model) if not value.type.tensor_type.HasField("shape")]


def _content(value: onnx.ValueInfoProto) -> tuple[onnx.TypeProto.Tensor, bool]:
    """The type of the tensors in it, and whether they make a sequence."""
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    element = kind.sequence_type.elem_type if kind.HasField("sequence_type") else kind
    if not element.HasField("tensor_type"):
        raise Error("it must be declared as a tensor, a sequence of tensors, or an optional one of these")
    return element.tensor_type, kind.HasField("sequence_type")


def _axes(kind: onnx.TypeProto.Tensor, name: str, rank: int | None) -> list[int | str]:
    if not kind.HasField("shape"):
        return [f"{name}[{n}]" for n in range(rank or 0)]
    # Some exporters call every unknown size "?", which does not make them equal.
    return [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else str(x.dim_param).strip("?") or f"{name}[{n}]"
        for n, x in enumerate(kind.shape.dim)
    ]


def _declare(value: onnx.ValueInfoProto, sizes: Mapping[str, int], form: Form, names: dict[str, None]) -> Value:
    def shape(axes: list[int | str]) -> tuple[Index, ...]:
        names.update(dict.fromkeys(axis for axis in axes if isinstance(axis, str)))
        return tuple(as_index(x) if isinstance(x, int) else as_index(sizes[x]) if x in sizes else size(x) for x in axes)

    kind, _ = _content(value)
    if form is None:
        if not value.type.HasField("optional_type"):
            raise Error("it is not optional, so it cannot be None")
        return None
    if isinstance(form, tuple):  # the elements of a sequence need not agree in their sizes
        elements = {f"{value.name}[{n}]": rank for n, rank in enumerate(form)}
        dtype = element_type(kind.elem_type)
        return [Input(name, dtype, shape([f"{name}[{n}]" for n in range(rank)])) for name, rank in elements.items()]
    stated, extents = any_type(kind.elem_type), shape(_axes(kind, value.name, form))
    if isinstance(stated, DType):
        return Input(value.name, stated, extents)
    return Coded(Input(value.name, DType.UINT8, extents), stated)


def declare_inputs(model: onnx.ModelProto, sizes: Mapping[str, int], forms: Mapping[str, Form]) -> dict[str, Value]:
    inputs: dict[str, Value] = {}
    names: dict[str, None] = {}
    for value in _declared(model):
        try:
            inputs[value.name] = _declare(value, sizes, forms.get(value.name, 0), names)
        except Error as error:
            raise Error(f"input {value.name!r}: {error}") from None
    if unknown := [name for name in sizes if name not in names]:
        raise Error(f"the model has no dynamic size {unknown[0]!r}; it has {list(names) or 'none'}")
    return inputs


def input_signatures(
    model: onnx.ModelProto, sizes: Mapping[str, int], forms: Mapping[str, Form]
) -> tuple[Signature, ...]:
    """A sequence has one for each of its tensors, or one in all while its form is open."""
    inputs = declare_inputs(model, sizes, forms)
    sequences = {value.name for value in _declared(model) if _content(value)[1]}
    return tuple(
        Signature(
            x.name,
            x.dtype,
            x.shape,
            value.form.name if isinstance(value, Coded) else "sequence" * (x.name in sequences),
        )
        for value in inputs.values()
        for x in tensors_in(value)
    )


def flatten_outputs(outputs: Mapping[str, Value]) -> Iterator[tuple[str, Tensor, str]]:
    """Each tensor, with its name and its outer type."""
    for name, value in outputs.items():
        if isinstance(value, Tensor):
            yield name, value, ""
        elif isinstance(value, Coded):
            yield name, value.codes, value.form.name
        else:
            yield name, Constant(np.array(-1 if value is None else len(value))), "sequence"
            yield from ((f"{name}[{n}]", x, "") for n, x in enumerate(value or []))
