"""Moves a block's global loads together, so that all are in flight before the first is awaited.

    a = load x[i]             j = i + 1
    b = a * a                 a = load x[i]
    j = i + 1         ->      c = load x[j]
    c = load x[j]             b = a * a

A load joins the group before it, and the arithmetic that it needs goes above that whole group. It stays where it is,
and starts a new group, if it needs more than arithmetic, or if the group has used up its registers. Every operation is
passed by the loads of one group only, so that limit also bounds how many more loaded values are live anywhere.

One relation decides all moves: two operations keep their order if either writes what the other touches. Global memory
is one such thing, as buffers may alias, and an intrinsic writes it, as it may be a barrier. A loop or a branch touches
all that its blocks do.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from tilewright.buffers import Space
from tilewright.thread import ir
from tilewright.thread.ir import Block, Kernel, Operation

GROUP_REGISTERS = 32
_REGISTER_BYTES = 4


class _Step(NamedTuple):
    operation: Operation
    reads: set[object]
    writes: set[object]


def group_loads(kernel: Kernel, registers: int = GROUP_REGISTERS) -> Kernel:
    return dataclasses.replace(kernel, body=_grouped(kernel.body, registers))


def _grouped(block: Block, registers: int) -> Block:
    settled: list[_Step] = []
    group: list[_Step] = []
    gap: list[_Step] = []  # what has come since the group
    used = 0
    for operation in block:
        step = _step(_with_grouped_blocks(operation, registers))
        if not isinstance(operation, ir.Load) or operation.buffer.space is not Space.GLOBAL:
            gap.append(step)
            continue
        wanted = -(-operation.result.width * operation.result.dtype.bytes // _REGISTER_BYTES)
        needed, passed = _cut(gap, [step])
        if not group or used + wanted > registers or not all(map(_is_arithmetic, needed)):
            settled, group, gap, used = [*settled, *group, *gap], [], [], 0
        elif _cut(group, [*needed, step])[0]:  # it must await a load of the group, but need not await the gap
            settled, group, gap = [*settled, *group, *needed], [], passed
        else:
            settled, gap = [*settled, *needed], passed
        group.append(step)
        used += wanted
    return tuple(step.operation for step in (*settled, *group, *gap))


def _with_grouped_blocks(operation: Operation, registers: int) -> Operation:
    match operation:
        case ir.For():
            return dataclasses.replace(operation, body=_grouped(operation.body, registers))
        case ir.If(condition, body, otherwise):
            return ir.If(condition, _grouped(body, registers), _grouped(otherwise, registers))
    return operation


def _step(operation: Operation) -> _Step:
    reads: set[object] = set()
    writes: set[object] = set()
    for x in ir.operations([operation]):
        reads.update(ir.values_read(x), *(index.symbols for index in ir.indices_of(x)))
        writes.update(ir.values_written(x))
        match x:
            case ir.Let() | ir.For():
                writes.add(x.variable)
            case ir.Load():
                reads.add(x.buffer.space)
            case ir.Store():
                writes.add(x.buffer.space)
            case ir.Intrinsic():
                writes.update(Space)
    return _Step(operation, reads, writes)


def _is_arithmetic(step: _Step) -> bool:
    return isinstance(step.operation, ir.Constant | ir.IndexOf | ir.Test | ir.Compute | ir.Extract | ir.Let)


def _cut(earlier: list[_Step], later: Iterable[_Step]) -> tuple[list[_Step], list[_Step]]:
    """Those of the `earlier` steps that must stay before the `later` ones, and the rest."""
    reads: set[object] = set()
    writes: set[object] = set()

    def keep(step: _Step) -> None:
        reads.update(step.reads)
        writes.update(step.writes)

    for step in later:
        keep(step)
    needed, passed = [], []
    for step in reversed(earlier):
        if reads.isdisjoint(step.writes) and writes.isdisjoint(step.writes) and writes.isdisjoint(step.reads):
            passed.append(step)
        else:
            needed.append(step)
            keep(step)
    return needed[::-1], passed[::-1]
