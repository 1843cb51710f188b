"""Draws the README's table of speed-ups as docs/speed.svg. Run it as `python -m benchmarks.chart`."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

_ROOT = Path(__file__).parent.parent
CHART = _ROOT / "docs" / "speed.svg"
_LABELS, _PER_UNIT, _ROW, _MARGIN = 370, 150, 26, 12  # in pixels
_GPU_COLOUR, _CPU_COLOUR, _INK = "#2f6fb3", "#c9711b", "#1f2328"


def draw() -> str:
    rows = re.findall(r"^\| ([^|]+) \| [^|]+ \| ([\d.]+)x \|$", (_ROOT / "README.md").read_text(), re.MULTILINE)
    most = math.ceil(2 * max(float(speedup) for _, speedup in rows)) / 2
    width, bottom = _LABELS + most * _PER_UNIT + 5 * _MARGIN, _MARGIN + len(rows) * _ROW
    size = {"width": f"{width:g}", "height": f"{bottom + _ROW:g}", "font-family": "sans-serif", "font-size": "13"}
    chart = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg")

    def add(tag: str, text: str = "", **attributes: float | str) -> None:
        words = {name.replace("_", "-"): x if isinstance(x, str) else f"{x:g}" for name, x in attributes.items()}
        ElementTree.SubElement(chart, tag, words).text = text

    add("rect", width="100%", height="100%", fill="white")
    for number, (work, speedup) in enumerate(rows):
        top, length = _MARGIN + number * _ROW, float(speedup) * _PER_UNIT
        add("text", work, x=_LABELS - 8, y=top + 14, text_anchor="end", fill=_INK)
        add("rect", x=_LABELS, y=top, width=length, height=_ROW - 7, fill=_CPU_COLOUR if "CPU" in work else _GPU_COLOUR)
        add("text", f"{speedup}x", x=_LABELS + length + 6, y=top + 14, fill=_INK)
    level = _LABELS + _PER_UNIT
    add("line", x1=level, x2=level, y1=_MARGIN / 2, y2=bottom, stroke=_INK, stroke_dasharray="3")
    add("text", "the peer's speed", x=level, y=bottom + 14, text_anchor="middle", fill=_INK)
    ElementTree.indent(chart)
    return ElementTree.tostring(chart, encoding="unicode") + "\n"


if __name__ == "__main__":
    CHART.write_text(draw())
