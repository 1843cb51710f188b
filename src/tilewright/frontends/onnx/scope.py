"""Translates the nodes of a graph, a subgraph or a function body, in order."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx import functions
from tilewright.frontends.onnx.node import TRANSLATORS, Node, callee_of, describe, domain_of, full_name
from tilewright.frontends.onnx.values import Coded, Value, array_of, constant, folded, tensors_in
from tilewright.graph.ir import Constant, Input, Structured, Tensor, name_new_ops
from tilewright.indexing.expression import Index, as_index
from tilewright.program import CALL_SEED

_FOLDED_ELEMENTS = 64  # results up to this size may be shapes, which later nodes need to know
# These only move the elements of their first input, or of all, and so take any type.
_MOVERS = frozenset({"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile"})
_MOVERS |= {"Transpose", "Unsqueeze"}


@dataclass
class Whole:
    """What all scopes of a model share."""

    inputs: tuple[Input, ...]
    functions: Mapping[str, onnx.FunctionProto]
    seed: Input = field(default_factory=lambda: Input(CALL_SEED, DType.INT64, (as_index(2),)))
    is_random: bool = False


@dataclass(frozen=True)
class Scope:
    model: Whole
    opsets: Mapping[str, int]
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # of the call that this is the body of
    prefix: str = ""
    iterations: tuple[Index, ...] = ()  # of the enclosing loops

    def __getitem__(self, name: str) -> Value:
        if name and name not in self.values:
            raise Error(f"nothing defines {name!r} before it is used")
        return self.values[name] if name else None

    def run(self, graph: onnx.GraphProto, inputs: Mapping[str, Value], iteration: Index | None = None) -> list[Value]:
        """The graph's outputs. It sees the names of this scope."""
        iterations = self.iterations if iteration is None else (*self.iterations, iteration)
        inner = dataclasses.replace(self, values=self.values.new_child(), iterations=iterations)
        for proto in (*graph.initializer, *graph.sparse_initializer):
            if (name := initializer_name(proto)) in inputs:
                continue
            try:
                inner.values[name] = constant(array_of(proto), name)
            except Error as error:
                raise Error(f"initializer {name!r}: {error}") from None
        inner.values.update(inputs)
        inner._translate_all(graph.node)
        return [inner[value.name] for value in graph.output]

    def captured(self, *graphs: onnx.GraphProto) -> list[Tensor]:
        nodes = [proto for graph in graphs for proto in all_nodes(graph.node)]
        names = [*(name for proto in nodes for name in proto.input), *(x.name for g in graphs for x in g.output)]
        return [x for name in dict.fromkeys(names) for x in tensors_in(self.values.get(name))]

    def _translate_all(self, protos: Iterable[onnx.NodeProto]) -> None:
        for proto in protos:
            try:
                node = Node(proto, self, [self[name] for name in proto.input])
                results = self._translate(node)
                if any(proto.output[len(results) :]):
                    raise Error(f"only the first {len(results)} of its outputs can be computed; drop the others")
                for name, value in zip(proto.output, results, strict=False):
                    if name:
                        self.values[name] = _finished(value, node, f"{self.prefix}{name}")
            except Error as error:
                error.args = (f"{describe(proto)}: {error}",)
                raise

    def _translate(self, node: Node) -> list[Value]:
        name, first = full_name(node.proto), node.value(0)
        if function := self.model.functions.get(callee_of(node.proto)):
            return self.call(node, function, ChainMap())
        if name not in TRANSLATORS:
            return self.expand(node)
        if name in _MOVERS and isinstance(first, Coded):
            inputs = [x.codes if isinstance(x, Coded) and x.form == first.form else x for x in node.inputs]
            moved = self._translate(Node(node.proto, self, inputs))
            return [Coded(x, first.form) for value in moved for x in tensors_in(value)]
        results = TRANSLATORS[name](node)
        return [results] if isinstance(results, Tensor | Coded) else list(results)

    def expand(self, node: Node) -> list[Value]:
        """By the function body that ONNX gives the op. It may hold a copy of a subgraph, which reads this scope."""
        return self.call(node, functions.standard_body(node), self.values)

    def call(self, node: Node, function: onnx.FunctionProto, visible: ChainMap[str, Value]) -> list[Value]:
        inner = dataclasses.replace(
            self,
            opsets={**self.opsets, **opsets_of(function)},
            values=visible.new_child({name: node.value(n) for n, name in enumerate(function.input)}),
            attributes={x.name: x for x in function.attribute_proto} | node.attribute_protos,
            prefix=f"{node.label}/",
        )
        inner._translate_all(function.node)
        return [inner[name] if node.wants(n) else None for n, name in enumerate(function.output)]


def _finished(value: Value, node: Node, name: str) -> Value:
    for x in tensors_in(value):
        name_new_ops(x, name)
    is_small = isinstance(value, Structured) and value.size.is_below(_FOLDED_ELEMENTS + 1)
    if is_small and all(isinstance(x, Constant) for given in node.inputs for x in tensors_in(given)):
        assert isinstance(value, Tensor)
        return folded(value)
    return value


def opsets_of(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in proto.opset_import}


def initializer_name(proto: onnx.TensorProto | onnx.SparseTensorProto) -> str:
    return proto.name if isinstance(proto, onnx.TensorProto) else proto.values.name


def all_nodes(protos: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their subgraphs."""
    for proto in protos:
        yield proto
        for attribute in proto.attribute:
            yield from all_nodes(attribute.g.node)
