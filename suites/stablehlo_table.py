"""Writes the table of ops at the end of docs/stablehlo.md, from the translators and the ops that jaxlib defines.

python suites/stablehlo_table.py
"""

from pathlib import Path

from jax.interpreters import mlir
from jaxlib.mlir.dialects import chlo, stablehlo

from tilewright.dtypes import DType
from tilewright.frontends.stablehlo.blocks import Type
from tilewright.frontends.stablehlo.operators import TRANSLATORS
from tilewright.frontends.stablehlo.reader import expansion

PAGE = Path(__file__).parent.parent / "docs" / "stablehlo.md"
HEADER = "| Kind | Ops |\n| --- | --- |\n"
KINDS = {
    "pointwise": "Elementwise",
    "shapes": "Shapes and indexing",
    "linear": "Products and linear algebra",
    "regions": "Reductions, scatters and sorting",
    "control": "Control flow",
}
REWRITTEN = {"broadcast", "composite", "dot", "func.call", "return"}


def ops_of(dialect):
    return {op.OPERATION_NAME.removeprefix("stablehlo.") for name, op in vars(dialect).items() if name.endswith("Op")}


def is_expanded(name):
    scalars = (Type(dtype, parts, ()) for dtype, parts in [(DType.FLOAT32, 1), (DType.FLOAT32, 2), (DType.INT32, 1)])
    return any(expansion(name, (x,) * n, y) for x in scalars for n in (1, 2) for y in (x, Type(DType.BOOL, 1, ())))


def page():
    translated = {name: x.__module__.rpartition(".")[2] for name, x in TRANSLATORS.items() if "tilewright" not in name}
    rows = {kind: [name for name in translated if translated[name] == module] for module, kind in KINDS.items()}
    with mlir.make_ir_context():
        rows["Expanded by jaxlib"] = list(filter(is_expanded, ops_of(chlo) - {*translated, "chlo._asin_acos_kernel"}))
    rows["Rewritten as the program is read"] = REWRITTEN
    rows["**Refused**"] = ops_of(stablehlo) - {*translated, *REWRITTEN, "custom_call"}
    lines = (f"| {kind} | {', '.join(f'`{name}`' for name in sorted(names))} |\n" for kind, names in rows.items())
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
