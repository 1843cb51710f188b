"""The results of `bench` as text, CSV and JSON."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilewright.benchmark import Measurement, mean_speedup
from tilewright.commands.options import as_json

_FORMULA_STARTS = "=", "+", "-", "@"


class Row(NamedTuple):
    line: int | None  # in the commands file
    result: Measurement

    def fields(self) -> dict[str, Any]:
        return {"line": self.line, **dataclasses.asdict(self.result)}


def format_row(row: Row) -> str:
    result = row.result
    cells = [f"{row.line:>4}"] if row.line else []
    cells.append("FAILED" if result.error else "ok    ")
    if result.seconds:
        cells.append(
            f"{1e6 * result.seconds:10.1f} us  {result.teraflops:8.3f} TFLOP/s  {result.floor_share:4.0%} of floor"
        )
    if result.precision_error is not None:
        cells.append(f"error {result.precision_error:.1e} (worst {result.worst_precision_error:.1e}) against f32")
    if result.peer_seconds:
        cells.append(f"{result.peer:>12} {1e6 * result.peer_seconds:10.1f} us  {result.speedup:5.2f}x")
    return "  ".join([*cells, result.source])


def format_summary(rows: Sequence[Row]) -> str:
    results = [row.result for row in rows]
    summary = f"{sum(not result.error for result in results)} of {len(results)} ok"
    if mean := mean_speedup(results):
        least = min(result.speedup for result in results if result.speedup)
        summary += f"; speed-up over the peer: geometric mean {mean:.2f}x, least {least:.2f}x"
    return summary


def format_json(rows: Sequence[Row]) -> str:
    document = {
        "results": [row.fields() for row in rows],
        "failed": sum(bool(row.result.error) for row in rows),
        "geometric_mean_speedup": mean_speedup(row.result for row in rows),
    }
    return as_json(document) + "\n"


def format_csv(rows: Sequence[Row]) -> str:
    return as_csv(Row(None, Measurement("")).fields(), (row.fields().values() for row in rows))


def as_csv(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns)
    writer.writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


FORMATS = {"csv": format_csv, "json": format_json}
