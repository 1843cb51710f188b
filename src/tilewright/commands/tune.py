"""Time the best-ranked configs of each dispatch on the device, and keep the winners for later compiles."""

import argparse
import sys
from typing import Any

from tilewright import api, devices
from tilewright.benchmark import describe
from tilewright.commands.options import (
    FAILED,
    INTERRUPTED,
    add_at_option,
    add_compile_options,
    add_json_option,
    add_source_options,
    as_json,
    compile_options,
    positive_seconds,
    sources_of,
)
from tilewright.config.keys import key_of
from tilewright.explanation.text import as_data, format_seconds, printable
from tilewright.trace import Trace
from tilewright.tuning.search import Job, Search, refuse_untunable
from tilewright.tuning.settings import USUAL_SECONDS, Tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument(
        "--budget",
        type=positive_seconds,
        default=USUAL_SECONDS,
        metavar="SECONDS",
        help="how long to spend on each source (default: %(default)g)",
    )
    add_at_option(parser, "dynamic sizes to tune for; may be repeated (default: all 64, and all 1)")
    add_compile_options(parser)
    add_json_option(parser)


def execute(parsed: argparse.Namespace) -> int:
    sources, tuning = sources_of(parsed), Tuning.of(parsed.budget, parsed.tuning_file, points=parsed.at)
    target, device = devices.resolve(parsed.target, parsed.device)
    refuse_untunable(tuning, target, device, parsed.split)
    searches: list[tuple[str, Search]] = []
    status = 0
    for position, (number, source) in enumerate(sources, 1):
        print(f"[{position}/{len(sources)}] {source}", file=sys.stderr, flush=True)
        try:
            options: dict[str, Any] = compile_options(parsed) | {"dump": (trace := Trace(parsed.dump))}
            model = api.compile(source, **options)
            searches.append((source, search := Search(model, api.programs_in(trace), tuning)))
            search.run()
        except KeyboardInterrupt:
            print("tilewright: interrupted; what was found so far is kept", file=sys.stderr)
            status = INTERRUPTED
            break
        except Exception as error:
            if not number:
                raise
            print(f"tilewright: {parsed.commands_file}, line {number}: {describe(error)}", file=sys.stderr)
            status = FAILED
    if parsed.json:
        rows = [{"source": source, **_fields(job)} for source, search in searches for job in search.jobs]
        print(as_json({"target": target.name, "tuning_file": str(tuning.path), "dispatches": rows}))
        return status
    for source, search in searches:
        print(*(printable(str(job)) for job in search.jobs), _total(source, search.jobs), sep="\n")
    print(f"the results are in {str(tuning.path)!r}")
    return status


def _fields(job: Job) -> dict[str, Any]:
    return {
        "name": job.call.name,
        "key": key_of(job.whole),
        "sizes": {symbol.name: size for symbol, size in job.sizes.items()},
        "calls": job.calls,
        "config": as_data(job.winner),
        "measured": as_data(job.measured),
        "problems": job.problems,
    }


def _total(source: str, jobs: list[Job]) -> str:
    timed = [(job.calls, x) for job in jobs if (x := job.measured)]
    if not timed:
        return f"{source}: nothing was timed"
    before = sum(calls * x.heuristic_microseconds for calls, x in timed) / 1e6
    after = sum(calls * x.microseconds for calls, x in timed) / 1e6
    counts = f"{sum(bool(job.winner) for job in jobs)} of {len(jobs)} dispatches are faster"
    times = f"{format_seconds(before)} -> {format_seconds(after)} ({before / after:.2f}x)"
    return f"{source}: {counts}; all, timed alone: {times}"
