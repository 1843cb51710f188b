"""Fusion: decides which tensors are stored, and inlines the rest into their readers.

A forward pass gives each contraction the longest elementwise epilogue that has a single result. A backward pass then
offers every other tensor to the group that reads it, or to several if computing it again moves fewer bytes. What
remains has at most one reduction in each op; `merging` puts those of a row together.

    t = contract(k: a[i, k], b[k, j])
    u = t[i, j] + bias[j]                ->    v = maximum(contract(k: a[i, k], b[k, j]) + bias[j], 0)
    v = maximum(u[i, j], 0)
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.arithmetic import TRANSCENDENTAL
from tilewright.dispatch.chain import products_in
from tilewright.dispatch.shortcuts import pick_one_hot
from tilewright.graph import scalar
from tilewright.graph.folds import Scan
from tilewright.graph.ir import Assembled, Graph, Structured, Tensor, tensor_of
from tilewright.graph.scalar import Apply, Contract, Load, Reduce, Reduction, Scalar
from tilewright.indexing.expression import ONE, Index, Symbol, product
from tilewright.indexing.loops import Nest, divisions
from tilewright.indexing.maps import open_bounds, symbols_of, trip_count, typical
from tilewright.targets import Target

_LARGEST_BODY = 160  # nodes; keeps kernels and recursion small however long a chain is
_CHEAP_OPERATIONS = 4  # so few that computing them again beats storing them
_MOST_READS = 4  # a normalisation reads its input three times
_REPEATED_OPERATIONS = 12  # what a reader may do again for each element, and still wait for memory
_TINY = 1 << 16  # iterations; a launch takes longer than anything that they might compute again
_WIDEST_TILE = 256  # a prologue runs once for each tile of the other operand


@dataclass(eq=False)
class _Group:
    root: Structured
    body: Scalar

    def reads(self, tensor: Tensor) -> Iterator[tuple[Load, Reduction | None]]:
        """Each load of `tensor`, with the reduction whose loops it uses."""
        reductions = scalar.reductions(self.body)
        for load in scalar.loads(self.body):
            if load.source is tensor:
                yield load, next((node for node in reductions if not load.symbols.isdisjoint(node.loops)), None)

    @property
    def axes(self) -> frozenset[Symbol]:
        return frozenset(axis for axis in self.root.axes if axis.extent is not ONE)

    @property
    def is_tiny(self) -> bool:
        lengths = [trip_count(node.loops) for node in scalar.reductions(self.body) if isinstance(node, Reduce)]
        return _at_most(self.root.size * product(lengths), _TINY)


class _Effort(NamedTuple):
    """What computing an op takes, together with the elementwise ops that only it reads."""

    operations: float
    bytes_read: int


def fuse(graph: Graph, target: Target) -> Graph:
    ops = [tensor for tensor in graph.tensors() if isinstance(tensor, Structured)]
    stored = set(graph.outputs.values())
    stored.update(*(tensor.operands for tensor in graph.tensors() if isinstance(tensor, Assembled)))
    stored |= _epilogue_ends(ops, stored)
    after_reduction: set[Tensor] = set()
    for op in ops:
        if scalar.reductions(op.body) or any(x in after_reduction and x not in stored for x in op.operands):
            after_reduction.add(op)

    efforts = _efforts(ops, stored)

    readers: dict[Tensor, dict[_Group, None]] = defaultdict(dict)
    groups: dict[Tensor, _Group] = {}
    for op in reversed(ops):
        takers = list(readers[op])
        is_offered = op not in stored and (len(takers) == 1 or _is_worth_repeating(op, efforts[op], takers))
        if is_offered and all(
            _may_inline(op, group, op in after_reduction or efforts[op].operations > _CHEAP_OPERATIONS, target)
            for group in takers
        ):
            for group in takers:
                group.body = scalar.replace(group.body, {load: _element(op, load) for load, _ in group.reads(op)})
        else:
            takers = [groups.setdefault(op, _Group(op, op.body))]
        for operand in op.operands:
            readers[operand].update(dict.fromkeys(takers))
    bodies: dict[Tensor, Scalar] = {root: scalar.rewrite(x.body, pick_one_hot) for root, x in groups.items()}
    return graph.transform(lambda op: op, bodies)


def _efforts(ops: list[Structured], stored: set[Tensor]) -> dict[Tensor, _Effort]:
    users = Counter(operand for op in ops for operand in op.operands)
    efforts: dict[Tensor, _Effort] = {}
    for op in ops:
        operations, bytes_read = math.inf if op.body.depth else sum(map(_weight, scalar.walk(op.body))), 0
        for load in scalar.loads(op.body):
            source = tensor_of(load)
            if source in efforts and users[source] == 1 and source not in stored and source.size is op.size:
                operations, bytes_read = (
                    operations + efforts[source].operations,
                    bytes_read + efforts[source].bytes_read,
                )
            else:
                bytes_read += typical(trip_count(_variables(load))) * load.dtype.bytes
        efforts[op] = _Effort(operations, bytes_read)
    return efforts


def _weight(node: Scalar) -> int:
    if not isinstance(node, Apply) or node.operation == "cast":
        return 0
    return _REPEATED_OPERATIONS if node.operation in TRANSCENDENTAL | {"divide", "sqrt"} else 1


def _is_worth_repeating(op: Structured, effort: _Effort, groups: list[_Group]) -> bool:
    """Stored, it would be written once and read by all the groups but the one that it merges with."""
    if effort.operations > _REPEATED_OPERATIONS:
        return False
    if any(isinstance(reduction, Contract) for group in groups for _, reduction in group.reads(op)):
        return False
    return (
        all(group.is_tiny for group in groups)
        or (len(groups) - 1) * effort.bytes_read < len(groups) * typical(op.size) * op.dtype.bytes
    )


def _element(op: Structured, load: Load) -> Scalar:
    return scalar.with_lookups(op.element(load.map), load.lookups)


def _epilogue_ends(ops: list[Structured], outputs: set[Tensor]) -> set[Tensor]:
    """For each contraction, the last elementwise op that all uses of its result pass through."""
    order = {op: position for position, op in enumerate(ops)}
    users: dict[Tensor, list[Structured]] = defaultdict(list)
    for op in ops:
        for operand in op.operands:
            users[operand].append(op)

    claimed: set[Tensor] = set()
    ends: set[Tensor] = set()
    for op in ops:
        if not isinstance(op.body, Contract) and not products_in(op.body):
            continue
        members, waiting, length = [op], set(users[op]), 1
        while waiting and members[-1] not in outputs and len(members) < _LARGEST_BODY // 4:
            user = min(waiting, key=order.__getitem__)
            reads = [load for load in scalar.loads(user.body) if load.source in members]
            if user in claimed or scalar.reductions(user.body):
                break
            if not all(_is_one_to_one(load, frozenset(user.axes)) for load in reads):
                break
            members.append(user)
            waiting.remove(user)
            length = length if waiting else len(members)
            waiting.update(users[user])
        last = members[length - 1]
        if _widens(last) and last not in outputs and not any(isinstance(user.body, Contract) for user in users[last]):
            length -= 1  # sweeps cast for themselves, and read fewer bytes
        claimed.update(members[:length])
        ends.add(members[length - 1])
    return ends


def _widens(op: Structured) -> bool:
    narrow = scalar.without_casts(op.body)
    return isinstance(narrow, Load) and narrow.dtype.bytes < op.dtype.bytes


def _is_one_to_one(load: Load, loops: frozenset[Symbol]) -> bool:
    """Whether `loops` visit each element once, in a way that splitting them makes affine."""
    used = symbols_of(load.map.indices)
    if load.lookups or open_bounds(load.map.bounds) or trip_count(loops) is not tensor_of(load).size:
        return False
    if any(loop.extent is not ONE and loop not in used for loop in loops):
        return False
    return not any(divisions(Nest(sorted(loops, key=str), load.map.indices).split_digits().indices))


def _variables(node: Scalar) -> frozenset[Symbol]:
    return frozenset(symbol for symbol in node.symbols if not symbol.is_size)


def _is_cheap(body: Scalar) -> bool:
    operations = [node.operation for node in scalar.walk(body) if isinstance(node, Apply)]
    return len(operations) <= _CHEAP_OPERATIONS and TRANSCENDENTAL.isdisjoint(operations) and "divide" not in operations


def _at_most(size: Index, limit: int) -> bool:
    return size.constant is not None and size.constant <= limit


def _may_inline(op: Structured, group: _Group, ends_a_kernel: bool, target: Target) -> bool:
    """With `ends_a_kernel`, what leads up to the op needs a kernel anyway, and that may as well compute the op."""
    reads = list(group.reads(op))
    if len(reads) > _MOST_READS or not all(_may_gather(op, load, group) for load, _ in reads if load.lookups):
        return False
    if any(not _variables(load).issubset([*group.axes, *(node.loops if node else ())]) for load, node in reads):
        return False  # a search reads it
    if sum(1 for _ in scalar.walk(group.body, op.body)) > _LARGEST_BODY:
        return False
    if any(load.map.is_intricate for load in (*scalar.loads(op.body), *(load for load, _ in reads))):
        return False
    if not reads:  # folding dropped the only use
        return True
    if products_in(group.body) and any(reduction for _, reduction in reads):
        # A chain has taken in all that it should. Only between its products may it as well read a narrow type.
        operands = {x for node in scalar.reductions(group.body) if isinstance(node, Contract) for x in node.children}
        return _widens(op) and all(load not in operands for load, _ in reads)
    if own := scalar.reductions(op.body):
        is_alone = len(reads) == 1 and not group.body.depth and not isinstance(own[0], Scan)
        return is_alone and _is_one_to_one(reads[0][0], group.axes)
    for load, reduction in reads:
        used = _variables(load)
        if any(len(index.variables) > 1 for index, _ in load.map.bounds):
            return False  # windows overlap, so each element would be computed many times
        if isinstance(reduction, Contract):
            repeats = trip_count(group.axes - used)
            if ends_a_kernel or (target.copy_engine and not _at_most(repeats, _WIDEST_TILE)):
                return False
            operand = next(side for side in reduction.children if load in scalar.loads(side))
            if len(scalar.loads(op.body)) > 2 or not _is_cheap(scalar.replace(operand, {load: op.element(load.map)})):
                return False
        elif not reduction and used != group.axes and not _is_cheap(op.body) and not group.is_tiny:
            return False  # a broadcast value would be computed again for each reader
    return True


def _may_gather(op: Structured, load: Load, group: _Group) -> bool:
    """Whether few of its elements are wanted, and only loads need to know which."""
    if op.body.depth or typical(trip_count(_variables(load))) >= typical(op.size) or products_in(group.body):
        return False
    element = _element(op, load)
    return _variables(element) <= _variables(load) and set(load.children) <= set(scalar.walk(element))
