"""A chain: reductions over keys, whose terms are made from products that never leave the chip.

    product = contract(depth: left[row, depth], right[key, depth])
    result[row, column] = f(contract(key: weight(product), value[key, column]))

The names are those of attention. In the gradient of its keys, the rows are the keys and the keys are the queries.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Contract, Reduction, Scalar
from tilewright.graph.softmax import Relative
from tilewright.indexing.expression import Index, round_up
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

WIDEST = 256  # a product's depth, and the columns: each is one tile
MOST_PRODUCTS = 2
LEAST_TEAMS = 4  # in lockstep
_WIDEST_IN_LOCKSTEP, _TOTAL_IN_LOCKSTEP = 128, 384  # of each depth and each sum, and of all, for the registers' sake
_GRAIN, _SPARE_BYTES = 32, 6 << 10


@dataclass(frozen=True)
class Chain:
    products: tuple[Contract, ...]  # the left operand of each stays for all keys
    reductions: tuple[Reduction, ...]  # the sums, and the greatest score and total weight of a softmax
    batch: Loops
    rows: Loops
    columns: Loops

    @property
    def keys(self) -> Loops:
        return self.reductions[0].loops

    @property
    def sums(self) -> list[Contract]:
        """Weights by values. Those that need fewer products come first."""
        sums = (node for node in self.reductions if isinstance(node, Contract))
        return sorted(sums, key=lambda node: len(products_in(node)))

    @property
    def scores(self) -> set[Scalar]:
        relative = {node.score for node in scalar.walk(*self.reductions) if isinstance(node, Relative)}
        return relative | {node.children[0] for node in self.reductions if node.combiner == "maximum"}


def products_in(*roots: Scalar) -> list[Contract]:
    """The contractions that lie within another reduction."""
    nested = scalar.reductions(*(child for node in scalar.reductions(*roots) for child in node.children))
    return [node for node in nested if isinstance(node, Contract)]


def fits(target: Target, dtype: DType, depths: Sequence[Index], widths: Sequence[Index]) -> bool:
    """Whether a chain with such products and sums is sure of a config.

    In lockstep there is less room. Tiles of fused multiply-adds would be so small there that fusing does not pay.
    """
    if not target.works_in_lockstep:
        return True
    matrix = target.matrix_for(dtype)
    if not matrix or not all(end.constant and end.offset <= _WIDEST_IN_LOCKSTEP for end in (*depths, *widths)):
        return False
    staying, passing = (sum(round_up(end, _GRAIN).offset for end in ends) for ends in (depths, (*depths, *widths)))
    staged = (staying * LEAST_TEAMS * matrix.rows + passing * 2 * matrix.depth) * dtype.bytes
    return passing <= _TOTAL_IN_LOCKSTEP and staged + _SPARE_BYTES <= target.staging_bytes


def classify_chain(loops: Loops, values: tuple[Scalar, ...]) -> Chain | None:
    if not (products := products_in(*values)):
        return None
    reductions = tuple(node for node in scalar.reductions(*values) if node not in products)
    in_weights = frozenset().union(*(node.children[0].symbols for node in reductions))
    moving = frozenset().union(*(node.right.symbols for node in (*products, *reductions) if isinstance(node, Contract)))
    columns = tuple(loop for loop in loops if loop not in in_weights)
    while not trip_count(columns).is_below(WIDEST + 1):
        columns = columns[1:]
    rows = tuple(loop for loop in loops if loop in in_weights - moving)
    return Chain(tuple(products), reductions, tuple(x for x in loops if x not in rows + columns), rows, columns)
