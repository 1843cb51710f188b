"""Spreads tiles over workgroups, and so generates each kernel's workgroup count.

Tiles are numbered in one dimension however many loops they come from, and each workgroup strides over the numbers.
So no limit on a grid's y or z can be met, and a persistent kernel is just one with a low limit on the count.
"""

from collections.abc import Sequence

from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, maximum, minimum, variable
from tilewright.indexing.maps import trip_count, unflatten
from tilewright.tile.ir import Block, Let, Loop

_BAND = 8  # column tiles


def workgroup_number(loops: Sequence[Symbol], limit: int, cluster: int = 1) -> Symbol:
    """A cluster takes one iteration of `loops` at a time."""
    return variable("workgroup", minimum(trip_count(loops), limit // cluster) * cluster)


def over_tiles(loops: Sequence[Symbol], number: Symbol, body: Block, cluster: int = 1) -> Block:
    count = trip_count(loops)
    if number.extent is count * cluster:
        return (*bind(loops, number // cluster), *body)
    tile = variable("tile", count)
    return (Loop(tile, count, (*bind(loops, tile), *body), number // cluster, number.extent // cluster),)


def bind(loops: Sequence[Symbol], flat: Index) -> Block:
    return tuple(Let(loop, ZERO if loop.extent is ONE else value) for loop, value in unflatten(loops, flat).items())


def in_bands(place: Index, rows: Index, columns: Index) -> tuple[Index, Index]:
    """The row and column of a tile. In narrow bands, the tiles in flight share their operands in cache."""
    width = _BAND
    if count := columns.constant:
        width = -(-count // max(1, round(count / _BAND)))
    band, within = place // (rows * width), place % (rows * width)
    if (last_width := columns % width) is ZERO:
        return within // width, band * width + within % width
    is_last = minimum(maximum(band - columns // width + 1, 0), 1)
    row = within // width + is_last * (within // last_width - within // width)
    return row, band * width + within % width + is_last * (within % last_width - within % width)


def share_of(steps: Index, split: Symbol | None) -> tuple[Index, Index]:
    """The steps that one split takes. Shares differ by at most one, so any count divides any extent."""
    if split is None:
        return ZERO, steps
    each, extra = steps // split.extent, steps % split.extent
    return split * each + minimum(split, extra), (split + 1) * each + minimum(split + 1, extra)
