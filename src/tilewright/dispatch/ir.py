"""Dispatches: Graph IR ops over flat buffers, named canonically so that equal ones compile once."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.chain import Chain, classify_chain, products_in
from tilewright.errors import verify_that
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.scalar import Contract, Load, Scalar, Transform
from tilewright.graph.text import format_loops, format_scalar, verify_scalar
from tilewright.indexing.expression import Index, Substitution, Symbol
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import Bounds, IndexMap, trip_count

_FEW_PRODUCTS = 16  # for each iteration of the longest side; up to here a tile would be nearly all padding


@dataclass(frozen=True)
class Result:
    """With a combiner it updates what earlier dispatches stored. `lookups` and `bounds` are as in a load."""

    buffer: Buffer
    offset: Index
    value: Scalar
    lookups: tuple[tuple[Symbol, Scalar], ...] = ()
    bounds: Bounds = ()
    combiner: str | None = None

    @property
    def destination(self) -> Load:
        return Load(self.buffer, IndexMap((self.offset,), self.bounds), self.lookups)

    @staticmethod
    def at(destination: Scalar, value: Scalar, combiner: str | None = None) -> Result:
        assert isinstance(destination, Load)
        (offset,), bounds = destination.map
        return Result(buffer_of(destination), offset, value, destination.lookups, bounds, combiner)

    def transformed(self, transform: Callable[[Scalar], Scalar]) -> Result:
        return Result.at(transform(self.destination), transform(self.value), self.combiner)


@dataclass(eq=False)
class _Together(Scalar):
    nodes: tuple[Scalar, ...]

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.nodes

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return _Together(tuple(map(transform, self.nodes)))


@dataclass(frozen=True)
class Dispatch:
    """For each iteration of the parallel `loops`, stores each result. One that uses only `rows` is stored once a row.

    With `split`, each reduction covers just that share of its range; the offsets say where each share goes.
    """

    loops: Loops
    results: tuple[Result, ...]
    split: Symbol | None = None
    is_ordered: bool = False  # one thread takes the updates that may collide, in order; otherwise they are atomic

    @cached_property
    def values(self) -> tuple[Scalar, ...]:
        """All that is computed: what is stored, and the positions that a scatter looks up."""
        return tuple(x for result in self.results for x in (result.value, *result.destination.children))

    @cached_property
    def parameters(self) -> tuple[Buffer, ...]:
        read = (buffer_of(load) for load in scalar.loads(*self.values))
        return tuple(dict.fromkeys([*read, *(result.buffer for result in self.results)]))

    @property
    def streamed(self) -> set[Buffer]:
        """The parameters, less those of which it only looks up a few elements."""
        accesses = *scalar.loads(*self.values), *(result.destination for result in self.results)
        return {buffer_of(access) for access in accesses if not access.lookups}

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return frozenset(result.buffer for result in self.results)

    @cached_property
    def rows(self) -> Loops:
        """The loops in each of whose iterations the reductions are done anew."""
        nodes = scalar.reductions(*self.values)
        return tuple(loop for loop in self.loops if not nodes or any(loop in node.symbols for node in nodes))

    @cached_property
    def contraction(self) -> Contraction | None:
        return _classify(self)

    @cached_property
    def chain(self) -> Chain | None:
        return classify_chain(self.loops, self.values)

    def with_values(self, transform: Callable[[Scalar], Scalar]) -> Dispatch:
        """`transform` rebuilds one expression that holds all, so that it meets each shared node once."""
        nodes = transform(_Together(tuple(x for result in self.results for x in (result.destination, result.value))))
        parts = zip(nodes.children[::2], nodes.children[1::2], (x.combiner for x in self.results), strict=True)
        return dataclasses.replace(self, results=tuple(itertools.starmap(Result.at, parts)))

    def with_loops(self, loops: Loops, values: dict[Symbol, Index]) -> Dispatch:
        return dataclasses.replace(self, loops=loops).with_values(lambda value: scalar.substitute(value, values))

    def with_reduction(self, node: Scalar) -> Dispatch:
        return self.with_values(lambda value: scalar.replace(value, dict.fromkeys(scalar.reductions(value), node)))

    def __str__(self) -> str:
        lines = [
            *map(str, self.parameters),
            f"for {format_loops((self.split, *self.loops) if self.split else self.loops)}:",
        ]
        lines += (
            f"  {format_scalar(x.destination)} {x.combiner or ''}= {format_scalar(x.value)}" for x in self.results
        )
        return "\n".join(lines)


@dataclass(frozen=True)
class Bundle(Dispatch):
    """Sweeps that share a launch. It has the results of them all, and no loops of its own."""

    members: tuple[Dispatch, ...] = ()

    def __str__(self) -> str:
        return "\n".join(map(str, self.members))


@dataclass(frozen=True)
class Contraction:
    """A contraction's loops, sorted by which operands use them. `columns` has the results' contiguous loop."""

    node: Contract
    left: Scalar
    right: Scalar
    batch: Loops
    rows: Loops
    columns: Loops
    twins: tuple[tuple[Scalar, Scalar], ...]  # more products of the same left operand, each with its right one

    @property
    def depth(self) -> Loops:
        return self.node.loops

    @cached_property
    def has_windows(self) -> bool:
        return bool(windows_of(self.node))

    @cached_property
    def sums_over_pixels(self) -> bool:
        """Whether it is a weight gradient, with the taps of a filter among its columns."""
        return any(_is_tap(loop, self.node) for loop in self.columns)


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    dispatch: Dispatch
    arguments: dict[Buffer, Tensor]
    sources: tuple[str, ...] = ()  # the names of the model's ops that it computes; no kernel depends on them

    @cached_property
    def reads(self) -> frozenset[Tensor]:
        """What it updates is among them."""
        updated = (result.destination for result in self.dispatch.results if result.combiner)
        return frozenset(self.arguments[buffer_of(load)] for load in scalar.loads(*self.dispatch.values, *updated))

    @cached_property
    def writes(self) -> frozenset[Tensor]:
        return frozenset(self.arguments[buffer] for buffer in self.dispatch.written)

    def with_buffers_of(self, other: Call) -> Call:
        """The same call, in which a buffer is one of `other`'s exactly if it stands for the same tensor."""
        buffers, taken = {tensor: x for x, tensor in other.arguments.items()}, {x.name for x in other.arguments}
        names = (name for number in itertools.count() if (name := f"buffer{number}") not in taken)
        for buffer, tensor in self.arguments.items():
            if tensor not in buffers:
                buffers[tensor] = Buffer(next(names), buffer.dtype, buffer.size, buffer.space)
        dispatch = _with_buffers(self.dispatch, tuple((x, buffers[tensor]) for x, tensor in self.arguments.items()))
        return Call(self.name, dispatch, {buffers[tensor]: tensor for tensor in self.arguments.values()}, self.sources)

    def with_dispatch(self, dispatch: Dispatch, more_arguments: dict[Buffer, Tensor]) -> Call:
        arguments = self.arguments | more_arguments
        return Call(self.name, dispatch, {buffer: arguments[buffer] for buffer in dispatch.parameters}, self.sources)

    def merged(self, other: Call, dispatch: Dispatch) -> Call:
        """`dispatch` does the work of both, on buffers that they share."""
        return dataclasses.replace(self.with_dispatch(dispatch, other.arguments), sources=self.sources + other.sources)


