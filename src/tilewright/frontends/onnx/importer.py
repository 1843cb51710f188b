"""Reads an ONNX model into Graph IR."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.frontends.onnx import functions, operators  # noqa: F401
from tilewright.frontends.onnx.interface import Form, declare_inputs, flatten_outputs
from tilewright.frontends.onnx.node import TRANSLATORS, callee_of, describe, domain_of, full_name, schema_of
from tilewright.frontends.onnx.scope import Scope, Whole, all_nodes, opsets_of
from tilewright.frontends.onnx.stored import OnnxModel
from tilewright.frontends.onnx.values import Coded, Value, constant, tensors_in
from tilewright.graph import limits
from tilewright.graph.complex_graph import CodedGraph
from tilewright.graph.ir import Constant, Graph, Input
from tilewright.graph.sizes import collect_assumptions

_OLDEST_OPSET = 7


def import_model(
    stored: OnnxModel, sizes: Mapping[str, int], forms: Mapping[str, Form], values: Mapping[str, Array]
) -> Graph:
    """The mappings fix some of the dynamic sizes, the forms of the open inputs, and the values of some, by name."""
    opsets = opsets_of(model := stored.proto)
    if not opsets or not model.graph.output:
        raise Error("the model has no opset or no outputs, so it is not a whole ONNX model")
    if repeated := [name for name, count in Counter(x.name for x in model.graph.output).items() if count > 1]:
        raise Error(f"output {repeated[0]!r} is listed twice; pass it through an Identity to give it a second name")
    refuse_unsupported_ops(model)

    given = declare_inputs(model, sizes, forms)
    inputs = tuple(x for value in given.values() for x in tensors_in(value) if isinstance(x, Input))
    whole = Whole(inputs, _local_functions(model))
    known = {name: Constant(x.unpacked(), name) for name, x in stored.weights.items()}
    with collect_assumptions() as assumptions:
        results = Scope(whole, opsets).run(model.graph, known | {name: _fixed(x, values) for name, x in given.items()})
    outputs = list(flatten_outputs({x.name: result for x, result in zip(model.graph.output, results, strict=True)}))
    outer_types = {name: value.form.name for name, value in given.items() if isinstance(value, Coded)}
    return CodedGraph(
        (*inputs, *[whole.seed] * whole.is_random),
        {name: x for name, x, _ in outputs},
        assumptions,
        outer_types=outer_types | {name: outer_type for name, _, outer_type in outputs},
    )


def _fixed(value: Value, values: Mapping[str, Array]) -> Value:
    if isinstance(value, list):
        return [Constant(values[x.name], x.name) if x.name in values else x for x in value]
    names = [x.name for x in tensors_in(value) if x.name in values]
    return constant(values[names[0]], names[0]) if names else value


def _local_functions(model: onnx.ModelProto) -> dict[str, onnx.FunctionProto]:
    return {callee_of(onnx.NodeProto(op_type=x.name, domain=x.domain, overload=x.overload)): x for x in model.functions}


def _callees_and_subgraphs(body: Any) -> Iterator[tuple[str, list[Any]]]:
    return ((callee_of(x), [y.g for y in x.attribute if y.HasField("g")]) for x in body.node)


def refuse_unsupported_ops(model: onnx.ModelProto) -> None:
    local = _local_functions(model)
    limits.check_expansion(model.graph, local, _callees_and_subgraphs)
    unsupported: dict[str, list[onnx.NodeProto]] = {}
    bodies, called = [(model.graph.node, opsets_of(model))], set()
    for protos, opsets in bodies:
        for proto in all_nodes(protos):
            name, opset = full_name(proto), opsets.get(domain_of(proto), 1)
            if function := local.get(key := callee_of(proto)):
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
