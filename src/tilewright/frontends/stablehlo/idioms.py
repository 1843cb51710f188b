"""Puts a softmax back together, so that attention is fused as it is from any other front end.

e = exponential(x - broadcast(reduce(maximum, x)))
y = e / broadcast(reduce(add, e))                      ->    y = softmax(x)
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from tilewright.frontends.stablehlo.blocks import Block, Operation

Makers = Mapping[int, Operation]
_BROADCASTS = "broadcast_in_dim", "dynamic_broadcast_in_dim"


def _made_by(makers: Makers, value: int, *names: str) -> Operation | None:
    return op if (op := makers.get(value)) and op.name in names else None


def _is_everywhere(makers: Makers, value: int, number: float) -> bool:
    while op := _made_by(makers, value, *_BROADCASTS):
        value = op.operands[0]
    return bool((op := _made_by(makers, value, "constant")) and op.attributes["value"].tolist() == [number])


def _row_reduction(makers: Makers, value: int, combiner: str, identity: float) -> tuple[int, int] | None:
    """The operand and the axis, if `value` repeats a reduction along the one axis that it reduced."""
    if not (op := _made_by(makers, value, *_BROADCASTS)):
        return None
    rank, dtype = len(op.results[value].shape), op.results[value].dtype
    axes = list(range(rank))
    while op := _made_by(makers, value, *_BROADCASTS, "convert", "maximum"):
        if op.name == "maximum" and not _is_everywhere(makers, op.operands[0], -math.inf):
            return None
        if op.name == "convert" and op.results[value].dtype is not dtype:
            return None
        axes = [axes[axis] for axis in op.attributes.get("broadcast_dimensions", range(len(axes)))]
        value = op.operands[op.name == "maximum"]
    if not (op := _made_by(makers, value, "reduce")) or not _is_everywhere(makers, op.operands[1], identity):
        return None
    (region,), reduced = op.regions, op.attributes["dimensions"]
    steps = [(x.name, x.operands, tuple(x.results)) for x in region.operations]
    if steps != [(combiner, tuple(region.arguments), region.results)] or len(axes) != rank - 1:
        return None
    return (
        (op.operands[0], reduced[0])
        if len(reduced) == 1 and axes == [a for a in range(rank) if a not in reduced]
        else None
    )


def _as_softmax(op: Operation, makers: Makers, uses: Counter[int]) -> Operation | None:
    """A gradient needs the exponentials themselves, and then nothing is gained."""
    if (
        op.name != "divide"
        or not (weights := _made_by(makers, op.operands[0], "exponential"))
        or uses[op.operands[0]] != 2
    ):
        return None
    total, shifted = _row_reduction(makers, op.operands[1], "add", 0), _made_by(makers, weights.operands[0], "subtract")
    if not total or not shifted or weights.results[op.operands[0]].parts != 1:
        return None
    (summed, axis), (x, peak) = total, shifted.operands
    if (widened := _made_by(makers, summed, "convert")) and widened.results[summed].dtype is weights.results[
        op.operands[0]
    ].dtype.computed:
        summed = widened.operands[0]
    if summed != op.operands[0] or _row_reduction(makers, peak, "maximum", -math.inf) != (x, axis):
        return None
    return replace(op, name="tilewright.softmax", operands=(x,), attributes={"axis": axis})


def with_softmaxes(block: Block, outer: Makers) -> Block:
    makers, uses = {**outer, **{value: op for op in block.operations for value in op.results}}, Counter(block.reads)

    def rewritten(op: Operation) -> Operation:
        if op.name in ("while", "case", "if"):
            return replace(op, regions=tuple(with_softmaxes(region, makers) for region in op.regions))
        return _as_softmax(op, makers, uses) or op

    return replace(block, operations=tuple(map(rewritten, block.operations)))
