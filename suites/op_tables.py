"""Writes each front end's table of ops into its page of the manual, from its translators and its library's list of ops.

python suites/op_tables.py
"""

import re
from collections import defaultdict
from pathlib import Path

import onnx
from jax.interpreters import mlir
from jaxlib.mlir.dialects import chlo, stablehlo

from tilewright.dtypes import DType
from tilewright.frontends.onnx import functions, node, operators  # noqa: F401
from tilewright.frontends.stablehlo import operators as stablehlo_operators
from tilewright.frontends.stablehlo.blocks import Type
from tilewright.frontends.stablehlo.reader import expansion
from tilewright.frontends.torch import call, decompositions, sampling

DOCS = Path(__file__).parent.parent / "docs"
HEADER = "| Kind | Ops |\n| --- | --- |\n"
KINDS = {  # by the module of the translator
    "pointwise": "Elementwise",
    "special": "Special functions",
    "casts": "Conversions",
    "shapes": "Constants, shapes and views",
    "indexing": "Indexing and sorting",
    "reductions": "Reductions and normalisations",
    "layers": "Products, convolutions and other layers",
    "linear": "Products and linear algebra",
    "attention": "Attention",
    "recurrent": "Recurrent",
    "resize": "Images",
    "images": "Images",
    "signals": "Signals",
    "quantized": "Quantised",
    "randomness": "Random",
    "regions": "With a function or a subgraph",
    "control": "Control flow",
    "sequences": "Sequences and optionals",
}
REWRITTEN = {"broadcast", "composite", "dot", "func.call", "return"}


def by_kind(translators):
    rows = defaultdict(set, {kind: set() for kind in KINDS.values()})
    for name, translator in translators.items():
        module = getattr(translator, "func", translator).__module__  # some are partial applications
        rows[KINDS[module.rpartition(".")[2]]].add(name)
    return rows


def onnx_rows():
    translators = node.TRANSLATORS
    rows = by_kind({name: x for name, x in translators.items() if "." not in name})
    for domain, _, op in (name.rpartition(".") for name in translators if "." in name):
        rows[f"`{domain}`"].add(op)
    others = [x for x in onnx.defs.get_all_schemas() if f"{x.domain}.{x.name}".lstrip(".") not in translators]
    rows["By ONNX's function body"] = {x.name for x in others if functions.has_body(x)}
    rows["**Refused**"] = {x.name for x in others if not functions.has_body(x) and not x.domain}
    return rows


def ops_of(dialect):
    return {op.OPERATION_NAME.removeprefix("stablehlo.") for name, op in vars(dialect).items() if name.endswith("Op")}


def is_expanded(name):
    scalars = (Type(dtype, parts, ()) for dtype, parts in [(DType.FLOAT32, 1), (DType.FLOAT32, 2), (DType.INT32, 1)])
    return any(expansion(name, (x,) * n, y) for x in scalars for n in (1, 2) for y in (x, Type(DType.BOOL, 1, ())))


def stablehlo_rows():
    translators = {name: x for name, x in stablehlo_operators.TRANSLATORS.items() if "tilewright" not in name}
    rows = by_kind(translators)
    with mlir.make_ir_context():
        rows["Expanded by jaxlib"] = set(filter(is_expanded, ops_of(chlo) - {*translators, "chlo._asin_acos_kernel"}))
    rows["Rewritten as the program is read"] = REWRITTEN
    rows["**Refused**"] = ops_of(stablehlo) - {*translators, *REWRITTEN, "custom_call"}
    return rows


def aten_rows():
    rows = by_kind({name.partition(".")[0]: x for name, x in call.TRANSLATORS.items() if "::" not in name})
    for kind, rules in ("Random", sampling.SAMPLERS), ("By our decompositions", decompositions.RULES):
        rows[kind] = {target.overloadpacket.__name__ for target in rules}
    return rows


PAGES = {"onnx.md": onnx_rows, "stablehlo.md": stablehlo_rows, "pytorch-operators.md": aten_rows}


def current(name):
    rows = {kind: ", ".join(f"`{op}`" for op in sorted(ops)) for kind, ops in PAGES[name]().items() if ops}
    table = HEADER + "".join(f"| {kind} | {ops} |\n" for kind, ops in rows.items())
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", lambda _: table, (DOCS / name).read_text())


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(current(name))
