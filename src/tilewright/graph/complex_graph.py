"""A graph whose callers see complex numbers."""

from dataclasses import dataclass

from tilewright.graph.ir import Graph


@dataclass
class ComplexGraph(Graph):
    """The compiler sees only real tensors. In the inputs and outputs named here, the last axis is (real, imaginary)."""

    complex_names: frozenset[str] = frozenset()
