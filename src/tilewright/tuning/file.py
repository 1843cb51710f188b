"""The tuning file: TOML that people and the tuner both write. docs/tuning.md describes it.

Every release must read all that an earlier one wrote. So keys and config fields are only ever added, and a change that
an earlier release would misread takes a new `FORMAT`.
"""

from __future__ import annotations

import dataclasses
import fcntl
import functools
import json
import os
import tomllib
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.config.keys import KEY_PATTERN
from tilewright.config.lowering import LoweringConfig, Pair, format_fields, whole_numbers
from tilewright.errors import Error
from tilewright.files import replacing
from tilewright.targets import TARGETS, Target

FORMAT = 1
_ANY_CPU = "cpu"
_HEADER = f"""\
# Tilewright's tuning file. `tilewright explain` prints the key and the config of each dispatch.
# An entry that you write or change is yours: `tilewright tune` leaves it alone.
format = {FORMAT}
"""


@dataclass(frozen=True)
class Measured:
    units: int  # threads or multiprocessors; it serves no other count
    microseconds: float
    heuristic_microseconds: float
    tried: int
    untried: int

    @property
    def gain(self) -> float:
        return self.heuristic_microseconds / self.microseconds


@dataclass(frozen=True)
class Entry:
    key: str
    target: str
    config: LoweringConfig | None  # None if nothing beat the heuristics
    results: Pair | None = None  # the least and the most that it serves
    name: str = ""  # only for the reader
    measured: Measured | None = None  # None if a person wrote or changed it

    def serves(self, target: Target) -> bool:
        is_named = self.target == target.name or (self.target == _ANY_CPU and target.is_cpu)
        return is_named and (not self.measured or self.measured.units == target.units)

    @property
    def subject(self) -> tuple[object, ...]:
        """A later measurement of the same subject takes the place of an earlier one."""
        return self.key, self.target, self.results, self.measured and self.measured.units

    def __str__(self) -> str:
        head = {"name": self.name or None, "key": self.key, "target": self.target, "results": self.results}
        config = self.config and self.config.fields_unlike()
        measured = self.measured and vars(self.measured) | {"stamp": _stamp(head | {"config": config})}
        tables = {
            "[[dispatch]]": {name: value for name, value in head.items() if value},
            "[dispatch.config]": config,
            "[dispatch.measured]": measured,
        }
        return "".join(title + "\n" + format_fields(fields, "\n") + "\n" for title, fields in tables.items() if fields)


def _stamp(table: Mapping[str, Any]) -> str:
    """Tells an entry that is as the tuner left it from one that a person has changed."""
    decisive = [table.get(name) for name in ("key", "target", "results", "config")]
    return f"{zlib.crc32(json.dumps(decisive, sort_keys=True).encode()):08x}"


def read_entries(path: Path) -> tuple[Entry, ...]:
    """A file that is not there has none, nor has one in a folder that is closed to this user."""
    return _parse(_read(path), path)


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig") if os.path.exists(path) else ""
    except OSError as error:
        raise Error(f"cannot read {str(path)!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Error(f"{str(path)!r} is not UTF-8 text; save it as that") from None


@functools.lru_cache(maxsize=4)
def _parse(text: str, path: Path) -> tuple[Entry, ...]:
    place = repr(str(path))
    try:
        if not (document := tomllib.loads(text)):
            return ()
        if (version := document.get("format")) is None:
            raise Error(f"a tuning file starts with the line `format = {FORMAT}`")
        if whole_numbers("format", version, int) != FORMAT:
            raise Error(f"its format is {version}, and this release reads format {FORMAT}; upgrade Tilewright")
        tables = _table("the file", document, ("format", "dispatch")).get("dispatch", [])
        if not isinstance(tables, list):
            raise Error("each entry starts with [[dispatch]], in double brackets")
        entries = []
        for number, table in enumerate(tables, 1):
            place = place_of(path, number)
            entries.append(_entry(table))
        return tuple(entries)
    except (Error, tomllib.TOMLDecodeError) as error:
        raise Error(f"{place}: {error}") from None


def place_of(path: Path, number: int) -> str:
    return f"{str(path)!r}, entry {number}"


def _table(title: str, value: object, names: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Error(f"{title} must be a table, not {value!r}")
    if names and (unknown := [name for name in value if name not in names]):
        raise Error(f"{title} has no field {unknown[0]!r}; its fields are {', '.join(names)}")
    return value


def _entry(value: object) -> Entry:
    table = _table("an entry", value, [field.name for field in dataclasses.fields(Entry)])
    if missing := [name for name in ("key", "target") if name not in table]:
        raise Error(f"it lacks a {missing[0]}")
    key, target, targets = checked_key(table["key"]), table["target"], [_ANY_CPU, *TARGETS]
    if target not in targets:
        raise Error(f"there is no target {target!r}; use one of {', '.join(targets)}")
    results = whole_numbers("results", table.get("results"), Pair | None)
    if results and results[0] > results[1]:
        raise Error(f"results = {list(results)} is empty; give the least and then the most")
    config = LoweringConfig.of(_table("config", table["config"])) if "config" in table else None
    measured = _measured(table)
    if not config and not measured:
        raise Error("it lacks a [dispatch.config]")
    return Entry(key, target, config, results, str(table.get("name", "")), measured)


def _measured(entry: Mapping[str, Any]) -> Measured | None:
    names = [field.name for field in dataclasses.fields(Measured)]
    table = _table("measured", entry.get("measured", {}), [*names, "stamp"])
    if table.get("stamp") != _stamp(entry):
        return None
    for name in names:
        if "microseconds" not in name:
            whole_numbers(name, table.get(name), int)
        elif not isinstance(table.get(name), int | float) or not table[name] > 0:
            raise Error(f"{name} has {table.get(name)!r} where it takes a positive number")
    return Measured(*(table[name] for name in names))


def checked_key(key: object) -> str:
    if not isinstance(key, str) or not KEY_PATTERN.fullmatch(key):
        raise Error(f"{key!r} is not the key of a dispatch; `tilewright explain` prints them")
    return key


def write_entry(path: Path, entry: Entry | None) -> None:
    """Changes nothing else in the file, comments included. With no entry, it only starts the file."""
    try:
        (real := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(real.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # the file itself is replaced, and a lock would go with it
            _replace(real, _with_entry(_read(path), entry, path))
        finally:
            os.close(folder)
    except OSError as error:
        raise Error(f"cannot write {str(path)!r}: {error.strerror}") from None


def _with_entry(text: str, entry: Entry | None, path: Path) -> str:
    entries = _parse(text, path)
    text = (text if tomllib.loads(text) else _HEADER + text).removesuffix("\n") + "\n"
    if entry is None:
        return text
    earlier = [f"\n{x}" for x in entries if x.subject == entry.subject][-1:]
    before, found, after = text.rpartition(*earlier) if earlier else ("", "", "")
    text = f"{before}\n{entry}{after}" if found else f"{text}\n{entry}"  # one that was laid out anew stays, and loses
    _parse(text, path)  # entries that were written as an inline array cannot be added to
    return text


def _replace(path: Path, text: str) -> None:
    path.open("a").close()  # a read-only file is refused, and a new one gets the usual permissions
    with replacing(path) as file:
        os.fchmod(file.fileno(), path.stat().st_mode)
        file.write(text.encode())
