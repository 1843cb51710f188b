"""Check and time a source, or each line of a file, optionally beside another library."""

import argparse
import sys
from typing import Any

from tilewright import devices
from tilewright.benchmark import measure
from tilewright.commands import report
from tilewright.commands.options import (
    FAILED,
    INTERRUPTED,
    add_compile_options,
    add_source_options,
    as_json,
    compile_options,
    refuse_overwriting,
    sources_of,
    write_text,
)
from tilewright.errors import Error
from tilewright.explanation.explaining import explain
from tilewright.explanation.timeline import timeline_events
from tilewright.measurement.peers import LIBRARIES, load_library
from tilewright.measurement.profile import refuse_untimed

_STANDARD_OUTPUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument("--against", choices=LIBRARIES, help="torch for driver lines, onnxruntime for ONNX files")
    parser.add_argument("--check-only", action="store_true", help="verify the results, and time nothing")
    parser.add_argument("--trace", metavar="FILE", help="time every launch, and write a trace that Perfetto opens")
    for name in report.FORMATS:
        parser.add_argument(
            f"--{name}",
            nargs="?",
            const=_STANDARD_OUTPUT,
            metavar="FILE",
            help=f"save the results as {name.upper()}; without FILE, print that instead of the table",
        )
    add_compile_options(parser)


def execute(parsed: argparse.Namespace) -> int:
    destinations = {name: path for name in report.FORMATS if (path := getattr(parsed, name))}
    if parsed.source is None and parsed.commands_file is None and len(destinations) == 1:
        [(name, path)] = destinations.items()  # in `bench --json SOURCE`, the flag took the source for its file
        parsed.source, destinations = None if path == _STANDARD_OUTPUT else path, {name: _STANDARD_OUTPUT}
    sources = sources_of(parsed)
    read = [parsed.commands_file, parsed.tuning_file, *(source for _, source in sources)]
    refuse_overwriting([*destinations.values(), parsed.trace], read)
    _check_machine(parsed)
    files = {name: path for name, path in destinations.items() if path != _STANDARD_OUTPUT}
    printed = next((name for name in destinations if name not in files), None)

    rows: list[report.Row] = []
    events: list[dict[str, Any]] = []
    interrupted = False

    def save() -> None:
        for name, path in files.items():
            write_text(path, report.FORMATS[name](rows))
        if parsed.trace:
            write_text(parsed.trace, as_json({"traceEvents": events, "displayTimeUnit": "ns"}))

    try:
        for position, (number, source) in enumerate(sources, 1):
            save()  # each time, so that a bad path shows at once and a crash loses one line at most
            print(f"[{position}/{len(sources)}] {source}", file=sys.stderr, flush=True)
            result = measure(source, parsed.against, parsed.check_only, **compile_options(parsed))
            rows.append(report.Row(number, result))
            if parsed.trace and not result.error:
                try:
                    events += timeline_events(
                        explain(source, measure=True, **compile_options(parsed)), source, position
                    )
                except Error as error:
                    result.error = f"cannot trace it: {error}"
            if result.error:
                place = f"{parsed.commands_file}, line {number}: " if number else ""
                print(f"tilewright: {place}{result.error}", file=sys.stderr, flush=True)
            if not printed and (number or not result.error):
                print(report.format_row(rows[-1]), flush=True)
    except KeyboardInterrupt:
        interrupted = True
        print(f"tilewright: interrupted after {len(rows)} of {len(sources)}", file=sys.stderr)
    finally:
        save()
    if printed:
        print(report.FORMATS[printed](rows), end="")
    elif parsed.commands_file:
        print(report.format_summary(rows))
    return INTERRUPTED if interrupted else FAILED if any(row.result.error for row in rows) else 0


def _check_machine(parsed: argparse.Namespace) -> None:
    """What would fail on every line is reported once."""
    target, device = devices.resolve(parsed.target, parsed.device)
    if device == devices.SIMULATOR and not parsed.check_only:
        raise Error("the simulator says nothing about time; add --check-only")
    if device != devices.SIMULATOR and (problem := devices.hardware_problem(target)):
        raise Error(f"cannot run {target.name} code here: {problem}; --device sim --check-only checks it")
    if parsed.trace:
        if parsed.check_only:
            raise Error("--trace times every launch, and --check-only times nothing; drop one")
        refuse_untimed(device)
    if parsed.against and not parsed.check_only:
        load_library(parsed.against, device)
