"""Tiles in staged memory: their panels, their swizzle, and the copies that fill them."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.buffers import TensorMap
from tilewright.config.copies import BulkCopy, Halo, Side, plan_copy
from tilewright.config.lowering import Pair
from tilewright.dispatch.ir import Result, buffer_of
from tilewright.graph import scalar
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.expression import ONE, Index, ceil_divide, round_up, variable
from tilewright.indexing.layout import PanelLayout, Swizzle, element_of
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import Bound, Bounds, IndexMap, open_bounds
from tilewright.targets import CopyEngine, Target

STAGING_ALIGNMENT = 1024  # the period of the widest swizzle
LINE_BYTES = 128  # all banks once, and a line of the cache
_ACCESS_BYTES = 16  # one lane's widest access


class Access(NamedTuple):
    """How lanes fetch an operand."""

    width: int  # the elements that one load takes
    grain: int  # what the free run may be rounded up to


@dataclass(frozen=True)
class Staged:
    """A tile of `value` over two runs, on its way through staged memory."""

    value: Scalar
    runs: tuple[Run, Run]
    minor_axis: int
    layout: PanelLayout
    copy: BulkCopy | None  # None if lanes must copy it
    needs_zeros: bool = False  # past the end of the minor run
    is_in_place: bool = False  # a CPU reads it where it lies, and stages nothing

    @property
    def halo(self) -> Halo | None:
        return self.copy.halo if self.copy else None

    @property
    def has_taps(self) -> bool:
        return bool(self.halo and self.halo.taps)

    @cached_property
    def panel_maps(self) -> list[tuple[int, TensorMap]]:
        """Where each panel starts, and a map whose box takes only the part of it that is used.

        A row that runs past the end of its axis takes the engine several times as long as one that does not.
        """
        assert self.copy
        layout, run, tensor_map = self.layout, self.copy.minor, self.copy.tensor_map
        grain, inner = _ACCESS_BYTES // self.value.dtype.bytes, run.inner_extent.constant
        tile = variable("tile", ceil_divide(run.extent, layout.minor))
        maps = []
        for start in range(0, layout.minor, layout.panel_width):
            width = min(layout.panel_width, layout.minor - start)
            first = run.values(tile % tile.extent * layout.minor + start)[run.loops[-1]].constant
            if inner and first is not None and not self.needs_zeros:
                width = min(width, -(-(inner - first) // grain) * grain)
            if width > 0:
                maps.append((start, dataclasses.replace(tensor_map, box=(width, *tensor_map.box[1:]))))
        return maps

    @property
    def access(self) -> Access:
        return lane_access(self.value, self.runs, self.minor_axis, self.needs_zeros)

    @property
    def access_bytes(self) -> int:
        return self.access.width * self.value.dtype.bytes

    def bounds(self, position: tuple[Index, Index]) -> Bounds:
        """Outside them, lanes fill in zeros."""
        return _rounded_up(self.runs[0].bounds(position[0]), self.access.grain) + self.runs[1].bounds(position[1])

    def is_copied_asynchronously(self, target: Target) -> bool:
        copy, load = target.async_copy, self.value
        if not copy or not isinstance(load, Load) or load.lookups or self.access_bytes < copy.least_bytes:
            return False
        return not copy.reach_bytes or (buffer_of(load).size * load.dtype.bytes).is_below(copy.reach_bytes)

    @property
    def bytes(self) -> int:
        if self.is_in_place:
            return 0
        return -(-self.layout.size * self.value.dtype.bytes // STAGING_ALIGNMENT) * STAGING_ALIGNMENT


@functools.lru_cache(maxsize=256)
def smallest_stride(value: Scalar, loops: Loops) -> float:
    """How far apart neighbouring iterations of the innermost loop read."""
    strides = (
        load.map.indices[0].stride(loops[-1]) for load in scalar.loads(value) if loops and loops[-1] in load.symbols
    )
    return min((abs(stride.offset) for stride in strides if stride and stride.constant is not None), default=math.inf)


def minor_axis_of(value: Scalar, runs: tuple[Run, Run]) -> int:
    """The run along which it lies closer in memory."""
    return 0 if smallest_stride(value, runs[0].loops) < smallest_stride(value, runs[1].loops) else 1


def _rounded_up(bounds: Bounds, grain: int) -> Bounds:
    return open_bounds(Bound(bound.position, round_up(bound.extent, grain)) for bound in bounds)


@functools.lru_cache(maxsize=1024)
def lane_access(value: Scalar, runs: tuple[Run, Run], minor: int, needs_zeros: bool = False) -> Access:
    """The widest vector along the minor run that is contiguous and aligned in every source, and has one mask."""

    def is_whole(width: int, grain: int) -> bool:
        element = element_of(width)
        position = variable("vector", ceil_divide(runs[minor].extent, width)) * width + element
        values = runs[1 - minor].values(variable("major", runs[1 - minor].extent)) | runs[minor].values(position)
        bounds = _rounded_up(runs[minor].bounds(position), grain)
        for load in scalar.loads(scalar.substitute(value, values)):
            offset = load.map.indices[0]
            if element in load.symbols and (offset.stride(element) is not ONE or (offset - element).alignment % width):
                return False
            bounds += load.map.bounds
        edges = ((x.position - element, x.extent) for x in bounds if element in x.position.symbols)
        return all(
            element not in at.symbols and math.gcd(at.alignment, end.alignment) % width == 0 for at, end in edges
        )

    width = _ACCESS_BYTES // value.dtype.bytes
    # What lies past the end of the free run reaches no result, so a last vector need only stay within its buffer.
    is_padded = isinstance(value, Load) and not value.lookups and buffer_of(value).size.alignment % width == 0
    if minor == 0 and not needs_zeros and is_padded and is_whole(width, width):
        return Access(width, width)
    while width > 1 and not is_whole(width, 1):
        width //= 2
    return Access(width, 1)


def _stage(
    engine: CopyEngine | None,
    value: Scalar,
    runs: tuple[Run, Run],
    minor: int,
    sides: tuple[Side, Side],
    grain: int = 1,
) -> Staged:
    """`sides` are the major and the minor one. The copy may round the minor run up to `grain`."""
    size = value.dtype.bytes
    swizzle = Swizzle(sides[1].length, _ACCESS_BYTES // size, LINE_BYTES // size)
    layout, copy = PanelLayout(sides[0].tile, sides[1].tile, swizzle.row_width, swizzle), None
    if engine and isinstance(value, Load) and not value.lookups:
        copy = plan_copy(engine, buffer_of(value), value.map, *sides)
    if copy and grain > 1:
        copy = copy.reaching_into_padding(grain)
    if copy and copy.halo:  # taps are shifts along the rows, so they take no room across them
        width = runs[minor].multiple if copy.halo.taps else layout.minor
        layout = PanelLayout(copy.halo.rows, width, layout.panel_width, swizzle)
    return Staged(value, runs, minor, layout, copy, sides[1].needs_zeros)


def stage_along_depth(
    engine: CopyEngine | None, value: Scalar, runs: tuple[Run, Run], tile: Pair, shares: int
) -> Staged:
    """An operand that is contiguous in its depth, in the narrowest panel that holds a step."""
    panel, rows = _narrowest_panel(value, tile[1]), tile[0] // shares
    if shares == 1 and not runs[0].patch:  # what lies past the last row reaches no result
        rows = min(rows, runs[0].extent.constant or rows)
    return _stage(
        engine, value, runs, 1, (Side(runs[0], rows, tile[0]), Side(runs[1], panel, tile[1], needs_zeros=True))
    )


def stage_across_depth(
    engine: CopyEngine | None, value: Scalar, runs: tuple[Run, Run], tile: Pair, shares: int, teams: int
) -> Staged:
    """An operand that is contiguous in its free run, in the widest panel that stays within the innermost loop."""
    widths = _panel_widths(value)
    period = runs[0].shape[-1].alignment if len(runs[0].loops) > 1 else 0
    is_within = period % tile[0] == 0 and teams == 1
    panel = next((width for width in widths if is_within or period % width == 0), widths[0])
    sides = Side(runs[1], tile[1] // shares, tile[1], needs_zeros=True), Side(runs[0], panel, tile[0])
    return _stage(engine, value, runs, 0, sides, grain=_ACCESS_BYTES // value.dtype.bytes)


def stage_by_lanes(value: Scalar, runs: tuple[Run, Run], tile: Pair, minor: int) -> Staged:
    """An operand in the widest panels that it fills."""
    panel = math.gcd(tile[minor], _panel_widths(value)[0])
    sides = Side(runs[1 - minor], tile[1 - minor], tile[1 - minor]), Side(runs[minor], panel, tile[minor])
    return _stage(None, value, runs, minor, sides)


def stage_like_results(
    engine: CopyEngine | None, load: Load, runs: tuple[Run, Run], tile: Pair, team_columns: int
) -> Staged | None:
    """A tile over the rows and columns, if each team's columns can be cut into panels."""
    panel = next((width for width in _panel_widths(load) if team_columns % width == 0), None)
    if panel is None or load.dtype.bytes not in (2, 4) or not runs[0].loops:
        return None
    return _stage(engine, load, runs, 1, (Side(runs[0], tile[0], tile[0]), Side(runs[1], panel, tile[1])))


