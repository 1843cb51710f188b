"""Appends operations to the block that is open."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.dtypes import DType
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.maps import Bound, open_bounds
from tilewright.thread import ir
from tilewright.thread.ir import Operand, Operation, Value


class Builder:
    def __init__(self) -> None:
        self.block: list[Operation] = []

    def add(self, operation: Operation) -> None:
        self.block.append(operation)

    def compute(self, operation: str, dtype: DType, *operands: Value) -> Value:
        widths = [operand.width for operand in operands]
        result = Value(dtype, sum(widths) if operation == "join" else max(widths))
        self.add(ir.Compute(result, operation, operands))
        return result

    def move(self, destination: Value, source: Value) -> Value:
        self.add(ir.Compute(destination, "move", (source,)))
        return destination

    def extract(self, vector: Value, start: int, width: int) -> Value:
        if vector.width in (1, width):
            return vector
        result = Value(vector.dtype, width)
        self.add(ir.Extract(result, vector, start))
        return result

    def index(self, index: Index, dtype: DType = DType.INT32) -> Value:
        result = Value(dtype)
        self.add(ir.IndexOf(result, index))
        return result

    def test(self, *bounds: Bound) -> Value:
        result = Value(DType.BOOL)
        self.add(ir.Test(result, bounds))
        return result

    def call(self, name: str, *operands: Operand, results: Sequence[Value] = (), **attributes: Any) -> None:
        self.add(ir.Intrinsic(name, operands, tuple(results), attributes))

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Operation]]:
        outer, self.block = self.block, []
        try:
            yield self.block
        finally:
            self.block = outer

    @contextlib.contextmanager
    def when(self, *conditions: Bound | Value) -> Iterator[None]:
        """Either one value, or bounds that must all hold."""
        bounds = open_bounds(condition for condition in conditions if isinstance(condition, Bound))
        condition = self.test(*bounds) if bounds else next((x for x in conditions if isinstance(x, Value)), None)
        with self.nested() as body:
            yield
        self.block += [ir.If(condition, tuple(body))] if condition else body

    @contextlib.contextmanager
    def in_one_lane(self, *subgroup: Bound) -> Iterator[None]:
        """All lanes must get here. Had we tested the lane's number, the assembler would loop over the active ones."""
        with self.when(*subgroup):
            self.call("elect", results=[is_elected := Value(DType.BOOL)])
            with self.when(is_elected):
                yield

    @contextlib.contextmanager
    def loop(self, variable: Symbol, start: Index, stop: Index, step: Index, unroll: int = 1) -> Iterator[None]:
        with self.nested() as body:
            yield
        self.add(ir.For(variable, start, stop, step, tuple(body), unroll))
