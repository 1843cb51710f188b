"""Measured launches in the Trace Event Format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from typing import Any

from tilewright.config.lowering import format_fields
from tilewright.explanation.explaining import Explanation


def timeline_events(explanation: Explanation, title: str, process: int) -> Iterator[dict[str, Any]]:
    """One call, with each launch at its median. Whole nanoseconds keep the kernels exactly within their dispatch."""
    track = {"pid": process, "tid": process}
    yield {"ph": "M", "name": "process_name", **track, "args": {"name": title}}
    yield {"ph": "M", "name": "thread_name", **track, "args": {"name": explanation.target}}

    def span(name: str, category: str, start: int, length: int, **facts: object) -> dict[str, Any]:
        return {
            "ph": "X",
            "name": name,
            "cat": category,
            **track,
            "ts": start / 1e3,
            "dur": length / 1e3,
            "args": facts,
        }

    now = 0
    for x in explanation.dispatches:
        lengths = [
            (kernel, max(1, round(1e9 * kernel.measured_seconds))) for kernel in x.kernels if kernel.measured_seconds
        ]
        if not lengths:
            continue
        facts = {"key": x.key, "source_ops": x.source_ops, "operations": x.operations, "bytes": x.bytes}
        yield span(x.name, x.kind, now, sum(n for _, n in lengths), **facts, floor_microseconds=1e6 * x.floor_seconds)
        for kernel, length in lengths:
            config = format_fields(kernel.config.fields_unlike())
            yield span(kernel.name, "kernel", now, length, config=config, workgroups=kernel.workgroups)
            now += length
