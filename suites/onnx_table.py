"""Writes the table of ops at the end of docs/onnx.md, from the translators and the ops that the onnx package defines.

python suites/onnx_table.py
"""

from collections import defaultdict
from pathlib import Path

import onnx

from tilewright.frontends.onnx import functions, operators  # noqa: F401
from tilewright.frontends.onnx.node import TRANSLATORS

PAGE = Path(__file__).parent.parent / "docs" / "onnx.md"
HEADER = "| Kind | Ops |\n| --- | --- |\n"
KINDS = {
    "pointwise": "Elementwise",
    "casts": "Conversions",
    "shapes": "Constants, shapes and views",
    "indexing": "Indexing and sorting",
    "reductions": "Reductions and normalisations",
    "layers": "Products, convolutions and pools",
    "attention": "Attention",
    "recurrent": "Recurrent",
    "resize": "Images",
    "images": "Images",
    "signals": "Signals",
    "quantized": "Quantised",
    "randomness": "Random",
    "regions": "Control flow",
    "sequences": "Sequences and optionals",
}


def page():
    rows = defaultdict(list, {kind: [] for kind in KINDS.values()})
    for name, translator in TRANSLATORS.items():
        domain, _, op = name.rpartition(".")
        rows[f"`{domain}`" if domain else KINDS[translator.__module__.rpartition(".")[2]]].append(op)
    others = [x for x in onnx.defs.get_all_schemas() if f"{x.domain}.{x.name}".lstrip(".") not in TRANSLATORS]
    rows["By ONNX's function body"] = [x.name for x in others if functions.has_body(x)]
    rows["**Refused**"] = [x.name for x in others if not functions.has_body(x) and not x.domain]
    lines = (f"| {kind} | {', '.join(f'`{name}`' for name in sorted(names))} |\n" for kind, names in rows.items())
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
