"""The bank model, and the swizzles that it chooses."""

import numpy as np
import pytest

from tilewright.config.swizzles import best_shuffle, read_conflicts, shuffled
from tilewright.dtypes import DType
from tilewright.indexing.expression import variable
from tilewright.indexing.layout import PanelLayout, Swizzle
from tilewright.targets import TARGETS


def _swizzled(offsets, row_width):
    offset = variable("offset", 1 << 20)
    return Swizzle(row_width, 8, row_width).apply(offset).evaluate({offset: offsets})


def test_xor_shuffle_moves_pieces_within_their_row():
    assert _swizzled(np.array([0, 64, 72, 130, 511, 512]), 64).tolist() == [0, 72, 64, 146, 455, 512]


@pytest.mark.parametrize(
    ("rows", "depth", "steps", "expected"), [(16, 32, 4, [7, 0, 1]), (16, 32, 1, [1, 1, 0]), (32, 16, 2, [3, 0, 1])]
)
def test_it_gives_the_conflicts_that_iree_reports_for_gfx950(rows, depth, steps, expected):
    """With no swizzle, with xor_shuffle<128, 8> and with <64, 8>, from IREE's pull request 23932."""
    banks, lane = TARGETS["gfx950"].banks, np.arange(64)
    reads = [lane % rows * steps * depth + step * depth + lane // rows * 8 for step in range(steps)]
    found = [np.mean([banks.conflicts(2 * _swizzled(x, width), 16) for x in reads]) for width in (8, 128, 64)]
    assert found == expected


@pytest.mark.parametrize("name", ["sm_80", "gfx942", "gfx950", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("depth", [32, 64])
def test_the_chosen_swizzle_removes_all_conflicts(name, depth):
    operand, plain = (TARGETS[name], 0, DType.BFLOAT16), PanelLayout(128, depth, depth)
    assert read_conflicts(*operand, plain, 1) >= 1
    assert read_conflicts(*operand, shuffled(plain, best_shuffle(*operand, plain, 1)), 1) == 0
