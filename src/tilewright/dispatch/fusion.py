"""Fusion: decides which tensors are stored, and inlines the rest into their readers.

A forward pass gives each contraction the longest elementwise epilogue that has a single result. A backward pass then
offers every other tensor to the one group that reads it. What remains has one op per dispatch:

    t = contract(k: a[i, k], b[k, j])
    u = t[i, j] + bias[j]                ->    v = maximum(contract(k: a[i, k], b[k, j]) + bias[j], 0)
    v = maximum(u[i, j], 0)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.arithmetic import TRANSCENDENTAL
from tilewright.dispatch.chain import products_in
from tilewright.graph import scalar
from tilewright.graph.folds import Scan
from tilewright.graph.ir import Assembled, Graph, Structured, Tensor, tensor_of
from tilewright.graph.scalar import Apply, Contract, Load, Reduction, Scalar
from tilewright.indexing.expression import ONE, Index, Symbol
from tilewright.indexing.loops import Nest, divisions
from tilewright.indexing.maps import open_bounds, symbols_of, trip_count
from tilewright.targets import Target

_LARGEST_BODY = 160  # nodes; keeps kernels and recursion small however long a chain is
_CHEAP_OPERATIONS = 4  # so few that computing them again beats storing them
_MOST_READS = 4  # a normalisation reads its input three times
_LONGEST_FUSED_ROW = 1 << 16  # beyond this a reduction needs several workgroups, and so a kernel of its own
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


def fuse(graph: Graph, target: Target) -> Graph:
    ops = [tensor for tensor in graph.tensors() if isinstance(tensor, Structured)]
    stored = set(graph.outputs.values())
    stored.update(*(tensor.operands for tensor in graph.tensors() if isinstance(tensor, Assembled)))
    stored |= _epilogue_ends(ops, stored)
    after_reduction: set[Tensor] = set()
    for op in ops:
        if scalar.reductions(op.body) or any(x in after_reduction and x not in stored for x in op.operands):
            after_reduction.add(op)

    readers: dict[Tensor, dict[_Group, None]] = defaultdict(dict)
    groups: dict[Tensor, _Group] = {}
    for op in reversed(ops):
        group = next(iter(readers[op])) if len(readers[op]) == 1 and op not in stored else None
        if group and _may_inline(op, group, op in after_reduction, target):
            group.body = scalar.replace(group.body, {load: op.element(load.map) for load, _ in group.reads(op)})
        else:
            group = groups[op] = _Group(op, op.body)
        for operand in op.operands:
            readers[operand][group] = None
    return graph.transform(lambda op: op, {root: group.body for root, group in groups.items()})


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
        claimed.update(members[:length])
        ends.add(members[length - 1])
    return ends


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


def _may_inline(op: Structured, group: _Group, after_reduction: bool, target: Target) -> bool:
    reads = list(group.reads(op))
    if len(reads) > _MOST_READS or any(load.lookups for load, _ in reads):
        return False
    if any(not _variables(load).issubset([*group.axes, *(node.loops if node else ())]) for load, node in reads):
        return False  # a search reads it
    if sum(1 for _ in scalar.walk(group.body, op.body)) > _LARGEST_BODY:
        return False
    if not reads:  # folding dropped the only use
        return True
    if products_in(group.body) and any(reduction for _, reduction in reads):
        return False  # a chain has taken in all that it should
    if own := scalar.reductions(op.body):
        return len(reads) == 1 and reads[0][1] is None and _reduction_fits(own[0], reads[0][0], group)
    belongs_to_row = after_reduction and not any(isinstance(x, Contract) for x in scalar.reductions(group.body))
    for load, reduction in reads:
        used = _variables(load)
        if any(len(index.variables) > 1 for index, _ in load.map.bounds):
            return False  # windows overlap, so each element would be computed many times
        if isinstance(reduction, Contract):
            repeats = trip_count(group.axes - used)
            if after_reduction or (target.copy_engine and not _at_most(repeats, _WIDEST_TILE)):
                return False
            operand = next(side for side in reduction.children if load in scalar.loads(side))
            if len(scalar.loads(op.body)) > 2 or not _is_cheap(scalar.replace(operand, {load: op.element(load.map)})):
                return False
        elif not reduction and used != group.axes and not _is_cheap(op.body) and not belongs_to_row:
            return False  # a broadcast value would be computed again for each reader
    return True


def _reduction_fits(reduction: Reduction, load: Load, group: _Group) -> bool:
    present = scalar.reductions(group.body)
    if any(isinstance(node, Scan) for node in (reduction, *present)):
        return False
    if isinstance(reduction, Contract):
        return not present and _is_one_to_one(load, group.axes)
    rows = _variables(load)
    if not _is_one_to_one(load, rows):
        return False
    if any(isinstance(node, Contract) or _variables(node) != rows for node in present):
        return False
    if rows == group.axes and not present:
        return True
    length = trip_count(reduction.loops)
    is_short = _at_most(length, _LONGEST_FUSED_ROW) or (length.constant is None and bool(rows))
    return is_short and trip_count(group.axes - rows) in (length, ONE)
