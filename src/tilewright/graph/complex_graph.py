"""Graphs whose callers see types that the compiler does not. `Signature.outer_type` says how those are stored."""

from dataclasses import dataclass, field

from tilewright.graph.ir import Graph


@dataclass
class ComplexGraph(Graph):
    complex_names: frozenset[str] = frozenset()  # of inputs and outputs

    @property
    def outer_types(self) -> dict[str, str]:
        return dict.fromkeys(self.complex_names, "complex")


@dataclass
class CodedGraph(Graph):
    outer_types: dict[str, str] = field(default_factory=dict)  # by the name of an input or output
