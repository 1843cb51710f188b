"""How large and how deep a model may be. Each limit is checked before the work that it bounds; see docs/errors.md."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from tilewright.errors import Error

Body = TypeVar("Body")


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, count: int, what: str) -> None:
        if count > self.most:
            raise Error(f"{what} has {count:,} {self.unit}; the limit is {self.most:,}")


RANK = Limit(64, "axes")  # NumPy's own
ELEMENTS = Limit(2**48, "elements")  # no address space holds more, and offsets stay far from overflow
LIST = Limit(10_000, "entries")  # of what is unrolled: a list of sizes or axes, a sequence, a row to compare
TRANSFORM = Limit(2**24, "points")  # its roots of unity are tables
OPERATIONS = Limit(1_000_000, "ops once its calls are written out")
NESTING = Limit(64, "levels of calls and regions")
BRACKETS = Limit(512, "levels of brackets")  # in the text of a program
LOOP_NESTING = Limit(8, "levels of loops")  # each level builds all those inside it two or three times


def check_expansion(
    main: Body, functions: Mapping[str, Body], contents: Callable[[Body], Iterable[tuple[str, list[Body]]]]
) -> None:
    """Forty functions that each call the next twice are a short file. `contents` gives each op's callee and regions."""
    known: dict[str, tuple[int, int] | None] = {}  # None while it is being measured

    def measure(body: Body, depth: int) -> tuple[int, int]:
        """Its ops, and the levels below it."""
        NESTING.check(depth, "a part of the model")
        count = height = 0
        for callee, regions in contents(body):
            inner = [measure(region, depth + 1) for region in regions]
            inner += [measure_function(callee, depth + 1)] if callee in functions else []
            count += 1 + sum(ops for ops, _ in inner)
            height = max([height, *(levels + 1 for _, levels in inner)])
        return count, height

    def measure_function(name: str, depth: int) -> tuple[int, int]:
        if name not in known:
            known[name] = None
            known[name] = measure(functions[name], depth)
        if (extent := known[name]) is None:
            raise Error(f"function {name!r} calls itself")
        return extent

    count, height = measure(main, 0)
    NESTING.check(height, "the model")
    OPERATIONS.check(count, "the model")
