"""Issues the matrix instruction, which reads both operands from staged memory through descriptors.

A descriptor counts in units of 16 bytes: bits 0-13 hold the address, 16-29 the distance between panels (used only when
the free axis is the contiguous one), 32-45 the distance between groups of eight rows, and 62-63 the swizzle.
"""

from tilewright.buffers import Buffer
from tilewright.distribute.vectors import Lane
from tilewright.indexing.expression import ZERO, Index, as_index
from tilewright.indexing.layout import Level
from tilewright.thread.ir import STAGED_BASE
from tilewright.tile.ir import Mma, View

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

    lane.builder.call("mma_fence", results=registers)
    for depth in range(0, mma.depth, instruction.depth):
        for first in range(0, len(registers), per_block):
            row, column = layout.position(first_of_team, ZERO, first, ZERO)
            left, right = (
                _descriptor(view, at, depth, placement) for view, at in ((mma.left, row), (mma.right, column))
            )
            lane.builder.call(
                "mma",
                left[0],
                right[0],
                results=registers[first : first + per_block],
                high_words=(left[1], right[1]),
                transposed=(mma.left.minor_axis == 0, mma.right.minor_axis == 0),
                columns=columns,
                dtype=mma.left.buffer.dtype,
            )


def _descriptor(view: View, free: Index, depth: int, placement: dict[Buffer, int]) -> tuple[Index, int]:
    """The low and the high word."""
    layout, size = view.layout, view.buffer.dtype.bytes
    row_bytes = layout.panel_width * size
    offset = layout.unswizzled(*((free, as_index(depth)) if view.minor_axis else (as_index(depth), free)))
    address = STAGED_BASE + (placement[view.buffer] + (view.start + offset) * size) // _UNIT_BYTES
    between_panels = 1 if view.minor_axis else layout.major * row_bytes // _UNIT_BYTES
    return address + (between_panels << 16), 8 * row_bytes // _UNIT_BYTES | _SWIZZLE_CODES[row_bytes] << 30
