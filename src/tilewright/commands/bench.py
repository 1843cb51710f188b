"""Check and time a source, or each line of a file, optionally beside another library."""

import argparse
import functools
import sys

from tilewright import devices
from tilewright.commands import report
from tilewright.commands.options import (
    FAILED,
    INTERRUPTED,
    SOURCE_HELP,
    add_compile_options,
    compile_options,
    refuse_overwriting,
    whole_number,
    writing,
)
from tilewright.errors import Error
from tilewright.frontends.miopen.lines import read_commands_file
from tilewright.measurement.benchmark import measure
from tilewright.measurement.peers import LIBRARIES, load_library

_STANDARD_OUTPUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="?", help=SOURCE_HELP)
    parser.add_argument("--commands-file", metavar="FILE", help="a file with one driver line or ONNX path on each line")
    parser.add_argument(
        "--every",
        type=functools.partial(whole_number, least=1),
        default=1,
        metavar="N",
        help="take every Nth command of the file, starting with the first",
    )
    parser.add_argument("--against", choices=LIBRARIES, help="torch for driver lines, onnxruntime for ONNX files")
    parser.add_argument("--check-only", action="store_true", help="verify the results, and time nothing")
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
    sources = _sources(parsed)
    refuse_overwriting(destinations.values(), [parsed.commands_file, *(source for _, source in sources)])
    _check_machine(parsed)
    files = {name: path for name, path in destinations.items() if path != _STANDARD_OUTPUT}
    printed = next((name for name in destinations if name not in files), None)

    rows: list[report.Row] = []
    interrupted = False

    def save() -> None:
        for name, path in files.items():
            with writing(path) as file:
                file.write(report.FORMATS[name](rows).encode(errors="backslashreplace"))

    try:
        for position, (number, source) in enumerate(sources, 1):
            save()  # each time, so that a bad path shows at once and a crash loses one line at most
            print(f"[{position}/{len(sources)}] {source}", file=sys.stderr, flush=True)
            result = measure(source, parsed.against, parsed.check_only, **compile_options(parsed))
            rows.append(report.Row(number, result))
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


def _sources(parsed: argparse.Namespace) -> list[tuple[int | None, str]]:
    if (parsed.source is None) == (parsed.commands_file is None):
        raise Error("give either a SOURCE or --commands-file")
    if parsed.source is not None:
        return [(None, parsed.source)]
    if not (lines := read_commands_file(parsed.commands_file)):
        raise Error(f"{parsed.commands_file!r} has no commands, only blank lines and comments")
    return list(lines[:: parsed.every])


def _check_machine(parsed: argparse.Namespace) -> None:
    """What would fail on every line is reported once."""
    target, device = devices.resolve(parsed.target, parsed.device)
    if device == devices.SIMULATOR and not parsed.check_only:
        raise Error("the simulator says nothing about time; add --check-only")
    if device != devices.SIMULATOR and (problem := devices.hardware_problem(target)):
        raise Error(f"cannot run {target.name} code here: {problem}; --device sim --check-only checks it")
    if parsed.against and not parsed.check_only:
        load_library(parsed.against, device)
