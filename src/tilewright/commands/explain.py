"""Show what each dispatch of a source computes, how it is tiled, and how long it takes against its floor."""

import argparse

from tilewright.commands import report
from tilewright.commands.options import (
    SOURCE_HELP,
    add_at_option,
    add_compile_options,
    add_json_option,
    as_json,
    compile_options,
    refuse_overwriting,
    write_text,
)
from tilewright.config.lowering import format_fields
from tilewright.explanation.explaining import Explanation, explain
from tilewright.explanation.page import format_page
from tilewright.explanation.text import as_data, format_explanation, printable, summary

_COLUMNS = (
    *("name", "key", "kind", "source_ops", "config", "config_origin", "workgroup_count", "splits", "swizzles"),
    *("bank_conflicts", "registers", "shared_memory_bytes", "operations", "bytes", "floor_seconds"),
    *("predicted_seconds", "measured_seconds"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    add_at_option(parser, "the dynamic sizes that counts and times are for (default: 1); the code stays dynamic")
    parser.add_argument("--measure", action="store_true", help="run it on random inputs, and time every launch")
    parser.add_argument("--html", metavar="FILE", help="write one page with the graph, a roofline, layouts and code")
    parser.add_argument("--csv", metavar="FILE", help="write one row for each dispatch")
    add_compile_options(parser)
    add_json_option(parser)


def execute(parsed: argparse.Namespace) -> int:
    refuse_overwriting([parsed.html, parsed.csv], [parsed.source, parsed.tuning_file])
    at = {name: size for sizes in parsed.at for name, size in sizes.items()}
    explanation = explain(parsed.source, at=at, measure=parsed.measure, **compile_options(parsed))
    if parsed.html:
        write_text(parsed.html, format_page(explanation, parsed.source))
    if parsed.csv:
        write_text(parsed.csv, _format_csv(explanation))
    if parsed.json:
        print(as_json(as_data(explanation)))
    else:
        print(printable(summary(explanation)) if parsed.html or parsed.csv else format_explanation(explanation))
    return 0


def _format_csv(explanation: Explanation) -> str:
    rows = []
    for x in explanation.dispatches:
        texts = {"source_ops": ", ".join(x.source_ops), "swizzles": ", ".join(x.swizzles)}
        fields = vars(x) | texts | {"config": format_fields(x.config.fields_unlike())}
        rows.append([fields[name] for name in _COLUMNS])
    return report.as_csv(_COLUMNS, rows)