def stage_vector(engine: CopyEngine | None, load: Load, columns: Run, width: int) -> Staged:
    """A tile of one row."""
    sides = Side(Run(()), 1, 1), Side(columns, _panel_widths(load)[0], width)
    return _stage(engine if load.dtype.bytes in (2, 4) else None, load, (Run(()), columns), 1, sides)


def stage_result_piece(engine: CopyEngine | None, result: Result, runs: tuple[Run, Run], tile: Pair) -> Staged | None:
    """The rows of one subgroup's `tile` by one panel: what it sends out at a time."""
    whole = stage_like_results(engine, Load(result.buffer, IndexMap((result.offset,)), ()), runs, tile, tile[1])
    if whole is None:
        return None
    is_box = whole.copy and not whole.copy.tensor_map.corners
    piece = dataclasses.replace(whole.layout, major=tile[0], minor=whole.layout.panel_width)
    return dataclasses.replace(whole, layout=piece, copy=whole.copy if is_box else None)


def stage_matrix(
    engine: CopyEngine | None, value: Scalar, runs: tuple[Run, Run], tile: Pair, minor: int, sums_rows: bool
) -> Staged:
    """An operand whose second run is a depth, and with `sums_rows` its first run too."""
    length = tile[0] if sums_rows else min(tile[0], runs[0].extent.constant or tile[0])
    sides = [Side(runs[0], length, tile[0], sums_rows), Side(runs[1], tile[1], tile[1], needs_zeros=True)]
    inner = sides[minor]._replace(length=_narrowest_panel(value, tile[minor]))
    return _stage(engine, value, runs, minor, (sides[1 - minor], inner))


def _narrowest_panel(value: Scalar, length: int) -> int:
    """The narrowest that holds `length`, or else the widest."""
    widths = _panel_widths(value)
    return min((width for width in widths if width >= length), default=widths[0])


def _panel_widths(value: Scalar) -> list[int]:
    """Those that have a swizzle, the widest first."""
    return [LINE_BYTES // value.dtype.bytes // divisor for divisor in (1, 2, 4)]
