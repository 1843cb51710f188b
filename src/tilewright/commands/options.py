"""What several commands share: their options, and how they print and save."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

from tilewright import api
from tilewright.errors import Error

FAILED, INTERRUPTED = 1, 130
SOURCE_HELP = 'an ONNX, .pt2 or StableHLO file, or a MIOpen driver line in quotes, such as "convbfp16 -n 32 -c 64 -F 4"'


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
    parser.add_argument("--dump", metavar="FOLDER", help="write the IR after every stage, and each stage's time")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def compile_options(parsed: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `tilewright.compile`."""
    same = "target", "device", "precision", "split", "dump"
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
