"""An explanation as one web page, which loads nothing and runs nothing."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from xml.etree.ElementTree import Element, tostring

from tilewright.backends.compiler import Job, compile_job
from tilewright.explanation import charts, text
from tilewright.explanation.explaining import Explanation
from tilewright.explanation.facts import DispatchFacts, KernelFacts
from tilewright.explanation.layouts import layout_figures
from tilewright.explanation.markup import STYLE, Child, tag
from tilewright.explanation.text import floor_share, format_seconds, printable
from tilewright.targets import Target
from tilewright.tile.ir import Workgroup
from tilewright.trace import Recording

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_KERNEL_STAGES = {"tile": "Tile IR", "thread": "Thread IR", "grouped": "With loads grouped", "llvm": "LLVM IR"}
_Stages = dict[str, str]  # the code, by the title of its stage


def format_page(explanation: Explanation, title: str) -> str:
    groups, target = text.by_key(explanation), explanation.recording.programs[0].target
    program_stages, kernel_stages = _stages(explanation.recording, target)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", printable(title)),
        tag("style", STYLE),
    )
    legend = (tag(f"span.dot.{kind}", kind) for kind in sorted({x.kind for x in explanation.dispatches}))
    roofline = tag(
        "section",
        tag("h2", "Roofline"),
        tag("p", legend),
        charts.roofline(list(groups.values()), target),
        tag("p", f"Area is time, down to {charts.LEAST_SHOWN:.0%} of the longest. The roofs are nominal."),
    )
    shares = tag("section", tag("h2", "Where the time goes"), _shares(groups.values(), explanation.seconds))
    body = tag(
        "body",
        tag("h1", printable(title)),
        tag("p", printable(f"{', '.join(explanation.inputs)} → {', '.join(explanation.outputs)}")),
        tag("div.figures", (tag("section", tag("b", x), tag("p", label)) for x, label in _figures(explanation))),
        tag("div.halves", roofline, shares),
        tag("section", tag("h2", "Dispatch graph"), _graph(explanation.dispatches)),
        tag("h2", "Dispatches, by their share of the time"),
        (_card(group, target, kernel_stages) for group in groups.values()),
        tag("section", tag("h2", "The program after each stage that changed it"), _code(program_stages)),
    )
    return f"<!DOCTYPE html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _figures(explanation: Explanation) -> Iterator[tuple[str, str]]:
    sizes = ", ".join(f"{printable(name)} = {size}" for name, size in explanation.sizes.items())
    kernels = [kernel for x in explanation.dispatches for kernel in x.kernels if kernel.runs]
    yield explanation.target, sizes or "static sizes"
    yield format_seconds(explanation.seconds), "measured" if explanation.is_measured else "predicted"
    yield (
        floor_share(explanation.floor_seconds, explanation.seconds),
        f"of the floor, {format_seconds(explanation.floor_seconds)}",
    )
    yield str(len(explanation.dispatches)), "dispatches"
    yield str(len(kernels)), f"launches of {len({kernel.part for kernel in kernels})} kernels"


def _table(titles: dict[str, str], rows: Iterable[Sequence[Child]]) -> Element:
    """`titles` gives each column's class."""
    head = tag("tr", (tag(f"th.{style}", title) for title, style in titles.items()))
    styles = [f"td.{style}" for style in titles.values()]
    return tag("table", head, (tag("tr", map(tag, styles, row)) for row in rows))


def _bar(kind: str, seconds: float, floor: float, longest: float) -> Element:
    """Solid up to the floor."""
    solid = tag("div", style=f"width:{min(1, floor / seconds) if seconds else 0:.1%}")
    return tag(f"div.bar.{kind}", solid, style=f"width:{seconds / longest if seconds else 0:.1%}")


def _shares(groups: Iterable[Sequence[DispatchFacts]], total: float) -> Element:
    rows: list[list[Child]] = []
    longest = 0.0
    for group in groups:
        x, seconds, floor = group[0], sum(x.seconds for x in group), sum(x.floor_seconds for x in group)
        longest = max(longest, seconds)
        link = tag(f"a.dot.{x.kind}", x.key.partition("_")[2], href=f"#{x.key}", title=printable(x.name))
        bar = _bar(x.kind, seconds, floor, longest)
        rows.append([link, str(len(group)), format_seconds(seconds), floor_share(seconds, total), bar])
    titles = {"dispatch": "name", "calls": "narrow", "time": "number", "share": "narrow", "solid: floor": "bars"}
    return tag("div.scroll", _table(titles, rows))


