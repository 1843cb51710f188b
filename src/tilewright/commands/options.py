"""What several commands share: their options, and how they print and save."""

import argparse
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from tilewright import api
from tilewright.errors import Error
from tilewright.frontends.miopen.lines import read_commands_file

FAILED, INTERRUPTED = 1, 130
SOURCE_HELP = 'an ONNX, .pt2, StableHLO or .tw file, or a MIOpen driver line in quotes, such as "convbfp16 -n 32 -F 4"'


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="?", help=SOURCE_HELP)
    parser.add_argument("--commands-file", metavar="FILE", help="a file with one driver line or ONNX path on each line")
    parser.add_argument(
        "--every",
        type=functools.partial(whole_number, least=1),
        default=1,
        metavar="N",
        help="take every Nth command of the file, starting with the first",
    )


def sources_of(parsed: argparse.Namespace) -> list[tuple[int | None, str]]:
    """Each with its line in the commands file."""
    if (parsed.source is None) == (parsed.commands_file is None):
        raise Error("give either a SOURCE or --commands-file")
    if parsed.source is not None:
        return [(None, parsed.source)]
    if not (lines := read_commands_file(parsed.commands_file)):
        raise Error(f"{parsed.commands_file!r} has no commands, only blank lines and comments")
    return list(lines[:: parsed.every])


def add_compile_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="what to generate code for (default: the best device present)")
    parser.add_argument("--device", help="cpu, cuda, hip, vulkan, or sim, the simulator (default: the target's own)")
    parser.add_argument("--precision", choices=api.PRECISIONS, help="the operand type of float32 contractions")
    parser.add_argument(
        "--split", type=_split, default="auto", help=f"how to split reductions: {', '.join(api.SPLITS)} or a number"
    )
    parser.add_argument(
        "--size", type=_size, action="append", default=[], metavar="NAME=N", help="fix a dynamic size; may be repeated"
    )
    parser.add_argument("--tuning-file", metavar="FILE", help="where configs are kept (default: in the cache's folder)")
    parser.add_argument("--dump", metavar="FOLDER", help="write the IR after every stage, and each stage's time")


def add_at_option(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--at", type=_sizes, action="append", default=[], metavar="NAME=N,...", help=meaning)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def compile_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `tilewright.compile`."""
    same = "target", "device", "precision", "split", "tuning_file", "dump"
    return {name: getattr(parsed, name) for name in same} | {"sizes": dict(parsed.size)}


def _split(text: str) -> str | int:
    try:
        return api.checked_split(int(text) if text.isdecimal() else text)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a whole number, as in batch=8")
    return name, int(value)


def _sizes(text: str) -> dict[str, int]:
    """A comma ends a size only after its number, as the names in a model may hold any character."""
    return dict(map(_size, re.sub(r"(=\d+), *", "\\1\0", text).split("\0")))


def positive_seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return float(text)


def whole_number(text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} or more")
    return int(text)


def as_json(document: object) -> str:
    return json.dumps(document, indent=2, allow_nan=False)


def refuse_overwriting(destinations: Iterable[str | None], sources: Iterable[str | None]) -> None:
    taken = set(map(os.path.realpath, filter(None, sources)))
    for path in filter(None, destinations):
        if os.path.realpath(path) in taken:
            raise Error(f"{path!r} is already an input or an output of this command; write to another file")
        taken.add(os.path.realpath(path))


@contextlib.contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    try:
        with open(path, "wb") as file:
            yield file
    except OSError as error:
        raise Error(f"cannot write {path!r}: {error.strerror or error}") from None


def write_text(path: str, text: str) -> None:
    with writing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
