"""Matrix instructions whose operands are in registers: which element each lane holds, by the vendors' manuals."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import Array

_Places = Callable[[Array, Array], tuple[Array, Array]]  # from a lane and the number of an element in it


class _Instruction(NamedTuple):
    """`d[m, n] += a[m, k] * b[k, n]`."""

    shape: tuple[int, int, int]
    counts: tuple[int, int, int]  # of a lane's elements of a, b and d
    a: _Places
    b: _Places
    d: _Places


_INSTRUCTIONS = {
    "mma.m16n8k16": _Instruction(
        (16, 8, 16),
        (8, 4, 4),
        lambda lane, i: ((lane >> 2) + 8 * np.isin(i, (2, 3, 6, 7)), lane % 4 * 2 + (i & 1) + 8 * (i >= 4)),
        lambda lane, i: (lane % 4 * 2 + (i & 1) + 8 * (i >= 2), lane >> 2),
        lambda lane, i: ((lane >> 2) + 8 * (i >= 2), lane % 4 * 2 + (i & 1)),
    ),
    "mfma.16x16x16.twice": _Instruction(
        (16, 16, 32),
        (8, 8, 4),
        lambda lane, i: (lane % 16, i // 4 * 16 + lane // 16 * 4 + i % 4),
        lambda lane, i: (i // 4 * 16 + lane // 16 * 4 + i % 4, lane % 16),
        lambda lane, i: (lane // 16 * 4 + i, lane % 16),
    ),
    "mfma.16x16x32": _Instruction(
        (16, 16, 32),
        (8, 8, 4),
        lambda lane, i: (lane % 16, lane // 16 * 8 + i),
        lambda lane, i: (lane // 16 * 8 + i, lane % 16),
        lambda lane, i: (lane // 16 * 4 + i, lane % 16),
    ),
    "wmma.rdna3": _Instruction(
        (16, 16, 16),
        (16, 16, 8),
        lambda lane, i: (lane % 16, i),
        lambda lane, i: (i, lane % 16),
        lambda lane, i: (2 * i + lane // 16, lane % 16),
    ),
    "wmma.rdna4": _Instruction(
        (16, 16, 16),
        (8, 8, 8),
        lambda lane, i: (lane % 16, i // 4 * 8 + lane // 16 * 4 + i % 4),
        lambda lane, i: (i // 4 * 8 + lane // 16 * 4 + i % 4, lane % 16),
        lambda lane, i: (lane // 16 * 8 + i, lane % 16),
    ),
}


@functools.cache
def _places(name: str, lanes: int) -> list[tuple[Array, ...]]:
    instruction, lane = _INSTRUCTIONS[name], np.arange(lanes)[:, None]
    sides = zip((instruction.a, instruction.b, instruction.d), instruction.counts, strict=True)
    return [tuple(np.broadcast_arrays(*places(lane, np.arange(count)))) for places, count in sides]


def multiply(name: str, registers: Array) -> Array:
    """From each lane's elements of a and then b, to its elements of their product."""
    (rows, columns, depth), (count, *_) = _INSTRUCTIONS[name][:2]
    a, b = np.empty((rows, depth), np.float32), np.empty((depth, columns), np.float32)
    in_a, in_b, in_d = _places(name, len(registers))
    a[in_a], b[in_b] = registers[:, :count], registers[:, count:]
    return np.asarray((a @ b)[in_d])


def block_registers(rows: Array, transposed: bool) -> Array:
    """Lanes `8 * n` to `8 * n + 7` have named the rows of square `n`. Four lanes in turn get a row, or a column."""
    squares = rows.reshape(4, 8, 8)
    return (squares.swapaxes(1, 2) if transposed else squares).reshape(4, 32, 2)
