"""Issues a matrix instruction whose operands are in registers, from nothing but its lane layouts."""

import itertools

from tilewright.dispatch.ir import read
from tilewright.distribute.vectors import Evaluator, Lane
from tilewright.graph.scalar import literal
from tilewright.indexing.expression import ZERO, Index, as_index
from tilewright.indexing.layout import Digit, Layout, Level
from tilewright.targets.records import BLOCK_SIDE
from tilewright.thread.ir import Address, Value
from tilewright.tile.ir import Fragment, Mma, View

_BLOCKS_AT_ONCE = 4
_Corner = tuple[Index, Index]


def emit_lane_mma(lane: Lane, mma: Mma) -> None:
    instruction, layout = lane.target.matrix, mma.accumulator.layout
    assert instruction
    registers = lane.registers(mma.accumulator)
    count = Layout((instruction.row_digits, instruction.column_digits)).count(Level.REGISTER)
    corners = {first: layout.position(lane.subgroup, ZERO, first, ZERO) for first in range(0, len(registers), count)}
    starts = [list(dict.fromkeys(corner[side] for corner in corners.values())) for side in range(2)]
    load, layouts = _load_blocks if instruction.loads_blocks else _load_vectors, instruction.operands
    if isinstance(mma.left, Fragment):  # the depth then comes in the order of the columns of results
        steps = Digit(Level.REGISTER, instruction.depth // instruction.column_step)
        layouts = layouts[0], Layout((layouts[1].axes[0], (steps, *instruction.column_digits)))
    for register in () if mma.accumulates else registers:
        lane.builder.move(register, Evaluator(lane)(literal(0, register.dtype), next(lane.points(layout))))
    for depth in range(0, mma.depth, instruction.depth):
        held = []
        for side, (source, operand) in enumerate(zip((mma.left, mma.right), instruction.operands, strict=True)):
            if isinstance(source, Fragment):
                rows = _cut(lane.registers(source), len(starts[side]))
                values = [
                    x for row in rows for x in _cut(row, mma.depth // instruction.depth)[depth // instruction.depth]
                ]
            else:
                values = load(lane, source, layouts[side], [(x, as_index(depth)) for x in starts[side]])
            parts = _cut(values, len(starts[side]) * operand.count(Level.REGISTER))
            values = [lane.builder.compute("join", x[0].dtype, *x) if x[1:] else x[0] for x in parts]
            held.append(dict(zip(starts[side], _cut(values, len(starts[side])), strict=True)))
        for first, (row, column) in corners.items():
            left, right = held[0][row], held[1][column]
            lane.builder.call(
                "lane_mma",
                *(right + left if instruction.is_transposed else left + right),
                results=registers[first : first + count],
                instruction=instruction.name,
                dtype=mma.right.buffer.dtype,
            )


def _cut(values: list[Value], count: int) -> list[list[Value]]:
    """Into that many equal parts."""
    each = len(values) // count
    return [values[first : first + each] for first in range(0, len(values), each)]


def _offset(view: View, free: Index, depth: Index) -> Index:
    return view.start + view.layout.offset(*view.at(free, depth))


def _load_vectors(lane: Lane, view: View, operand: Layout, corners: list[_Corner]) -> list[Value]:
    evaluate, (free, depth) = Evaluator(lane), operand.coordinates
    loads = (read(view.buffer, _offset(view, corner[0] + free, corner[1] + depth)) for corner in corners)
    return [evaluate(load, point) for load, point in itertools.product(loads, lane.points(operand))]


def _load_blocks(lane: Lane, view: View, operand: Layout, corners: list[_Corner]) -> list[Value]:
    """Each register is a square. Eight lanes name its rows as they lie in memory, and the next eight the next one's."""
    within = [operand.position(ZERO, ZERO, register, ZERO) for register in range(operand.count(Level.REGISTER))]
    squares = [(corner[0] + free, corner[1] + depth) for corner in corners for free, depth in within]
    square, row = lane.lane // BLOCK_SIDE, lane.lane % BLOCK_SIDE
    values = [Value(view.buffer.dtype, operand.count(Level.ELEMENT)) for _ in squares]
    for first in range(0, len(squares), _BLOCKS_AT_ONCE):
        axes = zip(*squares[first : first + 3], strict=True)  # the fourth completes a parallelogram
        at = [a + (b - a) * (square % 2) + (c - a) * (square // 2) for a, b, c in axes]
        at[1 - view.minor_axis] += row
        address, results = Address(view.buffer, _offset(view, *at)), values[first : first + _BLOCKS_AT_ONCE]
        lane.builder.call("load_blocks", address, results=results, transposed=view.minor_axis == 0)
    return values
