"""The printer and the verifier of Thread IR."""

from collections.abc import Iterator

import numpy as np

from tilewright.arithmetic import OPERATIONS, TRANSCENDENTAL
from tilewright.errors import verify_that
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.layout import element_of
from tilewright.indexing.maps import IndexMap
from tilewright.thread import ir
from tilewright.thread.ir import Address, Block, Kernel, Operand, Operation, Value


def format_kernel(kernel: Kernel) -> str:
    numbers: dict[Value, int] = {}

    def name(operand: Operand) -> str:
        if isinstance(operand, Value):
            return f"{'$' if operand.mutable else '%'}{numbers.setdefault(operand, len(numbers))}"
        return f"&{operand.buffer.name}[{operand.offset}]" if isinstance(operand, Address) else str(operand)

    def right_side(operation: Operation) -> str:
        match operation:
            case ir.Constant():
                return str(np.frombuffer(operation.bits, operation.result.dtype.numpy)[0])
            case ir.IndexOf():
                return f"index {operation.index}"
            case ir.Test():
                return " and ".join(map(str, operation.bounds))
            case ir.Compute():
                return f"{operation.operation} {', '.join(map(name, operation.operands))}"
            case ir.Extract():
                return f"{name(operation.vector)}[{operation.start}:]"
            case ir.Load():
                return f"{operation.buffer.name}{IndexMap((operation.offset,), operation.bounds)}"
            case ir.Store():
                place = IndexMap((operation.offset,), operation.bounds)
                return f"{operation.buffer.name}{place} {operation.combiner or ''}= {name(operation.value)}"
            case ir.Let():
                return f"let {operation.variable} = {name(operation.value)}"
            case ir.For():
                return f"for {operation.variable} in range({operation.start}, {operation.stop}, {operation.step}):"
            case ir.If():
                return f"if {name(operation.condition)}:"
            case ir.Intrinsic():
                settings = (f"{key}={value}" for key, value in operation.attributes.items())
                return f"{operation.name}({', '.join([*map(name, operation.operands), *settings])})"

    def lines(block: Block, indent: str) -> Iterator[str]:
        for operation in block:
            results = ", ".join(
                f"{name(x)}: {x.dtype}" + f"x{x.width}" * (x.width > 1) for x in ir.values_written(operation)
            )
            yield f"{indent}{results}{results and ' = '}{right_side(operation)}"
            if isinstance(operation, ir.For | ir.If):
                yield from lines(operation.body, indent + "  ")
            if isinstance(operation, ir.If) and operation.otherwise:
                yield f"{indent}else:"
                yield from lines(operation.otherwise, indent + "  ")

    heading = f"kernel of {kernel.workgroup.extent} workgroups of {kernel.subgroup.extent} x {kernel.lane.extent} lanes"
    staged = (f"{buffer} at byte {offset}" for buffer, offset in kernel.staged.items())
    return "\n".join([heading, *map(str, kernel.parameters), *staged, *lines(kernel.body, "")])


def verify_kernel(kernel: Kernel) -> None:
    _verify_block(
        kernel,
        kernel.body,
        {kernel.workgroup, kernel.subgroup, kernel.lane, ir.STAGED_BASE, ir.IS_INDEPENDENT, ir.AHEAD_SHARE},
        set(),
    )


def _verify_block(kernel: Kernel, block: Block, outer: set[Symbol | Value], assigned: set[Value]) -> None:
    scope = set(outer)
    for operation in block:
        read, written = ir.values_read(operation), ir.values_written(operation)
        width = max((value.width for value in (*read, *written)), default=1)
        for index in ir.indices_of(operation):
            verify_that(index.variables - scope <= {element_of(width)}, f"{index} uses a variable that is not in scope")
        verify_that(
            all(value in (assigned if value.mutable else scope) for value in read),
            f"{operation} reads an undefined value",
        )
        verify_that(all(value.mutable or value not in scope for value in written), f"{operation} redefines a value")
        scope.update(written)
        assigned.update(written)
        match operation:
            case ir.Let():
                scope.add(operation.variable)
            case ir.For():
                _verify_block(kernel, operation.body, scope | {operation.variable}, assigned)
            case ir.If():
                _verify_block(kernel, operation.body, scope, assigned)
                _verify_block(kernel, operation.otherwise, scope, assigned)
            case ir.Load(value, buffer) | ir.Store(value, buffer):
                verify_that(buffer in kernel.parameters or buffer in kernel.staged, f"{buffer} is not declared")
                verify_that(value.dtype is buffer.dtype, f"{buffer} is accessed as {value.dtype}")
            case ir.Compute(result, "join", operands):
                verify_that(sum(operand.width for operand in operands) == result.width, f"{operation} loses elements")
            case ir.Compute(result, name, operands):
                verify_that(name == "move" or name in OPERATIONS.keys() - TRANSCENDENTAL, f"no target has {name}")
                verify_that(
                    all(operand.width in (1, result.width) for operand in operands), f"{operation} mixes widths"
                )
            case ir.Intrinsic():
                _verify_signature(operation)


def _verify_signature(intrinsic: ir.Intrinsic) -> None:
    verify_that(intrinsic.name in ir.INTRINSICS, f"unknown intrinsic {intrinsic.name}")
    expected = ir.INTRINSICS[intrinsic.name].split()
    kinds = ["Index" if isinstance(operand, Index) else type(operand).__name__ for operand in intrinsic.operands]
    if expected[-1:] == ["..."]:
        expected[-1:] = expected[-2:-1] * (len(kinds) - len(expected) + 1)
    verify_that(kinds == expected, f"{intrinsic.name} takes {expected}, not {kinds}")
