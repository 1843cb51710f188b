"""IREE's rules for splitting a reduction, with its two parameter sets. They look at loop extents alone.

A rule gives a tile for each reduction loop, and the loop is cut into `extent / tile` shares. A weight gradient that
sums over (12, 235, 363) may have at most 64 shares: all 12 images are separated, which leaves 64 // 12 = 5 for the
rows, so the tiles are (1, 47, 363) and there are 60 shares.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewright.dispatch.ir import Contraction, Dispatch
from tilewright.graph import scalar
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.expression import Symbol
from tilewright.indexing.loops import Loops

PARAMETER_SETS = "high-parallelism", "low-parallelism"

Tiles: TypeAlias = tuple[int, ...]

_LARGEST_TILE = 32768
_TARGET_TILE = 1024
_FALLBACK_LIMIT = 8
_ANY = math.inf


class _Row(NamedTuple):
    """Applies when both counts are in their ranges, ends included."""

    results: tuple[float, float]
    terms: tuple[float, float]
    limits: tuple[int, int]  # on the number of shares, for each parameter set


# The first row that applies counts.
_CONVOLUTION_LIMITS = (
    _Row((0, 1023), (0, _ANY), (2048, 2048)),
    _Row((0, 16383), (0, _ANY), (128, 128)),
    _Row((0, 65535), (0, 49_999), (16, 8)),
    _Row((0, 65535), (0, 199_999), (32, 16)),
    _Row((0, 65535), (0, 299_999), (64, 16)),
    _Row((0, 65535), (0, _ANY), (64, 64)),
    _Row((0, 262143), (0, 199_999), (16, 16)),
    _Row((0, 262143), (0, 799_999), (16, 32)),
    _Row((0, 262143), (0, _ANY), (64, 64)),
    _Row((1048576, _ANY), (200_000, _ANY), (16, 16)),
)
_PRODUCT_LIMITS = (
    _Row((0, 256), (0, _ANY), (2048, 2048)),
    _Row((0, _ANY), (10_000_001, _ANY), (2048, 2048)),
    _Row((0, 4096), (0, _ANY), (128, 128)),
    _Row((0, 16384), (0, 49_999), (64, 8)),
    _Row((0, 16384), (0, 1_000_000), (64, 64)),
    _Row((0, 16384), (0, _ANY), (128, 128)),
    _Row((0, _ANY), (1_000_001, _ANY), (128, 8)),
    _Row((0, 65536), (0, 149_999), (32, 8)),
    _Row((0, 65536), (0, _ANY), (32, 32)),
    _Row((0, 262144), (0, _ANY), (16, 16)),
    _Row((0, 810_000), (100_000, _ANY), (16, 16)),
)


@dataclass(frozen=True)
class OuterReduction:
    """Its outermost loop is one of the reduction's."""

    extents: Tiles


@dataclass(frozen=True)
class Convolution:
    """Roles are those of the loop nest: in a weight gradient, taps are the image and input channels the batch."""

    extents: Tiles
    output_channels: int
    batch: int
    image: int
    groups: int
    batch_first: bool  # in the result


@dataclass(frozen=True)
class Product:
    extents: Tiles
    batch: int
    rows: int
    columns: int


@dataclass(frozen=True)
class ArgumentSearch:
    """Argmax or argmin."""

    extents: tuple[int]


LoopNest: TypeAlias = OuterReduction | Convolution | Product | ArgumentSearch


def reduction_tiles(nest: LoopNest, parameter_set: str) -> Tiles | None:
    """A tile for each of `nest.extents`, or None if the rule declines."""
    match nest:
        case OuterReduction():
            return _outer_tiles(nest.extents)
        case Convolution():
            return _convolution_tiles(nest, parameter_set)
        case Product():
            return _product_tiles(nest, parameter_set)
        case ArgumentSearch((extent,)):
            return (_least_divisor(extent, _TARGET_TILE) or extent,) if extent >= _TARGET_TILE else None
    raise AssertionError(nest)


def _least_divisor(extent: int, least: int) -> int | None:
    return next((tile for tile in range(least, min(extent, _LARGEST_TILE) + 1) if extent % tile == 0), None)


def _outer_tiles(extents: Tiles) -> Tiles | None:
    if (terms := math.prod(extents)) < _TARGET_TILE:
        return None
    goal = min(_TARGET_TILE, math.ceil(math.sqrt(terms)))
    tiles: Tiles = ()
    for extent in reversed(extents):
        tiles = (_least_divisor(extent, math.ceil(goal / math.prod(tiles))) or extent, *tiles)
    return tiles


