"""Pictures of a whole program: its roofline, and the graph of its dispatches."""

import math
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from tilewright.dtypes import DType
from tilewright.explanation.facts import DispatchFacts
from tilewright.explanation.markup import svg, tag
from tilewright.explanation.text import format_count, format_seconds
from tilewright.measurement.prediction import peak_bytes, peak_operations
from tilewright.targets import Target

LEAST_SHOWN = 0.05  # of the longest time
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 560, 380, 84, 40, 16
_ROW, _TRACK, _WIDEST_GRAPH = 24, 14, 320  # a row is as high as one of the table beside it


def roofline(groups: Sequence[Sequence[DispatchFacts]], target: Target) -> Element:
    """One point for each group of equal dispatches, the longest first. Copies do no arithmetic, and so have none."""
    points = [(x[0], sum(y.seconds for y in x), len(x)) for x in groups if x[0].operations and x[0].seconds]
    points = [x for x in points if x[1] >= LEAST_SHOWN * points[0][1]]  # the others would stretch the axes
    types = {DType(x.operand_type) for x, _, _ in points} or {DType.FLOAT32}
    roofs = {peak_operations(target, dtype): dtype for dtype in sorted(types, key=str)}
    bandwidth = peak_bytes(target)
    places = [(x.operations / x.bytes, x.operations * count / seconds) for x, seconds, count in points]
    across = _decades(
        [*(0.9 * x for x, _ in places), *(roof / bandwidth * side for roof in roofs for side in (0.2, 3))]
    )
    up = _decades([*(0.85 * y for _, y in places), *(1.6 * roof for roof in roofs), 10.0 ** across[0] * bandwidth])

    def x_of(intensity: float) -> float:
        return _LEFT + (math.log10(intensity) - across[0]) / (len(across) - 1) * (_WIDTH - _LEFT - _MARGIN)

    def y_of(rate: float) -> float:
        return _HEIGHT - _BOTTOM - (math.log10(rate) - up[0]) / (len(up) - 1) * (_HEIGHT - _BOTTOM - _MARGIN)

    def parts() -> Iterator[Element]:
        least, right, base = 10.0 ** across[0], _WIDTH - _MARGIN, _HEIGHT - _BOTTOM
        for value in (10.0**n for n in across):
            yield tag("line.rule", x1=x_of(value), x2=x_of(value), y1=_MARGIN, y2=base)
            yield tag("text", f"{value:g}", x=x_of(value), y=base + 15, text_anchor="middle")
        for value in (10.0**n for n in up):
            yield tag("line.rule", x1=_LEFT, x2=right, y1=y_of(value), y2=y_of(value))
            yield tag("text", format_count(value, "FLOP/s"), x=_LEFT - 6, y=y_of(value) + 4, text_anchor="end")
        yield tag("text", "operations for each byte", x=(_LEFT + right) / 2, y=_HEIGHT - 6, text_anchor="middle")
        for roof, dtype in roofs.items():
            knee = x_of(roof / bandwidth)
            yield tag("path.roof", d=f"M{_LEFT} {y_of(least * bandwidth):.1f}L{knee:.1f} {y_of(roof):.1f}H{right}")
            yield tag(
                "text",
                f"{dtype}, {format_count(roof, 'FLOP/s')}",
                x=right - 4,
                y=y_of(roof) + (-16 if roof == max(roofs) else 14),
                text_anchor="end",
            )
        slope = math.sqrt(least * min(roofs) / bandwidth)
        yield tag(
            "text", format_count(bandwidth, "B/s"), x=x_of(slope), y=y_of(slope * bandwidth) - 8, text_anchor="end"
        )
        for (x, seconds, count), (intensity, rate) in zip(points, places, strict=True):
            note = f"{x.key}\n{count} in {format_seconds(seconds)}, at {format_count(rate, 'FLOP/s')}"
            radius = 3 + 9 * math.sqrt(seconds / points[0][1])
            point = tag(f"circle.point.{x.kind}", tag("title", note), cx=x_of(intensity), cy=y_of(rate), r=radius)
            yield tag("a", point, href=f"#{x.key}")

    return svg(_WIDTH, _HEIGHT, parts(), label="Roofline")


def _decades(values: Sequence[float]) -> range:
    return range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)


def graph(kinds: Sequence[str], reads: Sequence[Sequence[int]]) -> Element:
    """One node on each row, under an empty one. A result keeps a track to itself down to its last reader."""
    last_reader = {source: row for row, sources in enumerate(reads) for source in sources}
    taken_until: dict[int, int] = {}
    tracks = []
    for row in range(len(kinds)):
        tracks.append(next(x for x in range(len(taken_until) + 1) if taken_until.get(x, 0) <= row))
        taken_until[tracks[-1]] = last_reader.get(row, row)
    pitch = min(_TRACK, _WIDEST_GRAPH / (len(taken_until) or 1))
    centres = [(round(8 + track * pitch), (row + 1) * _ROW + _ROW // 2) for row, track in enumerate(tracks)]

    def edge(source: int, row: int) -> Element:
        (left, top), (x, y) = centres[source], centres[row]
        turn = f"C{left} {y - _ROW // 3} {x} {y - 2 * _ROW // 3} {x} {y}"
        return tag(f"path.edge.{kinds[source]}", d=f"M{left} {top}V{y - _ROW}{turn}")

    edges = (edge(source, row) for row, sources in enumerate(reads) for source in sources)
    nodes = (tag(f"circle.{kind}", cx=x, cy=y, r=5) for kind, (x, y) in zip(kinds, centres, strict=True))
    return svg(round(8 + len(taken_until) * pitch), (len(kinds) + 1) * _ROW, edges, nodes, label="Dispatch graph")
