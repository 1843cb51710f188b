"""The driver's flags, with its own names and defaults."""

import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error

_LARGEST = 2**31 - 1  # the driver reads its numbers as C ints


@dataclass(frozen=True)
class Flag:
    name: str
    letter: str
    default: Any = None
    read: Callable[[str], Any] = str  # raises an Error that says what would work


def _integer(least: int, most: int = _LARGEST) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) <= len(str(_LARGEST)) and least <= int(text) <= most):
            raise Error(f"use a whole number from {least} to {most}")
        return int(text)

    return read


def _real(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise Error("use a finite number, such as 0.5")
    return value


def _one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in choices:
            raise Error(f"use {' or '.join(choices)}")
        return text

    return read


def _unsupported(name: str, letter: str, harmless: str, advice: str = "leave it out") -> Flag:
    """A flag that changes the result unless it has the value `harmless`."""

    def read(text: str) -> None:
        if text != harmless:
            raise Error(f"it would change the result and is not supported; {advice}")

    return Flag(name, letter, None, read)


def _spatial(name: str, letters: str, default: int, least: int) -> Iterator[Flag]:
    for axis, letter in zip("dhw", letters, strict=True):
        yield Flag(f"{name}_{axis}", letter, default, _integer(least))


# These steer the driver's own timing, checks and choice of kernel. Their values are read and never used.
_IGNORED = tuple(
    Flag(name, letter)
    for name, letter in {"iter": "i", "time": "t", "wall": "w", "verify": "V", "gpubuffer_check": "~"}.items()
)
_IGNORED_BY_CONVOLUTIONS = tuple(
    Flag(name, letter)
    for name, letter in {
        "verification_cache": "C",
        "search": "s",
        "solution": "S",
        "printconv": "P",
        "dump_output": "o",
        "gpualloc": "G",
    }.items()
)

CONVOLUTION_FLAGS = (
    Flag("forw", "F", 0, _integer(0, 7)),
    Flag("batchsize", "n", 100, _integer(1)),
    Flag("in_channels", "c", 3, _integer(1)),
    Flag("out_channels", "k", 32, _integer(1)),
    Flag("group_count", "g", 1, _integer(0)),
    Flag("bias", "b", 0, _integer(0)),
    Flag("mode", "m", "conv", _one_of("conv", "trans")),
    Flag("pad_mode", "z", "default", _one_of("default", "same", "valid")),
    Flag("spatial_dim", "_", None, _integer(1, 3)),
    Flag("in_layout", "I"),
    Flag("fil_layout", "f"),
    Flag("out_layout", "O"),
    *_spatial("in", "!HW", 32, least=1),
    *_spatial("fil", "@yx", 3, least=1),
    *_spatial("conv_stride", "#uv", 1, least=1),
    *_spatial("dilation", "^lj", 1, least=1),
    *_spatial("pad", "$pq", 0, least=0),
    *_spatial("trans_output_pad", "%YX", 0, least=0),
    _unsupported("pad_val", "r", "0"),
    _unsupported("tensor_vect", "Z", "0"),
    _unsupported("vector_length", "L", "1"),
    _unsupported("in_cast_type", "U", "-1"),
    _unsupported("wei_cast_type", "R", "-1"),
    _unsupported("out_cast_type", "T", "-1"),
    *(
        _unsupported(name, letter, "", "leave it out and pass the data as an input")
        for name, letter in {"in_data": "d", "weights": "e", "in_bias": "a", "dout_data": "D"}.items()
    ),
    *_IGNORED,
    *_IGNORED_BY_CONVOLUTIONS,
)

MATRIX_PRODUCT_FLAGS = (
    Flag("forw", "F", 1, _integer(0, 1)),
    Flag("batch_count", "b", 1, _integer(1)),
    Flag("a_h", "m", 256, _integer(1)),
    Flag("b_w", "n", 256, _integer(1)),
    Flag("a_w", "k", 256, _integer(1)),
    Flag("alpha", "A", 1.0, _real),
    Flag("beta", "B", 0.0, _real),
    Flag("transA", "u", 0, _integer(0)),
    Flag("transB", "v", 0, _integer(0)),
    Flag("isColMajor", "C", 0, _integer(0)),
    *_IGNORED,
)


def read_flags(words: Sequence[str], flags: Sequence[Flag]) -> dict[str, Any]:
    """The values that `words` give, by the flags' long names. Of two values for one flag, the last counts."""
    spellings = {spelling: flag for flag in flags for spelling in (f"-{flag.letter}", f"--{flag.name}")}
    values = {}
    remaining = iter(words)
    for word in remaining:
        spelling, joined, text = word.partition("=")
        if spelling not in spellings:
            close = difflib.get_close_matches(spelling, spellings, n=1, cutoff=0.8)
            advice = f"did you mean {close[0]}?" if close else "write flags and values in pairs, as in -n 32"
            raise Error(f"{spelling!r} is not a flag of this command; {advice}")
        value = text if joined else next(remaining, None)
        if value is None or value in spellings:
            raise Error(f"{spelling} needs a value")
        flag = spellings[spelling]
        try:
            values[flag.name] = flag.read(value)
        except Error as error:
            raise Error(f"-{flag.letter} (--{flag.name}) is {value!r}: {error}") from None
    return values


def with_defaults(given: dict[str, Any], flags: Sequence[Flag]) -> dict[str, Any]:
    return {flag.name: flag.default for flag in flags} | given
