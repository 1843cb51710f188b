"""Merges calls into dispatches with several results.

A call joins the one that made its operand, or else one that reads the same tensor, so that memory is read once. Tiny
elementwise calls that are left then join each other, which saves only launches. Partners are looked for among the last
few calls: that keeps the pass linear, and tensors from living much longer than they did.
"""

import dataclasses
from collections.abc import Callable

from tilewright.dispatch.ir import Call, count_users
from tilewright.dispatch.joining import absorb, join
from tilewright.graph.ir import Graph
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

_WINDOW, _OUTPUT_WINDOW, _MOST_TRIES = 48, 512, 8
_TINY = 4096  # iterations

Affinity = Callable[[Call, Call], int]  # 0 for calls that should stay apart


def merge_calls(calls: list[Call], graph: Graph, target: Target) -> list[Call]:
    for affinity in _sharing, _both_tiny:
        calls = _Merger(calls, graph, target, affinity).merged()
    return calls


def _sharing(first: Call, second: Call) -> int:
    return 2 if first.writes & second.reads else int(bool(first.reads & second.reads))


def _both_tiny(first: Call, second: Call) -> int:
    count = trip_count(second.dispatch.loops)
    is_alike = count.is_below(_TINY + 1) and trip_count(first.dispatch.loops) is count
    return int(is_alike and not any(value.depth for call in (first, second) for value in call.dispatch.values))


class _Merger:
    def __init__(self, calls: list[Call], graph: Graph, target: Target, affinity: Affinity) -> None:
        self.calls, self.target, self.affinity = calls, target, affinity
        self.outputs = set(graph.outputs.values())
        self.users = count_users(calls, self.outputs)
        self.overwritten = {graph.outputs[name]: tensor for name, tensor in graph.overwrites.items()}
        self.done: list[Call] = []

    def merged(self) -> list[Call]:
        for call in self.calls:
            self.done.append(call)
            position: int | None = len(self.done) - 1
            while position:
                position = self._merge_backwards(position)
        return self.done

    def _merge_backwards(self, position: int) -> int | None:
        """Where the call has ended up, if it has joined an earlier one."""
        second = self.done[position]
        # An output has its memory from the start, so computing it early costs nothing.
        is_last_step = second.writes <= self.outputs and not second.dispatch.contraction
        earliest = max(0, position - (_OUTPUT_WINDOW if is_last_step else _WINDOW))
        affinities = {x: self.affinity(self.done[x], second) for x in range(earliest, position)}
        for start in sorted(filter(affinities.get, affinities), key=lambda x: (-affinities[x], -x))[:_MOST_TRIES]:
            first, between = self.done[start], self.done[start + 1 : position]
            before = _needed_by(second, between)
            if not any(call.reads & first.writes for call in before) and (both := self._joined(first, second)):
                self.done[start : position + 1] = [*before, both, *(call for call in between if call not in before)]
                return start + len(before)
        return None

    def _joined(self, first: Call, second: Call) -> Call | None:
        second = second.with_buffers_of(first)
        passed = first.writes & second.reads
        unwanted = frozenset(x for x, tensor in first.arguments.items() if tensor in passed and self.users[tensor] == 2)
        dispatch = join(first.dispatch, second.dispatch, unwanted, self.target)
        if not dispatch and not (dispatch := absorb(first.dispatch, second.dispatch) if unwanted else None):
            return None
        keeps_name = first.dispatch.contraction or first.dispatch.written - unwanted
        both = dataclasses.replace(first.merged(second, dispatch), name=first.name if keeps_name else second.name)
        if dispatch.rows != dispatch.loops and any(self.overwritten.get(x) in both.reads for x in both.writes):
            return None  # it could no longer work in place
        self.users.subtract(set(first.arguments.values()) & set(second.arguments.values()))
        return both


def _needed_by(call: Call, earlier: list[Call]) -> list[Call]:
    """Those that it depends on, in their order."""
    wanted, needed = set(call.reads), []
    for other in reversed(earlier):
        if not wanted.isdisjoint(other.writes):
            needed.append(other)
            wanted |= other.reads
    return needed[::-1]
