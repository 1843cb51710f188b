"""HTML and SVG as trees. Strings become text only when a tree is written, so no name from a model can become markup."""

from collections.abc import Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element

Child: TypeAlias = "Element | str | Iterable[Child]"


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """`name` may have classes after dots, as in "td.number". In attributes, `_` stands for `-`."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for attribute, value in attributes.items():
        element.set(attribute.replace("_", "-"), value if isinstance(value, str) else f"{round(value, 1):g}")
    _append(element, children)
    return element


def _append(element: Element, child: Child) -> None:
    if isinstance(child, Element):
        element.append(child)
    elif not isinstance(child, str):
        for part in child:
            _append(element, part)
    elif len(element):
        element[-1].tail = (element[-1].tail or "") + child
    else:
        element.text = (element.text or "") + child


def svg(width: float, height: float, *children: Child, label: str) -> Element:
    box = f"0 0 {width:g} {height:g}"
    return tag("svg", children, viewBox=box, width=width, height=height, role="img", aria_label=label)


STYLE = """
:root { color-scheme: light dark; --page: #f6f6f3; --card: #fff; --ink: #1d2126; --soft: #626a73; --line: #dfe1e3;
  --contraction: #2a6fc9; --chain: #b0479b; --sweep: #c9780c; --input: #858d96; --cell: 84%; --cell-ink: #1d2126 }
@media (prefers-color-scheme: dark) { :root { --page: #15171a; --card: #1e2125; --ink: #e4e6e8; --soft: #9aa2ab;
  --line: #363b41; --contraction: #6aa6f2; --chain: #dd86cb; --sweep: #eba546; --cell: 32%; --cell-ink: #f0f1f2 } }
* { box-sizing: border-box }
body { margin: 0 auto; padding: 24px 20px 60px; max-width: 1240px; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums }
h1 { font-size: 20px; margin: 0 0 4px; overflow-wrap: anywhere }
h2 { font-size: 16px; margin: 28px 0 8px } section h2 { margin-top: 0 }
h3 { font-size: 15px; margin: 0 0 8px; overflow-wrap: anywhere }
p { margin: 0 0 8px; color: var(--soft); overflow-wrap: anywhere } a { color: inherit }
section { background: var(--card); border: 1px solid var(--line); border-radius: 8px; padding: 16px; margin: 12px 0;
  min-width: 0 } section:target { border-color: var(--ink) }
code, pre, dd, h3, .kernel > summary { font-family: ui-monospace, Menlo, Consolas, monospace }
pre { margin: 6px 0; padding: 10px; max-height: 480px; overflow: auto; background: var(--page); font-size: 12px }
.figures, .halves { display: flex; flex-wrap: wrap; gap: 0 12px } .halves section { flex: 1 1 480px; margin-top: 0 }
.figures section { flex: 1 1 140px; padding: 10px 16px } .figures b { display: block; font-size: 22px }
.figures p { margin: 0 } .halves svg { width: 100%; height: auto }
.contraction { --kind: var(--contraction) } .chain { --kind: var(--chain) } .sweep { --kind: var(--sweep) }
.input { --kind: var(--input) }
.dot::before { content: ""; display: inline-block; width: 9px; height: 9px; margin-right: 6px; border-radius: 50%;
  background: var(--kind) } p .dot { margin-right: 14px; white-space: nowrap }
.scroll { max-height: 400px; overflow: auto } .graph { display: flex; max-height: 640px; align-items: flex-start }
.graph svg { flex: none } table { width: 100%; border-collapse: collapse; table-layout: fixed; min-width: 440px }
.graph table { min-width: 720px } td a { text-decoration: none } tr:hover td { background: var(--page) }
td, th { height: 24px; padding: 0 6px; text-align: left; white-space: nowrap; overflow: hidden; font-size: 13px;
  text-overflow: ellipsis; line-height: 20px }
th { position: sticky; top: 0; z-index: 1; background: var(--card); color: var(--soft); font-weight: 500 }
.number { text-align: right; width: 84px } .narrow { text-align: right; width: 56px } .bars { width: 18% }
.soft { color: var(--soft) }
.bar { height: 10px; min-width: 1px; background: color-mix(in srgb, var(--kind) 35%, transparent) }
.bar div { height: 100%; background: var(--kind) }
dl { display: grid; grid-template-columns: 92px 1fr; gap: 2px 12px; margin: 0 } dt { color: var(--soft) }
dd { margin: 0; font-size: 12.5px; padding-top: 1px; overflow-wrap: anywhere; max-height: 7.5em; overflow: auto }
.kernel { border-top: 1px solid var(--line); margin-top: 12px } summary { cursor: pointer; padding: 2px 0 }
.kernel > summary { padding: 10px 0 4px; font-size: 13px } .kernel[open] > summary { font-weight: bold }
.layouts { display: flex; flex-wrap: wrap; gap: 14px 24px; margin: 12px 0 } figure { margin: 0; max-width: 100% }
figure svg { max-width: 100%; height: auto }
figcaption { color: var(--soft); font-size: 12px; width: 0; min-width: max(100%, 190px) }
.stages { display: flex; flex-wrap: wrap; gap: 0 20px } .stages details[open] { flex: 1 0 100%; min-width: 0 }
svg text { fill: var(--soft); font-size: 11px } svg .rule { stroke: var(--line) }
svg .roof { stroke: var(--ink); stroke-width: 1.5; fill: none }
svg .edge { stroke: var(--kind); stroke-width: 1.5; fill: none; opacity: .6 }
svg circle { fill: var(--kind); stroke: var(--card) } svg .point { opacity: .8 }
svg a:hover .point { stroke: var(--ink) }
svg .cell { fill: hsl(var(--hue) 55% var(--cell)); stroke: var(--card) }
svg .label { fill: var(--cell-ink); font-size: 9px; text-anchor: middle; dominant-baseline: central }
"""
