"""Finds the command in text as people paste it: from a log, a shell script or a file of many."""

import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.errors import Error

COMMANDS = {
    operation + suffix: dtype
    for operation in ("conv", "gemm")
    for suffix, dtype in {"": DType.FLOAT32, "fp16": DType.FLOAT16, "bfp16": DType.BFLOAT16}.items()
}
_COMMENT = re.compile(r"(^|\s)#.*")  # not every #, as -# is a flag
_CONTINUATION = re.compile(r"\\[ \t]*\r?$", re.MULTILINE)
_UP_TO_DRIVER = re.compile(r".*MIOpenDriver(\.exe)?[\"']? ")
_FLAG = re.compile(r"(?<!\S)(-[A-Za-z!@#$%^_~]|--[A-Za-z])")


class Line(NamedTuple):
    number: int
    text: str


def _find_command(line: str) -> tuple[str, str]:
    """The word before the first flag, and the rest. What precedes the driver's name may have flags of its own."""
    text = " ".join(_CONTINUATION.sub("", _COMMENT.sub("", line)).split())
    text = text[driver.end() :] if (driver := _UP_TO_DRIVER.match(text)) else text
    first, _, rest = text.partition(" ")
    if flag := _FLAG.search(text):
        before = text[: flag.start()].rstrip().rpartition(" ")[2]
        if before in COMMANDS or first not in COMMANDS:
            return before, text[flag.start() :]
    return (first, rest) if first in COMMANDS else (text, "")


def is_line(text: str) -> bool:
    """Whether `text` is meant as a driver line, right or wrong, and not as a path."""
    command, flags = _find_command(text)
    return not os.path.isfile(text) and (command in COMMANDS or len(flags.split()) > 1)


def split_line(line: str) -> tuple[str, list[str]]:
    """The command, and the words after it."""
    command, flags = _find_command(line)
    if command not in COMMANDS:
        raise Error(f"{command!r} is not a supported command; put one of {', '.join(COMMANDS)} before the flags")
    try:
        return command, shlex.split(flags)
    except ValueError as error:
        raise Error(f"the flags cannot be split into words: {str(error).lower()}") from None


def read_commands_file(path: str | os.PathLike[str]) -> list[Line]:
    """The lines that are neither blank nor comments. One that ends in a backslash goes on in the next."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {os.fspath(path)!r}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise Error(f"{os.fspath(path)!r} is not UTF-8 text; save it as UTF-8") from None
    lines: list[Line] = []
    continues = False
    for number, physical in enumerate(text.split("\n"), 1):
        content, ends_in_backslash = _CONTINUATION.subn("", _COMMENT.sub("", physical))
        start, head = lines.pop() if continues else (number, "")
        lines.append(Line(start, f"{head} {content.strip()}".strip()))
        continues = bool(ends_in_backslash)
    return [line for line in lines if line.text]
