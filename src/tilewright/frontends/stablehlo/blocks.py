"""A StableHLO program as plain data. Values are numbers, and every call is written out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tilewright.dtypes import DType


class Type(NamedTuple):
    dtype: DType
    parts: int  # 2 if complex
    shape: tuple[int | None, ...]


@dataclass(eq=False)
class Operation:
    name: str  # "add" for stablehlo.add, "chlo.erf", or "@target" for a custom call
    operands: tuple[int, ...]
    results: dict[int, Type]
    attributes: dict[str, Any]
    regions: tuple[Block, ...]
    location: str

    @cached_property
    def captured(self) -> tuple[int, ...]:
        """The values around it that its regions read."""
        return tuple(dict.fromkeys(value for region in self.regions for value in region.captured))


@dataclass(eq=False)
class Block:
    arguments: dict[int, Type]
    operations: tuple[Operation, ...]
    results: tuple[int, ...]

    @cached_property
    def reads(self) -> tuple[int, ...]:
        """A value appears once for each use."""
        return (*(value for x in self.operations for value in (*x.operands, *x.captured)), *self.results)

    @cached_property
    def captured(self) -> tuple[int, ...]:
        own = {*self.arguments, *(value for operation in self.operations for value in operation.results)}
        return tuple(value for value in self.reads if value not in own)
