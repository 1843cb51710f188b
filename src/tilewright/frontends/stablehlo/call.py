"""Translates blocks op by op, and shows each op to its translator."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tilewright.errors import Error
from tilewright.frontends.stablehlo.blocks import Block, Operation, Type
from tilewright.frontends.stablehlo.sizes import sizes_in
from tilewright.graph import scalar
from tilewright.graph.ir import Graph, Input, Structured, Tensor, name_new_ops
from tilewright.graph.ops import elementwise
from tilewright.graph.ops.complexes import Number, Parts
from tilewright.graph.scalar import Load, Scalar, Source
from tilewright.indexing.expression import Index, as_index

Translator = Callable[["Call"], Tensor | Sequence[Tensor]]  # it gives the parts of all results in one row
TRANSLATORS: dict[str, Translator] = {}
T = TypeVar("T")


def translates(*names: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register


def partwise(translator: Callable[[Call], Tensor]) -> Translator:
    """For an op that treats real and imaginary parts alike and apart. Real operands, such as indices, serve both."""

    @functools.wraps(translator)
    def translate(call: Call) -> list[Tensor]:
        parts = range(call.result.parts)
        return [translator(replace(call, values=[x[part % len(x) :][:1] for x in call.values])) for part in parts]

    return translate


def flattened(values: Iterable[Parts]) -> Parts:
    return tuple(itertools.chain(*values))


def grouped(parts: Iterable[T], counts: Iterable[int]) -> list[tuple[T, ...]]:
    remaining = iter(parts)
    return [tuple(itertools.islice(remaining, count)) for count in counts]


@dataclass
class Scope:
    values: ChainMap[int, Parts] = field(default_factory=ChainMap)

    def run(self, block: Block, arguments: Sequence[Parts]) -> list[Parts]:
        inner = Scope(self.values.new_child(dict(zip(block.arguments, arguments, strict=True))))
        for operation in block.operations:
            inner._translate(operation)
        return [inner.values[value] for value in block.results]

    def _translate(self, operation: Operation) -> None:
        call, types = Call(operation, [self.values[x] for x in operation.operands], self), operation.results
        try:
            results = TRANSLATORS[operation.name](call)
        except Error as error:
            raise Error(f"{call.label}: {error}") from None
        except (LookupError, TypeError, ValueError) as error:
            if not operation.name.startswith("@"):  # jaxlib has verified every op but these
                raise
            raise Error(f"{call.label}: its operands or attributes are not those that JAX writes") from error
        values = grouped([results] if isinstance(results, Tensor) else results, (x.parts for x in types.values()))
        for (number, declared), parts in zip(types.items(), values, strict=True):
            parts = tuple(x if x.dtype is declared.dtype else elementwise.cast(x, declared.dtype) for x in parts)
            for part in parts:
                name_new_ops(part, call.label)
            self.values[number] = parts


@dataclass
class Call:
    operation: Operation
    values: list[Parts]
    scope: Scope

    def __getitem__(self, position: int) -> Tensor:
        if len(self.values[position]) != 1:
            raise Error("complex operands are not supported")
        return self.values[position][0]

    @property
    def tensors(self) -> Parts:
        return flattened(self.values)

    @property
    def result(self) -> Type:
        return next(iter(self.operation.results.values()))

    @property
    def label(self) -> str:
        return f"{self.operation.name} at {self.operation.location}"

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.operation.attributes.get(name, default)

    def sizes(self, name: str, position: int) -> list[Index]:
        """An attribute, which the op's dynamic form takes as an operand. Empty if there is neither."""
        if name in self.operation.attributes or position >= len(self.values):
            return list(map(as_index, self.attribute(name, [])))
        return sizes_in(self[position])

    def result_shape(self, position: int) -> list[Index]:
        """As declared, or as the op's dynamic form takes it in an operand."""
        return (
            sizes_in(self[position]) if position < len(self.values) else [as_index(n or 0) for n in self.result.shape]
        )

    @property
    def captured(self) -> Parts:
        return flattened(self.scope.values[value] for value in self.operation.captured)

    def run(self, block: Block, arguments: Iterable[Tensor] = ()) -> Parts:
        return flattened(self.scope.run(block, grouped(arguments, (x.parts for x in block.arguments.values()))))

    def function(self, region: int = 0) -> Callable[..., Number]:
        """A region on scalars, as a function that can be applied within the body of an op."""
        block = self.operation.regions[region]
        parameters = tuple(Input("", x.dtype, ()) for x in block.arguments.values() for _ in range(x.parts))
        graph = Graph(parameters, {str(number): x for number, x in enumerate(self.run(block, parameters))})
        bodies = _as_expressions(graph)

        def apply(*arguments: Scalar) -> Number:
            given: dict[Source, Scalar] = dict(zip(parameters, arguments, strict=True))

            def bind(node: Scalar) -> Scalar:
                if isinstance(node, Load) and node.source in given:
                    return scalar.masked(scalar.cast(given[node.source], node.dtype), node.map.bounds)
                return node

            return tuple(scalar.rewrite(body, bind) for body in bodies)

        return apply


def _as_expressions(graph: Graph) -> list[Scalar]:
    """Each output in terms of the inputs, with all that lies between them written out."""
    inlined: dict[Any, Structured | None] = dict.fromkeys(graph.inputs)

    def expand(node: Scalar) -> Scalar:
        if not isinstance(node, Load) or node.source in graph.inputs or node.source not in inlined:
            return node
        if (op := inlined[node.source]) is None or node.lookups or scalar.reductions(op.body):
            raise Error("its region must be made of elementwise ops")
        return op.element(node.map)

    for tensor in graph.tensors():
        if any(operand in inlined for operand in tensor.operands):
            inlined[tensor] = (
                Structured(tensor.axes, scalar.rewrite(tensor.body, expand)) if isinstance(tensor, Structured) else None
            )
    return [scalar.rewrite(x.read([]), expand) for x in graph.outputs.values()]
