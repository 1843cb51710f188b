"""The launch plan of a program with control flow: a small program whose calls are straight programs.

Its variables are sizes and numbered *values*. A value is a block of device memory that grows on demand; the first ones
are the inputs. An iteration of a loop, say, runs a segment, reads back whether to go on, and swaps the segment's
outputs with the values that hold the state.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.indexing.expression import Index, Symbol
from tilewright.program import Program


class Segment(NamedTuple):
    """A straight program, and the values that are its inputs and outputs. It takes its sizes from the plan's."""

    program: Program
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    segment: int


@dataclass(frozen=True)
class Read:
    """Waits for the value, and takes one int64 from it for each size."""

    value: int
    sizes: tuple[Symbol, ...]


@dataclass(frozen=True)
class Assign:
    sizes: dict[Symbol, Index]  # all at once


@dataclass(frozen=True)
class Copy:
    """The destination keeps what lies before the offset."""

    source: int
    destination: int
    offset_bytes: Index
    count_bytes: Index


@dataclass(frozen=True)
class Swap:
    first: int
    second: int


@dataclass(frozen=True)
class Require:
    """Unless all conditions are nonnegative, the call starts again with a program compiled for the `known` sizes."""

    conditions: Sequence[Index]
    known: tuple[Symbol, ...]


@dataclass(frozen=True)
class Branch:
    selector: Index  # any that is too great takes the last arm
    arms: tuple[Steps, ...]


@dataclass(frozen=True)
class Loop:
    condition: Index  # it goes on while this is positive
    body: Steps


Step = Run | Read | Assign | Copy | Swap | Require | Branch | Loop
Steps = tuple[Step, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedProgram(Program):
    """It has no launches, constants or workspace but those of its segments."""

    steps: Steps
    straight: tuple[Segment, ...]
    value_count: int
    results: tuple[int, ...]  # the value of each output

    @property
    def segments(self) -> tuple[Program, ...]:
        return tuple(segment.program for segment in self.straight)

    @cached_property
    def all_sizes(self) -> tuple[Symbol, ...]:
        """Those of the inputs come first."""
        computed = (size for step in _walk(self.steps) if isinstance(step, Read | Assign) for size in step.sizes)
        return tuple(dict.fromkeys([*self.sizes, *computed]))

    @cached_property
    def requirements(self) -> tuple[Require, ...]:
        return tuple(step for step in _walk(self.steps) if isinstance(step, Require))


def _walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.arms if isinstance(step, Branch) else [step.body] if isinstance(step, Loop) else []:
            yield from _walk(block)


def format_plan(program: PlannedProgram) -> str:
    def block(steps: Steps, indent: str) -> Iterator[str]:
        for step in steps:
            match step:
                case Branch():
                    for number, arm in enumerate(step.arms):
                        yield f"{indent}if {step.selector} is {number}:"
                        yield from block(arm, indent + "    ")
                case Loop():
                    yield f"{indent}while {step.condition} > 0:"
                    yield from block(step.body, indent + "    ")
                case Run():
                    _, inputs, outputs = program.straight[step.segment]
                    yield f"{indent}{step}: {list(inputs)} -> {list(outputs)}"
                case _:
                    yield f"{indent}{step}"

    return "\n".join([*block(program.steps, ""), f"return {list(program.results)}"])