def order_updates(calls: list[Call]) -> list[Call]:
    def ordered(call: Call) -> Call:
        return call.with_dispatch(dataclasses.replace(call.dispatch, is_ordered=True), {})

    return [ordered(call) if call.dispatch.results[0].combiner else call for call in calls]


def count_users(calls: list[Call], outputs: Iterable[Tensor]) -> Counter[Tensor]:
    """The calls that read or write each tensor. The program's caller is one more for an output."""
    return Counter([*outputs, *(tensor for call in calls for tensor in call.reads | call.writes)])


def fixed_buffers(calls: list[Call]) -> dict[Dispatch, frozenset[Buffer]]:
    """For each distinct dispatch, the parameters whose arguments nothing ever writes."""
    written = {tensor for call in calls for tensor in call.writes}
    fixed: dict[Dispatch, frozenset[Buffer]] = {}
    for call in calls:
        own = frozenset(buffer for buffer, tensor in call.arguments.items() if tensor not in written)
        fixed[call.dispatch] = fixed.get(call.dispatch, own) & own
    return fixed


@functools.lru_cache(maxsize=4096)
def _with_buffers(dispatch: Dispatch, pairs: tuple[tuple[Buffer, Buffer], ...]) -> Dispatch:
    buffers = dict(pairs)

    def rule(node: Scalar) -> Scalar:
        return Load(buffers[buffer_of(node)], node.map, node.lookups) if isinstance(node, Load) else node

    return dispatch.with_values(lambda value: scalar.rewrite(value, rule))


