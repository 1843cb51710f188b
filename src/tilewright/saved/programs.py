"""A program as JSON, for the release that compiled it. No other reads it, so it may change freely.

It is a list of nodes, each a kind and then its parts. A part is a plain value, or `[n]` for an earlier node.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright import buffers, dtypes, plan, program
from tilewright.dtypes import Array
from tilewright.errors import VerificationError
from tilewright.indexing import expression
from tilewright.indexing.interning import Interned
from tilewright.program import Program

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, frozenset)}
_CLASSES = {
    name: kind
    for module in (buffers, dtypes, expression, plan, program)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and kind.__module__ == module.__name__
}


def encode(root: Program, number_of: Callable[[Array], int]) -> list[list[Any]]:
    nodes: list[list[Any]] = []
    known: dict[int, tuple[int, object]] = {}  # with the object itself, or another could take its id

    def part(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if id(value) not in known:
            nodes.append([type(value).__name__, *map(part, parts_of(value))])
            known[id(value)] = len(nodes) - 1, value
        return [known[id(value)][0]]

    def parts_of(value: Any) -> Any:
        if isinstance(value, bytes | np.ndarray):
            return [number_of(np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value)]
        if isinstance(value, dict):
            return value.items()
        if (kind := type(value)) not in (*_COLLECTIONS.values(), _CLASSES.get(kind.__name__)):
            raise VerificationError(f"internal error: a program that holds a {kind.__name__} cannot be saved")
        if isinstance(kind, Interned):
            return value._fields
        if dataclasses.is_dataclass(value):
            return [getattr(value, field.name) for field in dataclasses.fields(value)]
        return [value.value] if isinstance(value, enum.Enum) else value

    part(root)
    return nodes


def decode(nodes: list[list[Any]], arrays: Sequence[Array]) -> Program:
    values: list[Any] = []

    def build(name: str, parts: list[Any]) -> Any:
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        if name == "dict":
            return dict(parts)
        if name in ("bytes", "ndarray"):
            return arrays[parts[0]].tobytes() if name == "bytes" else arrays[parts[0]]
        if dataclasses.is_dataclass(kind := _CLASSES[name]) and not isinstance(kind, Interned):
            return kind(**{field.name: x for field, x in zip(dataclasses.fields(kind), parts, strict=True)})
        return kind(*parts)

    for name, *parts in nodes:
        values.append(build(name, [values[x[0]] if isinstance(x, list) else x for x in parts]))
    assert isinstance(values[-1], Program)
    return values[-1]
