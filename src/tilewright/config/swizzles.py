"""Chooses the swizzle of an operand's tile: the one with which the matrix instruction's reads conflict least.

`xor_shuffle<row_width, access_width>` cuts the flat tile into rows, and each row into pieces of `access_width`.
Piece `p` of row `r` is kept at `p xor r % pieces`. With one piece to a row, nothing moves.
"""

import dataclasses
import functools
from statistics import fmean

import numpy as np

from tilewright.config.lowering import Pair
from tilewright.dtypes import DType
from tilewright.indexing.expression import ZERO, variable
from tilewright.indexing.layout import Level, PanelLayout, Swizzle
from tilewright.targets import Target
from tilewright.targets.records import BLOCK_SIDE

_MOST_PIECES = 32


def shuffled(layout: PanelLayout, widths: Pair) -> PanelLayout:
    row_width, access_width = widths
    return dataclasses.replace(layout, swizzle=Swizzle(row_width, access_width, row_width))


def shuffle_problem(layout: PanelLayout, widths: Pair, vector: int) -> str | None:
    row_width, access_width = widths
    if (
        access_width < 1
        or access_width % vector
        or row_width % access_width
        or (row_width // access_width).bit_count() != 1
    ):
        return f"xor_shuffle<{row_width}, {access_width}> must have 2^n pieces, each a multiple of {vector} elements"
    if row_width < 1 or layout.size % row_width:
        return f"a tile of {layout.size} elements cannot be cut into rows of {row_width}"
    return None


@functools.lru_cache(maxsize=1024)
def best_shuffle(target: Target, side: int, dtype: DType, layout: PanelLayout, minor_axis: int) -> Pair:
    """Of equals, the one with the shortest period, which takes the fewest addresses."""
    vector = target.vector_bytes // dtype.bytes
    choices = [(vector << bits, vector) for bits in range(_MOST_PIECES.bit_length())]
    legal = (widths for widths in choices if not shuffle_problem(layout, widths, vector))
    return min(legal, key=lambda widths: read_conflicts(target, side, dtype, shuffled(layout, widths), minor_axis))


def read_conflicts(target: Target, side: int, dtype: DType, layout: PanelLayout, minor_axis: int) -> float:
    """The mean for one phase, as a subgroup reads its first instructions' worth of the left (0) or the right tile."""
    matrix, banks, lane = target.matrix, target.banks, variable("lane", target.lanes)
    assert matrix
    assert banks
    if matrix.loads_blocks or not matrix.operands:
        (major, minor), width, across = (lane % BLOCK_SIDE, ZERO), BLOCK_SIDE, BLOCK_SIDE
    else:
        operand, vector = matrix.operands[side], target.vector_bytes // dtype.bytes
        free, depth = operand.position(ZERO, lane, 0, ZERO)
        major, minor = (free, depth) if minor_axis else (depth, free)
        width, across = min(vector, operand.count(Level.ELEMENT)) if minor_axis else 1, operand.shape[minor_axis]
    lanes = {lane: np.arange(target.lanes)}
    offsets = (layout.offset(major, minor + start).evaluate(lanes) for start in range(0, layout.panel_width, across))
    return fmean(banks.conflicts((offset * dtype.bytes).tolist(), width * dtype.bytes) for offset in offsets)
