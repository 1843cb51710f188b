"""Reads an ONNX model into Graph IR."""

import os
from collections import Counter
from collections.abc import Mapping
from types import MappingProxyType

import onnx
from google.protobuf.message import DecodeError

from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.frontends.onnx import functions, operators  # noqa: F401
from tilewright.frontends.onnx.node import TRANSLATORS, describe, domain_of, full_name, schema_of
from tilewright.frontends.onnx.scope import Scope, Whole, all_nodes, initializer_name, opsets_of
from tilewright.frontends.onnx.values import Coded, Value, any_type, constant, tensors_in
from tilewright.graph.complex_graph import CodedGraph
from tilewright.graph.ir import Graph, Input, Tensor
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import Index, as_index, size
from tilewright.program import Signature

_OLDEST_OPSET = 7


def load_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf")
    except OSError as error:
        raise Error(f"cannot read {os.fspath(path)!r}: {error.strerror or error}") from error
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise Error(f"{os.fspath(path)!r} is not a whole ONNX model: {error}") from error


def import_model(
    model: onnx.ModelProto, sizes: Mapping[str, int], values: Mapping[str, Array] = MappingProxyType({})
) -> Graph:
    """`sizes` fixes some of the dynamic sizes, and `values` some of the inputs, by name."""
    opsets = opsets_of(model)
    if not opsets or not model.graph.output:
        raise Error("the model has no opset or no outputs, so it is not a whole ONNX model")
    if repeated := [name for name, count in Counter(x.name for x in model.graph.output).items() if count > 1]:
        raise Error(f"output {repeated[0]!r} is listed twice; pass it through an Identity to give it a second name")
    refuse_unsupported_ops(model)

    given = _declared_inputs(model, sizes)
    whole = Whole(
        tuple(x for value in given.values() for x in tensors_in(value) if isinstance(x, Input)), _local_functions(model)
    )
    with collect_assumptions() as assumptions:
        results = Scope(whole, opsets).run(model.graph, given | {name: constant(x, name) for name, x in values.items()})
    outputs = {declared.name: result for declared, result in zip(model.graph.output, results, strict=True)}
    for name, value in outputs.items():
        if not isinstance(value, Tensor | Coded):
            raise Error(f"output {name!r} is a sequence or an empty optional; only tensors can leave a model")
    return CodedGraph(
        (*whole.inputs, *[whole.seed] * whole.is_random),
        {name: tensors_in(value)[0] for name, value in outputs.items()},
        assumptions,
        {name: value.form.name for name, value in (given | outputs).items() if isinstance(value, Coded)},
    )


def _local_functions(model: onnx.ModelProto) -> dict[tuple[str, str], onnx.FunctionProto]:
    return {(f"{domain_of(x)}.{x.name}".lstrip("."), x.overload): x for x in model.functions}


def refuse_unsupported_ops(model: onnx.ModelProto) -> None:
    local = _local_functions(model)
    unsupported: dict[str, list[onnx.NodeProto]] = {}
    bodies, called = [(model.graph.node, opsets_of(model))], set()
    for protos, opsets in bodies:
        for proto in all_nodes(protos):
            name, opset = full_name(proto), opsets.get(domain_of(proto), 1)
            if function := local.get(key := (name, proto.overload)):
                if key not in called:
                    called.add(key)
                    bodies.append((function.node, opsets | opsets_of(function)))
            elif name not in TRANSLATORS and not functions.has_body(schema_of(name, opset)):
                unsupported.setdefault(name, []).append(proto)
            elif not domain_of(proto) and opset < _OLDEST_OPSET and _has_changed(name, opset):
                advice = f"convert it to {_OLDEST_OPSET} or later with onnx.version_converter"
                raise Error(f"{describe(proto)}: the model has opset {opset}; {advice}")
    if unsupported:
        lines = [f"  {name}: {', '.join(map(describe, nodes))}" for name, nodes in unsupported.items()]
        raise Error("\n".join(["the model has ops that are not supported; export it without them:", *lines]))


def _has_changed(name: str, opset: int) -> bool:
    old, new = schema_of(name, opset), schema_of(name, _OLDEST_OPSET)
    return not old or old.since_version != new.since_version


def input_signatures(model: onnx.ModelProto, sizes: Mapping[str, int]) -> tuple[Signature, ...]:
    return tuple(
        Signature(x.name, x.dtype, x.shape, value.form.name if isinstance(value, Coded) else "")
        for value in _declared_inputs(model, sizes).values()
        for x in tensors_in(value)
    )


def _declared_inputs(model: onnx.ModelProto, sizes: Mapping[str, int]) -> dict[str, Value]:
    """One that has an initializer is a constant instead."""
    constants = set(map(initializer_name, (*model.graph.initializer, *model.graph.sparse_initializer)))
    declared = [value for value in model.graph.input if value.name not in constants]
    _refuse_unknown_sizes(declared, sizes)
    return {value.name: _import_input(value, sizes) for value in declared}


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


def _import_input(value: onnx.ValueInfoProto, sizes: Mapping[str, int]) -> Value:
    def extent(axis: int | str) -> Index:
        return as_index(axis) if isinstance(axis, int) else as_index(sizes[axis]) if axis in sizes else size(axis)

    if not value.type.tensor_type.HasField("shape"):
        raise Error(f"input {value.name!r} must be declared as a tensor of known rank")
    try:
        dtype, shape = any_type(value.type.tensor_type.elem_type), tuple(map(extent, _declared_shape(value)))
    except Error as error:
        raise Error(f"input {value.name!r}: {error}") from None
    if isinstance(dtype, DType):
        return Input(value.name, dtype, shape)
    return Coded(Input(value.name, DType.UINT8, shape), dtype)
