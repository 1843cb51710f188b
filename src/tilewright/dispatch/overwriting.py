"""Computes an output into the memory of the input that it replaces.

The output's first call must come after all others that read the input, and may itself read only the element that it is
about to store. What it would store unchanged it leaves alone, so a scatter touches only its updates. Where that cannot
be arranged, the output is an intermediate, and a last call copies it.
"""

import dataclasses

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.ir import Call, Dispatch, Result, read
from tilewright.graph import scalar
from tilewright.graph.ir import Graph, Tensor
from tilewright.graph.scalar import Apply, Within
from tilewright.indexing.expression import variable


def overwrite_inputs(calls: list[Call], graph: Graph) -> list[Call]:
    calls = list(calls)
    for name, old in graph.overwrites.items():
        if not _share(calls, graph.outputs[name], old):
            calls.append(_copy(graph.outputs[name], old))
    return [call for call in calls if call.dispatch.results]


def _share(calls: list[Call], new: Tensor, old: Tensor) -> bool:
    """Rewrites `calls`, if the two can be one."""
    users = [
        number for number, call in enumerate(calls) if new in call.writes or new in call.reads or old in call.reads
    ]
    shared = {number: _with_one_buffer(calls[number], new, old) for number in users}
    if writers := [number for number in users if old in shared[number].writes]:
        first, last = writers[0], max((number for number in users if old in calls[number].reads), default=0)
        writer, passed = calls[first], calls[first + 1 : last + 1]
        if any(x.writes & writer.reads or writer.writes & (x.reads | x.writes) for x in passed):
            return False
        if old in writer.reads and not _reads_only_what_it_stores(shared[first], old):
            return False
    for number, call in shared.items():
        calls[number] = call
    if writers and first < last:
        calls.insert(last, calls.pop(first))
    return True


def _with_one_buffer(call: Call, new: Tensor, old: Tensor) -> Call:
    arguments = {buffer: old if tensor is new else tensor for buffer, tensor in call.arguments.items()}
    call = Call(call.name, call.dispatch, arguments, call.sources)
    call = call.with_buffers_of(call)
    results = (_changes(result) for result in call.dispatch.results if result.value is not result.destination)
    return call.with_dispatch(dataclasses.replace(call.dispatch, results=tuple(results)), {})


def _changes(result: Result) -> Result:
    match result.value:
        case Apply("select", _, (Within(bounds), part, rest)) if rest is result.destination:
            return dataclasses.replace(result, value=part, bounds=result.bounds + bounds)
    return result


def _reads_only_what_it_stores(call: Call, tensor: Tensor) -> bool:
    """A sweep without columns has loaded all that a row needs before it stores any of its results."""
    dispatch = call.dispatch
    (result, *others) = (x for x in dispatch.results if call.arguments[x.buffer] is tensor)
    loads = {load for load in scalar.loads(*dispatch.values) if load.source is result.buffer}
    is_plain = dispatch.rows == dispatch.loops and not (dispatch.contraction or dispatch.chain or result.combiner)
    in_reductions = scalar.loads(*scalar.reductions(*dispatch.values))
    is_own = all(load.map.indices == (result.offset,) and not load.lookups for load in loads)
    return not loads or (is_plain and is_own and not others and loads.isdisjoint(in_reductions))


def _copy(new: Tensor, old: Tensor) -> Call:
    source, destination = (Buffer(f"buffer{number}", old.dtype, old.size, Space.GLOBAL) for number in range(2))
    loop = variable("d0", old.size)
    dispatch = Dispatch((loop,), (Result(destination, loop, read(source, loop)),))
    return Call(f"{new.name}: copied back", dispatch, {source: new, destination: old})
