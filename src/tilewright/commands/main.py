"""The `tilewright` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from tilewright import __version__
from tilewright.benchmark import describe
from tilewright.commands import bench, compiling, explain, run, targets, tune
from tilewright.commands.options import FAILED, INTERRUPTED

_COMMANDS = {"targets": targets, "compile": compiling, "run": run, "bench": bench, "tune": tune, "explain": explain}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tilewright", description="Compile tensor programs for NVIDIA GPUs and CPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(
            commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        parser.error(f'unrecognized arguments: {" ".join(unknown)}; a driver line goes in quotes, as in "conv -n 32"')
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name from a model need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = _COMMANDS[parsed.command].execute(parsed)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("tilewright: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all it wants; Python flushes once more on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print(f"tilewright: {describe(error)}", file=sys.stderr)
        return FAILED
    return status