def _graph(dispatches: Sequence[DispatchFacts]) -> Element:
    """Each input has a row just above its first reader."""
    order = list(dict.fromkeys(x for position, y in enumerate(dispatches) for x in (*y.reads, position)))
    row_of = {node: row for row, node in enumerate(order)}
    longest = max((x.seconds for x in dispatches), default=0)

    def cells(node: int | str) -> list[Child]:
        if isinstance(node, str):
            return ["", printable(node), "input", "", "", ""]
        x = dispatches[node]
        link, ops = tag("a", printable(x.name), href=f"#{x.key}", title=x.key), printable(", ".join(x.source_ops))
        times = format_seconds(x.seconds), floor_share(x.floor_seconds, x.seconds)
        short = tag("span", printable(", ".join(name.rpartition("/")[2] for name in x.source_ops)), title=ops)
        return [str(node), link, short, *times, _bar(x.kind, x.seconds, x.floor_seconds, longest)]

    picture = charts.graph(
        ["input" if isinstance(node, str) else dispatches[node].kind for node in order],
        [[] if isinstance(node, str) else [row_of[x] for x in dispatches[node].reads] for node in order],
    )
    titles = {"": "narrow", "name": "name", "source ops": "soft", "time": "number", "of floor": "number"}
    return tag("div.graph.scroll", picture, _table(titles | {"solid: floor": "bars"}, map(cells, order)))


def _card(group: Sequence[DispatchFacts], target: Target, stages: dict[int, _Stages]) -> Element:
    """Dispatches with one key may differ in their arithmetic, and so in their kernels."""

    def kernel(facts: KernelFacts, dispatch: DispatchFacts) -> Element:
        return tag(
            "details.kernel",
            tag("summary", printable(text.kernel_title(facts))),
            _facts(text.kernel_rows(facts, dispatch)),
            tag("div.layouts", layout_figures(facts, target)),
            _code({"Dispatch": str(dispatch.call.dispatch), **stages[id(facts.part.lowering.workgroup)]}),
            **({"open": ""} if facts.runs else {}),
        )

    first, kernels = group[0], {y.part: (y, x) for x in reversed(group) for y in x.kernels}
    others = [("also", ", ".join(repr(x.name) for x in group[1:]))] if group[1:] else []
    return tag(
        "section",
        tag(f"h3.dot.{first.kind}", printable(first.name), f" and {len(group) - 1} more" * bool(others)),
        _facts([*text.dispatch_rows(first), *others]),
        (kernel(*pair) for pair in kernels.values()),
        id=first.key,
    )


def _facts(rows: Iterable[tuple[str, str]]) -> Element:
    return tag("dl", ((tag("dt", label), tag("dd", printable(value))) for label, value in rows))


def _code(stages: _Stages) -> Element:
    return tag("div.stages", (tag("details", tag("summary", title), tag("pre", x)) for title, x in stages.items()))


def _stages(recording: Recording, target: Target) -> tuple[_Stages, dict[int, _Stages]]:
    """Those of the whole program, and those of each kernel by the identity of its Tile IR."""
    program: _Stages = {}
    kernels: dict[int, _Stages] = defaultdict(dict)
    current, last = 0, ""
    for number, (stage, form, result) in enumerate(recording.records):
        current = id(result) if isinstance(result, Workgroup) else current
        if stage in _KERNEL_STAGES:
            kernels[current][_KERNEL_STAGES[stage]] = form.format(result)
        elif stage not in ("config", "code") and (code := form.format(result)) != last:
            program[f"{number} {stage}"] = last = code

    def assemble(stages: _Stages) -> None:
        if llvm := stages.get(_KERNEL_STAGES["llvm"]):
            stages["Assembly"] = compile_job(Job.of(llvm, target)._replace(assembly=True, is_linked=False)).decode()

    with ThreadPoolExecutor() as threads:
        list(threads.map(assemble, kernels.values()))
    return program, kernels
