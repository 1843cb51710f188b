"""Register and memory layouts against brute force."""

import itertools
import math
import random

import numpy as np
import pytest

from tilewright.indexing.expression import variable
from tilewright.indexing.layout import Digit, Layout, Level, PanelLayout, Swizzle
from tilewright.targets import SM_90A


def _positions(layout):
    """The coordinates of every element, as an array over [register, subgroup, lane, element, axis]."""
    counts = [layout.count(level) for level in (Level.SUBGROUP, Level.LANE, Level.ELEMENT)]
    subgroup, lane, element = symbols = list(map(variable, ("subgroup", "lane", "element"), counts))
    points = dict(zip(symbols, np.indices(counts), strict=True))
    positions = (layout.position(subgroup, lane, n, element) for n in range(layout.count(Level.REGISTER)))
    return np.array([np.stack([np.broadcast_to(x.evaluate(points), counts) for x in at], -1) for at in positions])


def _assert_covers_once(layout, shape):
    assert layout.shape == shape
    assert sorted(map(tuple, _positions(layout).reshape(-1, 2).tolist())) == list(np.ndindex(shape))


@pytest.mark.parametrize("seed", range(30))
def test_a_blocked_layout_holds_each_element_once(seed):
    generator = random.Random(seed)
    subgroups, lanes, repeats = (tuple(generator.choices([1, 2, 3, 5], k=2)) for _ in range(3))
    vector = generator.choice([(1, 1), (1, 4), (3, 1), (1, 7)])
    tile = tuple(map(math.prod, zip(subgroups, lanes, repeats, vector, strict=True)))
    _assert_covers_once(Layout.blocked(tile, subgroups, lanes, vector), tile)


def test_neighbouring_lanes_continue_a_vector():
    first_row = _positions(Layout.blocked((4, 32), (1, 1), (4, 8), (1, 4)))[0, 0, :8]
    assert first_row.reshape(-1, 2).tolist() == [[0, column] for column in range(32)]


def test_digits_say_where_an_element_lives():
    rows, columns = (Digit(Level.REGISTER, 2), Digit(Level.LANE, 8, 4)), (Digit(Level.LANE, 4), Digit(Level.ELEMENT, 2))
    assert _positions(Layout((rows, columns)))[1, 0, 6].tolist() == [[9, 4], [9, 5]]


@pytest.mark.parametrize(("teams", "tile"), [((1, 1), (64, 8)), ((2, 1), (128, 56)), ((1, 2), (64, 176))])
def test_accumulators_cover_their_tile(teams, tile):
    _assert_covers_once(SM_90A.matrix.accumulator_layout(teams, tile), (teams[0] * tile[0], teams[1] * tile[1]))


@pytest.mark.parametrize(("row_bytes", "element_bytes"), list(itertools.product([32, 64, 128], [2, 4])))
def test_a_swizzle_is_the_hardware_one(row_bytes, element_bytes):
    """Bits 4 and up of an address are flipped by bits 7 and up."""
    swizzle = Swizzle(*(count // element_bytes for count in (row_bytes, 16, 128)))
    offset = variable("offset", 24 * swizzle.row_width)
    offsets = np.arange(24 * swizzle.row_width)
    addresses = offsets * element_bytes
    expected = addresses ^ (addresses >> 7 & row_bytes // 16 - 1) << 4
    swizzled = swizzle.apply(offset).evaluate({offset: offsets}) * element_bytes
    np.testing.assert_array_equal(swizzled, expected)
    banks = swizzled[:: swizzle.row_width][:8] // 16 % 8
    assert len(set(banks)) == 8, "eight rows of one column share banks"


@pytest.mark.parametrize("seed", range(30))
def test_panels_give_each_element_its_own_place(seed):
    generator = random.Random(seed)
    width = generator.choice([3, 12, 16, 32, 64])
    swizzle = Swizzle(width, 8, 64) if width >= 16 and generator.random() < 0.7 else None
    layout = PanelLayout(generator.choice([1, 7, 24, 56]), generator.choice([5, 16, 56, 112, 176]), width, swizzle)
    major, minor = variable("major", layout.major), variable("minor", layout.minor)
    rows, columns = np.indices((layout.major, layout.minor))
    offsets = layout.offset(major, minor).evaluate({major: rows, minor: columns})
    assert len(np.unique(offsets)) == rows.size
    assert 0 <= offsets.min() <= offsets.max() < layout.size
    np.testing.assert_array_equal(offsets // width, columns // width * layout.major + rows)
