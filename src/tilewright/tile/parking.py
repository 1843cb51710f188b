"""Lets the subgroups of a CPU's workgroup take turns. Between its turns, a subgroup's fragments are parked in scratch.

weights = exp(product - peak)               for each subgroup:
total += sum(weights)               ->          load product, peak and total; the two statements
multiply weights by values                      store weights and total
                                            multiply the parked weights by values
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.ir import read
from tilewright.graph import scalar
from tilewright.indexing.expression import Index, Symbol, as_index
from tilewright.indexing.layout import Level
from tilewright.tile.ir import (
    Assign,
    Block,
    Combine,
    Drain,
    Fill,
    Fold,
    Fragment,
    Loop,
    Statement,
    Store,
    SubgroupLoop,
    When,
)


class Parking:
    def __init__(self, subgroup: Symbol, count: Index) -> None:
        """Only the first `count` subgroups have work."""
        self.subgroup, self.count = subgroup, count
        self.buffers: dict[Fragment, Buffer] = {}
        self._readers: Counter[Fragment] = Counter()

    def buffer(self, fragment: Fragment) -> Buffer:
        rows, columns = fragment.layout.shape
        buffer = Buffer(f"parked_{fragment}", fragment.dtype, as_index(rows * columns), Space.STAGED)
        return self.buffers.setdefault(fragment, buffer)

    @staticmethod
    def offset(fragment: Fragment, row: Index, column: Index) -> Index:
        return row * fragment.layout.shape[1] + column

    def in_turns(self, block: Block, read_parked: list[Fragment], overwritten: list[Fragment]) -> Block:
        """Other statements of the block read some fragments where they are parked, and overwrite others there."""
        self._readers = Counter([*read_parked, *(x for run in _runs(block) for x in _read_first(run))])
        self._readers.subtract(overwritten)
        return self._rewritten(block)

    def _rewritten(self, block: Block) -> Block:
        statements: list[Statement] = []
        for is_shared_out, run in itertools.groupby(_flattened(block), _is_shared_out):
            if is_shared_out:
                statements += map(self._turn, _cut(tuple(run)))
            else:
                statements += (
                    dataclasses.replace(x, body=self._rewritten(x.body)) if isinstance(x, Loop) else x for x in run
                )
        return tuple(statements)

    def _turn(self, run: Block) -> Loop:
        def home(fragment: Fragment) -> tuple[Buffer, Index]:
            row, column = (at % at.extent for at in fragment.layout.coordinates)
            return self.buffer(fragment), self.offset(fragment, row, column)

        written = dict.fromkeys(x for statement in run for x in _accesses(statement)[1])
        loads = (Assign(x, read(*home(x))) for x in _read_first(run))
        stores = (Store(x.layout, *home(x), (), x) for x in written if self._readers[x] > 0)
        return SubgroupLoop(self.subgroup, self.count, (*loads, *run, *stores))


def _flattened(block: Block) -> Iterator[Statement]:
    """One thread needs no rings."""
    for statement in block:
        yield from _flattened(statement.body) if isinstance(statement, Fill | Drain) else [statement]


def _cut(run: Block) -> list[Block]:
    """After each `Combine`. What waits for one is slow to start, and short turns overlap each other."""
    ends = [n for n, statement in enumerate(run[:-1], 1) if n > 1 and isinstance(statement, Combine)]
    return [run[start:stop] for start, stop in itertools.pairwise([0, *ends, len(run)])]


def _runs(block: Block) -> Iterator[Block]:
    for is_shared_out, statements in itertools.groupby(_flattened(block), _is_shared_out):
        run = tuple(statements)
        yield from _cut(run) if is_shared_out else (y for x in run if isinstance(x, Loop) for y in _runs(x.body))


def _is_shared_out(statement: Statement) -> bool:
    """Whether each subgroup has a part in it."""
    layouts = [statement.layout] if isinstance(statement, Store) else [x.layout for x in _accesses(statement)[1]]
    return any(layout.count(Level.SUBGROUP) > 1 for layout in layouts)


def _accesses(statement: Statement) -> tuple[list[Fragment], list[Fragment]]:
    """The fragments that it needs, and those that it changes."""
    match statement:
        case Assign(value=value) | Store(value=value):
            needed = [node for node in scalar.walk(value) if isinstance(node, Fragment)]
            return needed, [statement.fragment] if isinstance(statement, Assign) else []
        case Fold(fragment, _, tile):
            return [fragment, tile], [fragment]
        case Combine(fragments):
            return list(fragments), list(fragments)
        case When(_, body):
            changed = [x for inner in body for x in _accesses(inner)[1]]
            return _read_first(body) + changed, changed
    return [], []


def _read_first(run: Block) -> list[Fragment]:
    """The fragments whose earlier values it needs."""
    is_read: dict[Fragment, bool] = {}
    for needed, changed in map(_accesses, run):
        is_read = dict.fromkeys(changed, False) | dict.fromkeys(needed, True) | is_read
    return [fragment for fragment, is_needed in is_read.items() if is_needed]
