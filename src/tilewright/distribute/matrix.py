"""Issues the matrix instruction, which reads staged memory through descriptors. Its left operand may be in registers.

A descriptor counts in units of 16 bytes: bits 0-13 hold the address, 16-29 the distance between panels (used only when
the free axis is the contiguous one), 32-45 the distance between groups of eight rows, and 62-63 the swizzle. The
swizzle acts on whole addresses, so an operand may start at any row of a tile: a filter tap is only another start.
"""

import itertools

from tilewright.buffers import Buffer
from tilewright.distribute.vectors import Lane
from tilewright.indexing.expression import ZERO, Index, as_index
from tilewright.indexing.layout import Level
from tilewright.thread.ir import STAGED_BASE
from tilewright.tile.ir import Fragment, Mma, View

_UNIT_BYTES = 16
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


def emit_mma(lane: Lane, mma: Mma, placement: dict[Buffer, int]) -> None:
    instruction, layout = lane.target.matrix, mma.accumulator.layout
    assert instruction
    registers = lane.registers(mma.accumulator)
    row_blocks = next(digit.radix for digit in layout.axes[0] if digit.level is Level.REGISTER)
    per_block = len(registers) // row_blocks
    first_of_team = lane.subgroup // instruction.subgroups * instruction.subgroups
    columns = per_block * layout.count(Level.ELEMENT) * instruction.subgroups * lane.target.lanes // instruction.rows

    column = layout.position(first_of_team, ZERO, 0, ZERO)[1]
    # One instruction spans several panels only if they are evenly spaced, which the taps of a strided filter are not.
    width = columns if _panel_distance(mma.right, column, columns) is not None else mma.right.layout.panel_width
    per_instruction = per_block * width // columns

    held = lane.registers(mma.left) if isinstance(mma.left, Fragment) else []
    lane.builder.call("mma_fence", results=registers * mma.accumulates + held)
    for depth in range(0, mma.depth, instruction.depth):
        for first in range(0, len(registers), per_instruction):
            row, column = layout.position(first_of_team, ZERO, first, ZERO)
            views = [(mma.right, column, width)]
            if isinstance(mma.left, View):
                views.insert(0, (mma.left, row, instruction.rows))
            low_words, high_words = zip(*(_descriptor(*view, depth, placement) for view in views), strict=True)
            # An accumulator's layout is also that of a left operand.
            left = held[len(held) * depth // mma.depth :][: len(held) * instruction.depth // mma.depth]
            lane.builder.call(
                "mma_from_registers" if held else "mma",
                *left,
                *low_words,
                results=registers[first : first + per_instruction],
                high_words=high_words,
                transposed=tuple(view.minor_axis == 0 for view, *_ in views),
                columns=width,
                dtype=mma.right.buffer.dtype,
                accumulates=mma.accumulates or depth > 0,
            )


def _units(view: View, free: Index, depth: int) -> Index:
    return view.layout.unswizzled(*view.at(free, as_index(depth))) * view.buffer.dtype.bytes // _UNIT_BYTES


def _panel_distance(view: View, free: Index, count: int) -> int | None:
    """Between the panels of `count` rows or columns from `free` on, or None if it varies."""
    starts = [] if view.minor_axis else [_units(view, free + n, 0) for n in range(0, count, view.layout.panel_width)]
    distance, *others = {(after - before).constant for before, after in itertools.pairwise(starts)} or {1}
    return None if others or distance is None or distance < 0 else distance


def _descriptor(view: View, free: Index, count: int, depth: int, placement: dict[Buffer, int]) -> tuple[Index, int]:
    """The low and the high word."""
    size, first = view.buffer.dtype.bytes, _units(view, free, depth)
    between_panels = _panel_distance(view, free, count)
    between_groups = (
        (_units(view, free + 8, depth) if view.minor_axis else _units(view, free, depth + 8)) - first
    ).constant
    assert between_panels is not None
    assert between_groups
    address = STAGED_BASE + (placement[view.buffer] + view.start * size) // _UNIT_BYTES + first
    return address + (between_panels << 16), between_groups | _SWIZZLE_CODES[view.layout.panel_width * size] << 30
