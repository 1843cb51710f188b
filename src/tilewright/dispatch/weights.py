"""Takes a chain's weights apart, by how often each part must be computed.

    select(key <= row, exp(product * scale - offset[row]) * factor[key], 0)

vanishes on one side of a diagonal, so some steps are skipped and most need no test. `offset` is read once for a tile,
`factor` once for a step, and only the rest is computed for every element.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tilewright.dispatch.chain import Chain
from tilewright.graph import scalar
from tilewright.graph.approximations import nearly, roughly
from tilewright.graph.scalar import Apply, Contract, Literal, Load, Scalar, Within
from tilewright.graph.softmax import Relative
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import Bound, Bounds


@dataclass(frozen=True)
class Weights:
    chain: Chain
    rows: Loops
    is_rounded: bool  # to 16 bits

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def of(chain: Chain, rows: Loops, is_rounded: bool) -> Weights:
        return Weights(chain, rows, is_rounded)

    @cached_property
    def _masks(self) -> list[Within]:
        """Where one of these fails, an element adds nothing to any reduction."""
        terms = [(node.children[0], -math.inf if node.combiner == "maximum" else 0) for node in self.chain.reductions]
        return [
            mask
            for mask in scalar.walk(*(term for term, _ in terms))
            if isinstance(mask, Within)
            and all(_is_always(scalar.replace(term, {mask: scalar.FALSE}), nothing) for term, nothing in terms)
        ]

    @property
    def bounds(self) -> Bounds:
        return tuple(bound for mask in self._masks for bound in mask.bounds)

    @cached_property
    def diagonals(self) -> Bounds:
        """The bounds that hold on one side of `key = row + shift`."""
        key = self.chain.keys[-1]

        def is_diagonal(bound: Bound) -> bool:
            steps = {step and step.constant for step in map(bound.position.stride, (key, *self.rows[-1:]))}
            return len(self.rows) == 1 and steps == {1, -1} and bound.position.is_below(bound.extent)

        return tuple(filter(is_diagonal, self.bounds))

    def _inside(self, value: Scalar) -> Scalar:
        value = scalar.replace(value, dict.fromkeys(self._masks, scalar.TRUE))
        return roughly(value) if self.is_rounded else nearly(value)

    @cached_property
    def score(self) -> Scalar | None:
        """Of the softmax, where the bounds hold."""
        return next(map(self._inside, self.chain.scores), None)

    @cached_property
    def of_sums(self) -> dict[Contract, Scalar]:
        """Where the bounds hold."""
        return {node: self._inside(node.left) for node in self.chain.sums}

    @property
    def _roots(self) -> list[Scalar]:
        return [*filter(None, [self.score]), *self.of_sums.values()]

    def _largest(self, is_constant: Callable[[Scalar], bool]) -> list[Scalar]:
        """The largest such parts that read memory."""

        def parts(node: Scalar) -> Iterator[Scalar]:
            if node in seen or isinstance(node, Contract):
                return
            seen.add(node)
            if is_constant(node) and not scalar.reductions(node):
                yield from [node] if scalar.loads(node) else []
            else:
                for child in node.children:
                    yield from parts(child)

        seen: set[Scalar] = set()
        return [part for root in self._roots for part in parts(root)]

    @cached_property
    def of_rows(self) -> list[Scalar]:
        return self._largest(lambda node: node.symbols.isdisjoint(self.chain.keys))

    @cached_property
    def of_keys(self) -> list[Scalar]:
        return [x for x in self._largest(lambda node: node.symbols.isdisjoint(self.rows)) if x not in self.of_rows]

    @cached_property
    def _for_each_element(self) -> list[Scalar]:
        others = (*self.chain.products, *self.of_rows, *self.of_keys)
        shared = set(scalar.walk(*others))
        return [node for node in scalar.walk(*self._roots) if node not in shared]

    @property
    def of_elements(self) -> list[Load]:
        """The loads that differ for each row and key, such as a mask."""
        return [node for node in self._for_each_element if isinstance(node, Load) and not node.lookups]

    @property
    def operations(self) -> int:
        return sum(
            isinstance(node, Apply) and node.operation not in ("abs", "bitcast") for node in self._for_each_element
        )

    @cached_property
    def first_stage(self) -> Scalar:
        """The most that can be computed from the first product alone, in its place."""
        first, roots = self.chain.products[0], list(self.of_sums.values())
        for node in reversed(list(scalar.walk(*roots))):
            if node.dtype is first.dtype and scalar.reductions(node) == [first]:
                rest = (scalar.replace(root, {node: self.chain.products[-1].right}) for root in roots)
                if first not in scalar.walk(*rest):
                    return node
        return first


def _is_always(node: Scalar, value: float) -> bool:
    """For zero, or for -inf."""
    match node:
        case Literal():
            return bool(node.value == value)
        case Relative():
            return _is_always(node.score, -math.inf)
        case Apply("cast"):
            return _is_always(node.operands[0], value)
        case Apply("multiply") if value == 0:
            return any(_is_always(operand, 0) for operand in node.operands)
        case Apply("select"):
            return all(_is_always(operand, value) for operand in node.operands[1:])
    return False
