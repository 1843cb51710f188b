"""Tile IR: the program of one workgroup.

    statement = Loop | Let | When                          control
              | Assign | Fold | Combine | Mma | Store      work on a tile held in registers
              | Dot | Transpose | Prefetch                 what only a CPU does
              | BulkLoad | Copy | StagedStore | Publish    copies through staged memory
              | Fill | Drain                               the writing and the reading of a ring's next slot

A statement over a tile gives one scalar expression in the coordinates of its layout. Nothing here names a lane or
a barrier: `distribute` derives the first from layouts, and the second from rings and roles.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from tilewright.buffers import Buffer, TensorMap
from tilewright.dtypes import DType
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, variable
from tilewright.indexing.layout import Layout, PanelLayout
from tilewright.indexing.maps import Bounds
from tilewright.targets.records import DotInstruction


@dataclass(eq=False)
class Fragment(Scalar):
    """A tile in registers. As an expression, its element at the statement's coordinates."""

    name: str
    dtype: DType
    layout: Layout

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(self.layout.coordinates)

    def __str__(self) -> str:
        return self.name


class RowFragment(Fragment):
    """In a layout without columns. As an expression over any tile with those rows, the lane's value for the row."""

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(self.layout.coordinates[:1])


@dataclass(frozen=True)
class View:
    """A matrix in staged memory. The element at `coordinates` is at `place`, as (major, minor), in the layout."""

    buffer: Buffer
    start: Index
    layout: PanelLayout
    minor_axis: int
    coordinates: tuple[Symbol, ...]
    place: tuple[Index, Index]

    def at(self, first: Index, second: Index) -> list[Index]:
        return [index.substitute(dict(zip(self.coordinates, (first, second), strict=True))) for index in self.place]

    def transposed(self) -> View:
        return replace(self, minor_axis=1 - self.minor_axis, coordinates=self.coordinates[::-1])


@dataclass(frozen=True)
class Ring:
    """Slots that are filled and drained in order. Within `Fill` and `Drain`, `slot` is the current one."""

    name: str
    slots: int
    lead: int = 0  # where one role both fills and drains it, how many slots the filling keeps ahead

    @property
    def slot(self) -> Symbol:
        return variable(f"{self.name}_slot", self.slots)

    @property
    def filled_slot(self) -> Symbol:
        """With a lead, a `Fill` may lie within a `Drain`, so its slot has a name of its own."""
        return variable(f"{self.name}_filled_slot", self.slots) if self.lead else self.slot


@dataclass(frozen=True)
class Loop:
    variable: Symbol
    stop: Index
    body: Block
    start: Index = ZERO
    step: Index = ONE
    unroll: int = 1


class SubgroupLoop(Loop):
    """On a CPU, whose subgroups take turns. The variable is the subgroup's number."""


@dataclass(frozen=True)
class Let:
    variable: Symbol
    value: Index


@dataclass(frozen=True)
class When:
    """The bounds must be the same for all lanes."""

    bounds: Bounds
    body: Block


@dataclass(frozen=True)
class Assign:
    fragment: Fragment
    value: Scalar


@dataclass(frozen=True)
class Fold:
    """Each lane combines its elements of a row of `tile` into its value for that row."""

    fragment: RowFragment
    combiner: str
    tile: Fragment


@dataclass(frozen=True)
class Combine:
    """Reduce along the columns, and leave the result in every column. There is a fragment for each value carried."""

    fragments: tuple[Fragment, ...]
    combiner: str
    running: tuple[Fragment, ...] = ()  # these get the reduction of the columns up to each one


@dataclass(frozen=True)
class Mma:
    """`accumulator += left @ right.T` by the matrix instruction, which may run on behind the statements that follow."""

    accumulator: Fragment
    left: View | Fragment
    right: View
    depth: int
    accumulates: bool = True  # or else it overwrites


@dataclass(frozen=True)
class Dot:
    """`accumulator += left . right` for each element, where the operands are words of narrow elements."""

    accumulator: Fragment
    left: Scalar
    right: Scalar
    instruction: DotInstruction


@dataclass(frozen=True)
class Transpose:
    """Copies a square tile between two layouts of a CPU, whose vectors run along different axes."""

    fragment: Fragment
    source: Fragment


@dataclass(frozen=True)
class Prefetch:
    """Starts to bring one line into a CPU's cache. It may lie outside the buffer."""

    buffer: Buffer
    offset: Index


@dataclass(frozen=True)
class Store:
    """With a combiner it updates what earlier kernels stored, and several elements may go to one place."""

    layout: Layout
    buffer: Buffer
    offset: Index
    bounds: Bounds
    value: Scalar
    lookups: tuple[tuple[Symbol, Scalar], ...] = ()
    combiner: str | None = None


@dataclass(frozen=True)
class Publish:
    """A store to staged memory that the other lanes of the same subgroup will read."""

    store: Store


@dataclass(frozen=True)
class Copy:
    """A store to staged memory of a plain load, which need not be done until its slot is drained."""

    store: Store


@dataclass(frozen=True)
class BulkLoad:
    """Copy one box into staged memory: that of every workgroup in the cluster, if `multicast`."""

    tensor_map: TensorMap
    coordinates: tuple[Index, ...]
    window_offsets: tuple[Index, ...]
    buffer: Buffer
    offset: Index
    multicast: bool


class Box(NamedTuple):
    """Where the copy engine puts a piece whose first element is at the statement's coordinates."""

    tensor_map: TensorMap
    coordinates: tuple[Index, ...]


@dataclass(frozen=True)
class StagedStore:
    """A store that each subgroup passes through `buffer` a piece at a time, so that it leaves in whole rows."""

    store: Store
    buffer: Buffer
    piece: PanelLayout
    slots: int
    box: Box | None  # without one, lanes carry the piece on


@dataclass(frozen=True)
class Fill:
    ring: Ring
    body: Block


@dataclass(frozen=True)
class Drain:
    ring: Ring
    body: Block
    runs_on: bool = False  # its products may still run in the next iteration, as nothing else in the loop needs them


Nested: TypeAlias = Loop | When | Fill | Drain
Work: TypeAlias = Assign | Fold | Combine | Mma | Dot | Transpose | Store
Statement: TypeAlias = Nested | Let | Work | BulkLoad | Copy | StagedStore | Publish | Prefetch
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Role:
    """What some of the subgroups do. Roles take the subgroups in order."""

    name: str
    subgroups: int
    body: Block
    registers: int | None = None  # for each lane, where roles share the register file unevenly


@dataclass(frozen=True)
class Workgroup:
    parameters: tuple[Buffer, ...]
    number: Symbol  # its extent is the generated workgroup count, a function of the run-time sizes
    roles: tuple[Role, ...]
    staged: tuple[Buffer, ...] = ()
    cluster: int = 1
    occupancy: int | None = None  # how many must fit on one unit
    extents: tuple[Index, ...] = field(default=())  # of the flattened loops; with the buffers, they size the indices


def statements(block: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, nested ones too."""
    for statement in block:
        yield statement
        if isinstance(statement, Nested):
            yield from statements(statement.body)