def buffer_of(load: Load) -> Buffer:
    assert isinstance(load.source, Buffer)
    return load.source


def read(buffer: Buffer, offset: Index) -> Scalar:
    return Load(buffer, IndexMap((offset,)), ())


def _classify(dispatch: Dispatch) -> Contraction | None:
    """None unless tiles would reuse an operand: a depthwise convolution or a dot product is a plain reduction."""
    nodes = scalar.reductions(*dispatch.values)
    if not nodes or not isinstance(node := nodes[0], Contract) or products_in(*nodes):
        return None
    left, right = node.children
    rows = tuple(loop for loop in dispatch.loops if loop in left.symbols - right.symbols)
    columns = tuple(loop for loop in dispatch.loops if loop in right.symbols - left.symbols)
    free = [loop for loop in dispatch.loops if loop in rows + columns]
    is_one_sided = not (rows and columns)
    if not free or (is_one_sided and (free[-1] is not dispatch.loops[-1] or windows_of(node))):
        return None
    small, middle, _ = sorted(trip_count(loops).constant or math.inf for loops in (rows, columns, node.loops))
    if small * middle <= _FEW_PRODUCTS:
        return None
    if free[-1] in rows:
        left, right, rows, columns = right, left, columns, rows
    rows, columns = (tuple(sorted(loops, key=lambda loop: not _is_tap(loop, node))) for loops in (rows, columns))
    batch = tuple(loop for loop in dispatch.loops if loop not in free)
    twins = tuple((x, side) for x in nodes[1:] if left in x.children for side in x.children if side is not left)
    return Contraction(node, left, right, batch, rows, columns, twins) if len(twins) == len(nodes) - 1 else None


def fullest_offsets(node: Scalar) -> list[Index]:
    """Of the loads that move with the most loops, and so decide which order of the loops is fast."""
    offsets = [load.map.indices[0] for load in scalar.loads(node)]
    most = max((len(offset.variables) for offset in offsets), default=0)
    return [offset for offset in offsets if len(offset.variables) == most]


def windows_of(node: Scalar) -> list[frozenset[Symbol]]:
    """The loops of each bound that has several."""
    bounds = (bound for load in scalar.loads(node) for bound in load.map.bounds)
    return [bound.position.variables for bound in bounds if len(bound.position.variables) > 1]


def _is_tap(loop: Symbol, node: Contract) -> bool:
    """Whether a parallel loop is the short one of a window, as in a weight gradient. Such loops go outermost."""
    partners = {other for window in windows_of(node) if loop in window for other in window if other in node.loops}
    return any(loop.extent.constant and not other.extent.is_below(loop.extent + 1) for other in partners)


def format_calls(calls: list[Call]) -> str:
    return "\n\n".join(f"dispatch {call.name!r}\n{call.dispatch}" for call in calls)


def verify_calls(calls: list[Call]) -> None:
    for call in calls:
        dispatch = call.dispatch
        if isinstance(dispatch, Bundle):
            verify_calls([call.with_dispatch(member, {}) for member in dispatch.members])
            continue
        for buffer in dispatch.parameters:
            verify_that(buffer.space is Space.GLOBAL and buffer in call.arguments, f"{buffer} has no argument")
            verify_that(call.arguments[buffer].dtype is buffer.dtype, f"{buffer} is given the wrong type")
        for result in dispatch.results:
            verify_scalar(result.value, dispatch.loops)
            verify_that(result.value.dtype is result.buffer.dtype, f"{result.value.dtype} stored to {result.buffer}")
            loops = set(dispatch.rows).difference(dispatch.chain.columns if dispatch.chain else ())
            is_apart = result.combiner or loops <= result.offset.variables
            verify_that(bool(is_apart), f"iterations share an element of {result.buffer}")