def _convolution_tiles(nest: Convolution, parameter_set: str) -> Tiles | None:
    terms, results = math.prod(nest.extents), nest.output_channels * nest.batch * nest.image * nest.groups
    plane = nest.output_channels * (nest.image if nest.batch_first else nest.batch)
    is_short = terms < 8192 and int(terms / math.sqrt(plane)) <= 64
    if plane >= 640_000 or is_short or (results >= 2**21 and terms < 50_000):
        return None
    order = slice(None, None, -1 if nest.batch_first else 1)
    tiles = _limited_tiles(nest.extents[order], results, _CONVOLUTION_LIMITS, parameter_set)
    return tiles and tiles[order]


def _product_tiles(nest: Product, parameter_set: str) -> Tiles | None:
    terms, results = math.prod(nest.extents), nest.batch * nest.rows * nest.columns
    is_short = terms < 18_000 and terms / math.sqrt(nest.rows * nest.columns) / nest.batch < 48
    if results > 2**23 or is_short or (2**20 <= results < 1_536_000 and terms < 200_000):
        return None
    return _limited_tiles(nest.extents, results, _PRODUCT_LIMITS, parameter_set)


def _limited_tiles(extents: Tiles, results: int, table: Iterable[_Row], parameter_set: str) -> Tiles | None:
    """Cuts the loops in order, and stops at the first that is not cut into single iterations."""
    terms, column = math.prod(extents), PARAMETER_SETS.index(parameter_set)
    rows = (x for x in table if x.results[0] <= results <= x.results[1] and x.terms[0] <= terms <= x.terms[1])
    limit = next((row.limits[column] for row in rows), min(_FALLBACK_LIMIT, extents[0]))
    tiles = list(extents)
    for position, extent in enumerate(extents):
        if (tile := _least_divisor(extent, math.ceil(extent / limit))) is None:
            return None
        tiles[position], limit = tile, limit // (extent // tile)
        if tile > 1:
            break
    return tuple(tiles)


def split_count(dispatch: Dispatch, parameter_set: str) -> int:
    """1 when no rule answers. The rules see the dispatch's own loops, of which the contiguous ones are merged."""
    nest = describe(dispatch)
    if nest is None or (tiles := reduction_tiles(nest, parameter_set)) is None:
        return 1
    return math.prod(nest.extents) // math.prod(tiles)


def describe(dispatch: Dispatch) -> LoopNest | None:
    """None if an extent is dynamic, or if no rule is about such a dispatch."""
    nodes = scalar.reductions(*dispatch.values)
    if len(nodes) != 1 or not all(loop.extent.constant for loop in (*dispatch.loops, *nodes[0].loops)):
        return None
    [node], parallel = nodes, dispatch.loops
    if dispatch.contraction:
        return _describe_contraction(dispatch.contraction, parallel)
    strides = max((_strides(load, parallel + node.loops) for load in scalar.loads(node)), key=len, default={})
    if strides and max(strides, key=strides.__getitem__) in node.loops and not _sliding(node, parallel, node.loops):
        return OuterReduction(_extents(node.loops))
    return None


def _describe_contraction(contraction: Contraction, parallel: Loops) -> LoopNest | None:
    rows, columns, extents = contraction.rows, contraction.columns, _extents(contraction.depth)
    for operand, own, other in ((contraction.left, rows, columns), (contraction.right, columns, rows)):
        if image := _sliding(operand, own, contraction.depth):
            roles = _count(other), _count(own) // _count(image), _count(image), _count(contraction.batch)
            return Convolution(extents, *roles, batch_first=parallel[0] in own) if other else None
    return Product(extents, _count(contraction.batch), _count(rows), _count(columns)) if len(parallel) > 1 else None


def _sliding(operand: Scalar, parallel: Loops, reduced: Loops) -> Loops:
    """The parallel loops that walk one axis together with a reduction loop."""
    groups = [group for load in scalar.loads(operand) for group in _sharing_an_axis(load, parallel + reduced)]
    return tuple(loop for loop in parallel if any(loop in group and not group.isdisjoint(reduced) for group in groups))


def _sharing_an_axis(load: Load, loops: Loops) -> Iterator[frozenset[Symbol]]:
    """With padding, such loops meet in a bound. Without, one reaches past a step of the other."""
    yield from (bound.position.variables for bound in load.map.bounds)
    strides = _strides(load, loops)
    for one, other in itertools.permutations(strides, 2):
        if strides[one] <= strides[other] <= strides[one] * (one.extent.offset - 1):
            yield frozenset((one, other))


def _strides(load: Load, loops: Loops) -> dict[Symbol, int]:
    [offset] = load.map.indices
    return {loop: abs(stride.constant) for loop in loops if (stride := offset.stride(loop)) and stride.constant}


def _extents(loops: Loops) -> Tiles:
    return tuple(loop.extent.offset for loop in loops)


def _count(loops: Loops) -> int:
    return math.prod(_extents(loops))
