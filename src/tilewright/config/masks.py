"""Copies a chain's mask or bias into rows that the copy engine can stage, where many heads or images share it."""

import functools

from tilewright.buffers import Buffer, Space
from tilewright.config.chain import tiled_rows
from tilewright.dispatch.formation import simplify_loops
from tilewright.dispatch.ir import Call, Dispatch, Result, buffer_of, read
from tilewright.dispatch.weights import Weights
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.expression import ONE, product, round_up
from tilewright.indexing.maps import extents, linearize, trip_count
from tilewright.targets import CopyEngine, Target

_LEAST_REUSE = 4


def realign_masks(calls: list[Call], target: Target) -> list[Call]:
    written = {tensor: position for position, call in enumerate(calls) for tensor in call.writes}
    realigned: list[Call] = []
    copies: dict[tuple[Dispatch, Tensor], Tensor] = {}
    for position, call in enumerate(calls):
        chain = call.dispatch.chain
        for number, load in enumerate(Weights.of(chain, tiled_rows(chain), True).of_elements if chain else ()):
            source = call.arguments[buffer_of(load)]
            if not target.copy_engine or written.get(source, -1) >= position:
                continue
            if copy := _copy_of(load, call.dispatch, f"mask{number}", target.copy_engine):
                (result,), key = copy.results, (simplify_loops(copy), source)
                if key not in copies:
                    copies[key] = Tensor(call.name, result.buffer.dtype, result.buffer.shape)
                    arguments = {buffer_of(load): source, result.buffer: copies[key]}
                    realigned.append(Call(f"{call.name}: aligned mask", key[0], arguments))
                copied: dict[Scalar, Scalar] = {load: scalar.cast(read(result.buffer, result.offset), load.dtype)}
                dispatch = call.dispatch.with_values(functools.partial(scalar.replace, replacements=copied))
                call = call.with_dispatch(dispatch, {result.buffer: copies[key]})
        realigned.append(call)
    return realigned


def _copy_of(load: Load, dispatch: Dispatch, name: str, engine: CopyEngine) -> Dispatch | None:
    """In the chain's own loops. None if the mask is good as it is, or is read too seldom to repay a copy."""
    chain, (offset,) = dispatch.chain, load.map.indices
    assert chain
    every, key = (*chain.batch, *chain.keys[:-1], *chain.rows, chain.keys[-1]), chain.keys[-1]
    loops = tuple(loop for loop in every if loop in load.symbols)
    dtype = DType.INT16 if load.dtype is DType.BOOL else load.dtype
    grain = engine.alignment_bytes // dtype.bytes
    is_good = dtype is load.dtype and offset.stride(key) is ONE and (offset - key).alignment % grain == 0
    if is_good or dtype.bytes not in (2, 4) or trip_count(set(every) - set(loops)).is_below(_LEAST_REUSE):
        return None
    shape = *extents(loops[:-1]), round_up(key.extent, grain)
    buffer = Buffer(name, dtype, product(shape), Space.GLOBAL)
    return Dispatch(loops, (Result(buffer, linearize(loops, shape), scalar.cast(load, dtype)),))
