"""Transposes a much-reused operand that a reduction would have to gather, such as a depthwise filter."""

import functools

from tilewright.buffers import Buffer, Space
from tilewright.config.sweep import Sweep
from tilewright.dispatch.ir import Call, Dispatch, Result, buffer_of, read
from tilewright.graph import interpreter, scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.scalar import Load
from tilewright.indexing.expression import ONE
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import flat_position, trip_count
from tilewright.targets import Target

_LEAST_REUSE = 64


def transpose_filters(calls: list[Call], target: Target) -> list[Call]:
    transposed = []
    for call in calls:
        for number, (load, loops) in enumerate(_gathered(call, target)):
            source = call.arguments[buffer_of(load)]
            buffer = Buffer(f"transposed{number}", load.dtype, trip_count(loops), Space.GLOBAL)
            if isinstance(source, Constant) and not any(
                symbol.is_size for symbol in load.symbols | buffer.size.symbols
            ):
                copy: Tensor = Constant(interpreter.evaluate(loops, load, {load.source: source.array}.__getitem__, {}))
            else:
                copy = Tensor(call.name, buffer.dtype, buffer.shape)
                dispatch = Dispatch(loops, (Result(buffer, flat_position(loops), load),))
                transposed.append(
                    Call(f"{call.name}: transposed filter", dispatch, {buffer_of(load): source, buffer: copy})
                )
            replacing = functools.partial(scalar.replace, replacements={load: read(buffer, flat_position(loops))})
            call = call.with_dispatch(call.dispatch.with_values(replacing), {buffer: copy})
        transposed.append(call)
    return transposed


def _gathered(call: Call, target: Target) -> list[tuple[Load, Loops]]:
    """Each such load, with its loops in the order that makes it contiguous."""
    sweep = Sweep(call.dispatch)
    if call.dispatch.contraction or len(sweep.reductions) != 1 or sweep.vector_axis or not sweep.rows:
        return []
    (node,), along, found = sweep.reductions, sweep.rows[-1], []
    for load in scalar.loads(node):
        uses = trip_count(loop for loop in sweep.rows if loop not in load.symbols)
        is_free = target.is_cpu and isinstance(call.arguments[buffer_of(load)], Constant) and not load.map.bounds
        is_gathered = along in load.symbols and load.map.indices[0].stride(along) is not ONE and not load.lookups
        if is_gathered and (is_free or not uses.is_below(_LEAST_REUSE)):
            found.append((load, tuple(loop for loop in (*node.loops, *sweep.rows) if loop in load.symbols)))
    return found
