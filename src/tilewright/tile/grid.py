"""Spreads tiles over workgroups, and so generates each kernel's workgroup count.

Tiles are numbered in one dimension however many loops they come from, and each workgroup strides over the numbers.
So no limit on a grid's y or z can be met, and a persistent kernel is just one with a low limit on the count.
"""

from collections.abc import Sequence

from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, minimum, variable
from tilewright.indexing.maps import trip_count, unflatten
from tilewright.tile.ir import Block, Let, Loop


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


def share_of(steps: Index, split: Symbol | None) -> tuple[Index, Index]:
    """The steps that one split takes. Shares differ by at most one, so any count divides any extent."""
    if split is None:
        return ZERO, steps
    each, extra = steps // split.extent, steps % split.extent
    return split * each + minimum(split, extra), (split + 1) * each + minimum(split + 1, extra)
