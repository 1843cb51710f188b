"""Pictures of a kernel's layouts: how its tile is cut, who holds each element, and where staged elements lie."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from tilewright.config.lowering import LoweringConfig
from tilewright.explanation.facts import KernelFacts, TileFacts, register_layout
from tilewright.explanation.markup import svg, tag
from tilewright.indexing.expression import as_index
from tilewright.indexing.layout import Digit, Layout, Level
from tilewright.targets import Target

_MOST_ROWS, _MOST_COLUMNS = 16, 16  # a picture shows the first corner of anything larger
_CELL_WIDTH, _CELL_HEIGHT, _TILE_SIDE = 20, 13, 208
_PIECE_BYTES, _WORD_BYTES = 16, 4
_HUE_STEP = 137.5  # the golden angle, which keeps neighbouring numbers apart


class _Cell(NamedTuple):
    label: int
    colour: int


def layout_figures(kernel: KernelFacts, target: Target) -> Iterator[Element]:
    yield _workgroup(kernel.config, target)
    yield _registers(register_layout(kernel.part.lowering.schedule), target)
    yield from (_panels(tile) if not target.banks else _banks(tile, target.banks.number) for tile in kernel.tiles)


def _figure(
    cells: Sequence[Sequence[_Cell]], caption: str, width: float = _CELL_WIDTH, height: float = _CELL_HEIGHT
) -> Element:
    def parts() -> Iterator[Element]:
        for row, line in enumerate(cells):
            for column, (label, colour) in enumerate(line):
                x, y, hue = column * width, row * height, (210 + colour * _HUE_STEP) % 360
                yield tag("rect.cell", x=x, y=y, width=width, height=height, style=f"--hue:{hue:.0f}")
                yield tag("text.label", str(label), x=x + width / 2, y=y + height / 2)

    picture = svg(round(len(cells[0]) * width), round(len(cells) * height), parts(), label=caption)
    return tag("figure", picture, tag("figcaption", caption))


def _cut(shape: tuple[int, int], counts: tuple[int, int], caption: str) -> Element:
    """A tile in parts, to scale as far as their numbers stay legible."""
    rows, columns = min(counts[0], _MOST_ROWS), min(counts[1], _MOST_COLUMNS)
    cells = [[_Cell(n := row * counts[1] + column, n) for column in range(columns)] for row in range(rows)]
    height, width = (_TILE_SIDE * side / max(shape) / count for side, count in zip(shape, counts, strict=True))
    caption += "" if (rows, columns) == counts else f"; the first {rows} by {columns}"
    return _figure(cells, caption, max(_CELL_WIDTH, width), max(_CELL_HEIGHT, height))


def _workgroup(config: LoweringConfig, target: Target) -> Element:
    parts = "register tiles, taken in turn" if target.is_cpu else "for a subgroup or a team each"
    caption = "Workgroup: {} by {}, in parts of {} by {}".format(*config.workgroup, *config.subgroup)
    return _cut(config.workgroup, config.grid, f"{caption} ({parts})")


def _panels(tile: TileFacts) -> Element:
    layout = tile.staged.layout
    caption = (
        f"{tile.name.capitalize()}: {layout.major} by {layout.minor}, in panels {layout.panel_width} wide; {tile.copy}"
    )
    return _cut(tile.shape, (1, layout.panels), caption)


def _vectors(digits: Sequence[Digit]) -> list[dict[Level, int]]:
    """For each of the first subgroup's vectors along an axis, its share of the lane's and the register's number."""
    shares = [dict.fromkeys(Level, 0)]
    for level, radix, stride in (digit for digit in digits if digit.level in (Level.LANE, Level.REGISTER)):
        shares = [share | {level: share[level] + n * stride} for share in shares for n in range(radix)]
    return shares


def _registers(layout: Layout, target: Target) -> Element:
    rows, columns = map(_vectors, layout.axes)
    vector = [math.prod(x.radix for x in digits if x.level is Level.ELEMENT) for digits in layout.axes]
    label, total = Level.REGISTER if target.is_cpu else Level.LANE, len(rows) * len(columns)
    cells = [
        [_Cell(row[label] + column[label], row[Level.REGISTER] + column[Level.REGISTER]) for column in columns]
        for row in rows
    ]
    if 1 in (len(rows), len(columns)) and total > _MOST_COLUMNS:  # one long line wraps
        line = [cell for row in cells for cell in row]
        cells = [line[start : start + _MOST_COLUMNS // 2] for start in range(0, total, _MOST_COLUMNS // 2)]
        note = f"; one {'row' if len(rows) == 1 else 'column'}, wrapped"
    else:
        note = "" if len(rows) <= _MOST_ROWS and len(columns) <= _MOST_COLUMNS else "; the first corner"
    meaning = "numbered" if target.is_cpu else "in the first subgroup, numbered by lane and coloured by register"
    caption = "Registers: vectors of {} by {}, ".format(*vector) + meaning + note
    return _figure([row[:_MOST_COLUMNS] for row in cells[:_MOST_ROWS]], caption)


def _banks(tile: TileFacts, banks: int) -> Element:
    layout, size = tile.staged.layout, tile.staged.value.dtype.bytes

    def cell(major: int, minor: int) -> _Cell:
        bank = layout.offset(as_index(major), as_index(minor)).offset * size // _WORD_BYTES % banks
        return _Cell(bank, bank * _WORD_BYTES // _PIECE_BYTES)

    pieces = range(0, layout.panel_width, _PIECE_BYTES // size)[:_MOST_COLUMNS]
    cells = [[cell(major, minor) for minor in pieces] for major in range(min(layout.major, _MOST_ROWS))]
    subject = f"{tile.name.capitalize()}, {tile.swizzle or 'with no swizzle'}"
    return _figure(cells, f"{subject}: the first bank of each {_PIECE_BYTES} bytes, in the first rows of a panel")
