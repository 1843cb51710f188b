"""An explanation as text, and as the plain data of JSON."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tilewright.config.lowering import format_fields
from tilewright.explanation.explaining import Explanation
from tilewright.explanation.facts import DispatchFacts, KernelFacts

_ORIGINS = {"heuristics": "from the heuristics", "tuned": "tuned", "given": "as given"}


def as_data(value: Any) -> Any:
    """A field that is left out of `repr` is the compiler's own."""
    if dataclasses.is_dataclass(value):
        return {x.name: as_data(getattr(value, x.name)) for x in dataclasses.fields(value) if x.repr}
    return list(map(as_data, value)) if isinstance(value, list) else value


def printable(text: str) -> str:
    """A name from a model may hold line breaks and a terminal's escape codes."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.{1 if seconds >= 1e-6 else 3}f} us"


def format_count(count: float, unit: str) -> str:
    power = sum(count >= 999.5 * 1000**n for n in range(5))
    return f"{count / 1000**power:.3g} {['', *'kMGTP'][power]}{unit}"


def floor_share(floor: float, seconds: float) -> str:
    return f"{floor / seconds:.0%}" if seconds else "none"


def format_explanation(explanation: Explanation) -> str:
    lines = []
    for position, dispatch in enumerate(explanation.dispatches):
        lines.append(f"{position:<4} {dispatch.name!r}")
        lines += (f"     {label:<10} {text}" for label, text in dispatch_rows(dispatch))
        for kernel in dispatch.kernels:
            lines.append(f"     {'kernel':<10} {kernel_title(kernel)}")
            lines += (f"       {label:<10} {text}" for label, text in kernel_rows(kernel, dispatch))
        lines.append("")
    return "\n".join(map(printable, [*lines, *_where_time_goes(explanation), summary(explanation)]))


def _where_time_goes(explanation: Explanation) -> Iterator[str]:
    """Equal dispatches are added up."""
    groups = by_key(explanation)
    if len(explanation.dispatches) > 1 and explanation.seconds:
        yield f"share  calls  {'total':>10}  of floor  key, and the first name"
        for key, group in groups.items():
            seconds, floor = sum(x.seconds for x in group), sum(x.floor_seconds for x in group)
            figures = f"{seconds / explanation.seconds:5.1%}  {len(group):5}  {format_seconds(seconds):>10}"
            yield f"{figures}  {floor_share(floor, seconds):>8}  {key} {group[0].name!r}"


def by_key(explanation: Explanation) -> dict[str, list[DispatchFacts]]:
    """Those that take longest together come first."""
    groups: dict[str, list[DispatchFacts]] = {}
    for dispatch in explanation.dispatches:
        groups.setdefault(dispatch.key, []).append(dispatch)
    return dict(sorted(groups.items(), key=lambda item: -sum(x.seconds for x in item[1])))


def summary(explanation: Explanation) -> str:
    sizes = ", ".join(f"{name} = {size}" for name, size in explanation.sizes.items())
    count = len(explanation.dispatches)
    return (
        f"{count} dispatch{'es' * (count != 1)} on {explanation.target}{sizes and f', at {sizes}'}: "
        f"{format_seconds(explanation.seconds)} {'measured' if explanation.is_measured else 'predicted'}, "
        f"floor {format_seconds(explanation.floor_seconds)}"
    )


def dispatch_rows(dispatch: DispatchFacts) -> Iterator[tuple[str, str]]:
    yield "key", " + ".join([dispatch.key, *dispatch.bundled_keys])
    yield "ops", ", ".join(map(repr, dispatch.source_ops)) or "none; the compiler added it"
    yield "config", f"{format_fields(dispatch.config.fields_unlike())} ({_ORIGINS[dispatch.config_origin]})"
    yield "splits", str(dispatch.splits)
    work = f"{format_count(dispatch.operations, 'FLOP')}, {format_count(dispatch.bytes, 'B')}"
    yield (
        "work",
        f"{dispatch.results} results, {work}; floor {format_seconds(dispatch.floor_seconds)}, by {dispatch.bound}",
    )
    times = {"measured": dispatch.measured_seconds, "predicted": dispatch.predicted_seconds}
    figures = ", ".join(f"{format_seconds(x)} {name}" for name, x in times.items() if x is not None)
    yield "time", f"{figures}; {floor_share(dispatch.floor_seconds, dispatch.seconds)} of floor"


def kernel_title(kernel: KernelFacts) -> str:
    conditions = " and ".join(kernel.conditions)
    return f"{kernel.name}{conditions and f', if {conditions}'}{'' if kernel.runs else ' (not at these sizes)'}"


def kernel_rows(kernel: KernelFacts, dispatch: DispatchFacts) -> Iterator[tuple[str, str]]:
    if kernel.config != dispatch.config:
        yield "config", format_fields(kernel.config.fields_unlike())
    value = f" = {kernel.workgroups}" if kernel.runs and isinstance(kernel.workgroup_count, str) else ""
    yield "workgroups", f"{kernel.workgroup_count}{value}" + f", of {kernel.threads} threads" * (kernel.threads > 1)
    memory = f"{kernel.shared_memory_bytes} bytes of {'shared memory' if kernel.threads > 1 else 'scratch'}"
    conflicts = f", {kernel.bank_conflicts:g} bank conflicts" * (kernel.threads > 1)
    yield "resources", f"{kernel.registers} of {kernel.register_limit} registers planned, {memory}{conflicts}"
    for tile in kernel.tiles:
        yield tile.name, f"{tile.dtype}{list(tile.shape)}, {tile.copy}, {tile.swizzle or 'no swizzle'}"
    if kernel.measured_seconds and sum(x.runs for x in dispatch.kernels) > 1:
        yield "time", f"{format_seconds(kernel.measured_seconds)} measured"
