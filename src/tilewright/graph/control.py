"""Control flow in Graph IR.

    region  = controls in order, assumptions, results, new values of sizes
    control = Read(tensor -> sizes) | Branch(selector, regions) | Loop(state, condition, region)

To the ops around it, what a control gives is an `Input`, and what it reads back is a size like any other. So no pass
needs to know of controls: `planning` cuts the graph at them, and compiles each straight piece alone. Nothing links a
size to the control that defines it, which is why controls are recorded in order while the graph is built.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilewright.errors import Error
from tilewright.graph import limits
from tilewright.graph.ir import Input, Tensor
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import Index, Symbol


class ValuesNeededError(Error):
    """The model can be compiled only once a call gives the values of these inputs and of these dynamic sizes."""

    def __init__(self, problem: str, inputs: list[str], sizes: list[str]) -> None:
        super().__init__(problem)
        self.inputs, self.sizes = inputs, sizes


@dataclass
class Region:
    controls: list[Control] = field(default_factory=list)
    assumptions: list[Index] = field(default_factory=list)  # they need hold only if the region runs
    results: list[Tensor] = field(default_factory=list)
    sizes: dict[Symbol, Index] = field(default_factory=dict)  # assigned together, at its end


@dataclass
class Read:
    source: Tensor  # one int64 for each size
    sizes: tuple[Symbol, ...]


@dataclass
class Branch:
    selector: Index  # the number of the arm to run; any greater one means the last
    arms: list[Region]
    captured: list[Tensor]
    results: list[Input]


@dataclass
class Loop:
    """While `condition` is positive, the body's results become the state, and those left over join the stacks."""

    condition: Index
    body: Region
    captured: list[Tensor]
    initial: list[Tensor]
    state: list[Input]
    stacks: list[Input]
    iteration: Symbol
    sizes: dict[Symbol, Index]  # assigned before the first iteration
    hidden: frozenset[Symbol]  # those of `sizes` that no op uses


Control = Read | Branch | Loop


class Recorder:
    def __init__(self, fixed: Mapping[str, int]) -> None:
        self.region, self.fixed = Region(), fixed
        self._prefix, self._loops = "@", 0
        self._uses: Counter[str] = Counter()

    @contextlib.contextmanager
    def label(self, name: str, is_repeatable: bool = False) -> Iterator[str]:
        """A unique start for the names of an op's sizes, and of those inside it.

        It does not depend on what is fixed or which arms are left out, so a second import can fix what a first has met.
        """
        outer = self._prefix
        label = outer + name
        if is_repeatable:  # the same region is built again, and its first version is dropped
            self._uses = Counter({x: n for x, n in self._uses.items() if not f"{x}/".startswith(f"{label}/")})
        self._uses[label] += 1
        label += f"#{self._uses[label]}" if self._uses[label] > 1 else ""
        self._prefix = f"{label}/"
        try:
            yield label
        finally:
            self._prefix = outer

    @contextlib.contextmanager
    def nested(self, is_loop: bool = False) -> Iterator[Region]:
        outer = self.region, self._loops
        limits.LOOP_NESTING.check(self._loops + is_loop, "the model")
        try:
            with collect_assumptions() as assumptions:
                self.region, self._loops = Region(assumptions=assumptions), self._loops + is_loop
                yield self.region
        finally:
            self.region, self._loops = outer


_recorder: ContextVar[Recorder] = ContextVar("recorder")


@contextlib.contextmanager
def record_controls(fixed: Mapping[str, int]) -> Iterator[list[Control]]:
    """`fixed` has values for some of the sizes that controls would compute."""
    token = _recorder.set(Recorder(fixed))
    try:
        yield recorder().region.controls
    finally:
        _recorder.reset(token)


def recorder() -> Recorder:
    return _recorder.get()
