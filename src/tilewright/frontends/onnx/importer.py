"""Reads an ONNX model into Graph IR."""

import os
from collections import Counter
from collections.abc import Mapping

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, describe, element_type
from tilewright.frontends.onnx.operators import TRANSLATORS
from tilewright.graph.ir import Constant, Graph, Input, Tensor, name_new_ops
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import Index, as_index, size

_STANDARD_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7


def load_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf")
    except OSError as error:
        raise Error(f"cannot read {os.fspath(path)!r}: {error.strerror or error}") from error
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise Error(f"{os.fspath(path)!r} is not a whole ONNX model: {error}") from error


def import_model(model: onnx.ModelProto, sizes: Mapping[str, int]) -> Graph:
    """`sizes` fixes some of the dynamic sizes, by name."""
    _refuse_unsupported_ops(model.graph)
    opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), None)
    if opset is None or not model.graph.output:
        raise Error("the model has no opset or no outputs, so it is not a whole ONNX model")
    if opset < _OLDEST_OPSET:
        raise Error(f"the model has opset {opset}; convert it to {_OLDEST_OPSET} or later with onnx.version_converter")

    if repeated := [name for name, count in Counter(x.name for x in model.graph.output).items() if count > 1]:
        raise Error(f"output {repeated[0]!r} is listed twice; pass it through an Identity to give it a second name")

    tensors: dict[str, Tensor] = {proto.name: _import_initializer(proto) for proto in model.graph.initializer}
    declared = [value for value in model.graph.input if value.name not in tensors]
    _refuse_unknown_sizes(declared, sizes)
    inputs = tuple(_import_input(value, sizes) for value in declared)
    tensors |= {tensor.name: tensor for tensor in inputs}

    def find(name: str) -> Tensor:
        if name not in tensors:
            raise Error(f"nothing defines {name!r} before it is used")
        return tensors[name]

    with collect_assumptions() as assumptions:
        for proto in model.graph.node:
            try:
                results = TRANSLATORS[proto.op_type](Node(proto, opset, [find(n) if n else None for n in proto.input]))
                results = [results] if isinstance(results, Tensor) else results
                if any(proto.output[len(results) :]):
                    raise Error(f"only the first {len(results)} of its outputs can be computed; drop the others")
            except Error as error:
                raise Error(f"{describe(proto)}: {error}") from None
            except RecursionError:
                raise Error(f"{describe(proto)}: its shape comes from too long a chain of ops; simplify it") from None
            for name, tensor in zip(proto.output, results, strict=False):
                name_new_ops(tensor, name)
                tensors[name] = tensor
    return Graph(inputs, {value.name: find(value.name) for value in model.graph.output}, assumptions)


def _refuse_unsupported_ops(graph: onnx.GraphProto) -> None:
    unsupported: dict[str, list[onnx.NodeProto]] = {}
    for proto in graph.node:
        name = proto.op_type if proto.domain in _STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}"
        if name not in TRANSLATORS:
            unsupported.setdefault(name, []).append(proto)
    if unsupported:
        lines = [
            f"  {name}: {describe(nodes[0])}" + (f" and {len(nodes) - 1} more" if nodes[1:] else "")
            for name, nodes in unsupported.items()
        ]
        advice = f"Export it with these ops alone: {', '.join(sorted(TRANSLATORS))}"
        raise Error("\n".join(["the model has ops that are not supported:", *lines, advice]))


def _import_initializer(proto: onnx.TensorProto) -> Constant:
    if onnx.external_data_helper.uses_external_data(proto):
        raise Error(f"the data of {proto.name!r} was not loaded; pass the model's path instead")
    try:
        return Constant(numpy_helper.to_array(proto), proto.name)
    except (Error, ValueError) as error:
        raise Error(f"initializer {proto.name!r}: {error}") from None


def _declared_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    return [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or f"{value.name}[{n}]"
        for n, axis in enumerate(value.type.tensor_type.shape.dim)
    ]


def _refuse_unknown_sizes(inputs: list[onnx.ValueInfoProto], sizes: Mapping[str, int]) -> None:
    names = list(dict.fromkeys(axis for value in inputs for axis in _declared_shape(value) if isinstance(axis, str)))
    for name in sizes:
        if name not in names:
            raise Error(f"the model has no dynamic size {name!r}; it has {names or 'none'}")


def _import_input(value: onnx.ValueInfoProto, sizes: Mapping[str, int]) -> Input:
    def extent(axis: int | str) -> Index:
        return as_index(axis) if isinstance(axis, int) else as_index(sizes[axis]) if axis in sizes else size(axis)

    if not value.type.tensor_type.HasField("shape"):
        raise Error(f"input {value.name!r} must be declared as a tensor of known rank")
    try:
        return Input(
            value.name, element_type(value.type.tensor_type.elem_type), tuple(map(extent, _declared_shape(value)))
        )
    except Error as error:
        raise Error(f"input {value.name!r}: {error}") from None
