"""Reads neighbouring staged elements as one vector. LLVM does this for the other GPUs; wgpu's index checks prevent it.

    a = load tile[4*k + 1]          v = load tile[4*k + element]
    b = load tile[4*k + 2]    ->    a = v[1]
                                    b = v[2]

The vector is as wide as the buffer's other accesses, so that its stores stay whole too. See `memory`.
"""

import dataclasses
from collections.abc import Iterator, Mapping

from tilewright.buffers import Buffer, Space
from tilewright.indexing.expression import Index
from tilewright.indexing.layout import element_of
from tilewright.thread import ir
from tilewright.thread.ir import Block, Kernel, Operation, Value


def widen_loads(kernel: Kernel) -> Kernel:
    accesses = accesses_of(kernel)
    widths = least_widths([x for x in accesses if x.buffer.space is Space.STAGED and not _is_single(x)])
    for load in filter(_is_single, accesses):
        if load.buffer in widths and (load.offset - load.offset.offset).alignment % widths[load.buffer]:
            del widths[load.buffer]  # its place within the vector is not known
    return dataclasses.replace(kernel, body=_widened(kernel.body, {x: n for x, n in widths.items() if n > 1}))


def accesses_of(kernel: Kernel) -> list[ir.Load | ir.Store]:
    return [x for x in ir.operations(kernel.body) if isinstance(x, ir.Load | ir.Store)]


def least_widths(accesses: list[ir.Load | ir.Store]) -> dict[Buffer, int]:
    widths: dict[Buffer, int] = {}
    for access in accesses:
        width = (access.result if isinstance(access, ir.Load) else access.value).width
        widths[access.buffer] = min(width, widths.get(access.buffer, width))
    return widths


def _is_single(access: ir.Load | ir.Store) -> bool:
    return isinstance(access, ir.Load) and access.result.width == 1 and not access.bounds


def _widened(block: Block, widths: Mapping[Buffer, int]) -> Block:
    vectors: dict[tuple[Buffer, Index], Value] = {}

    def rewritten(operation: Operation) -> Iterator[Operation]:
        match operation:
            case ir.Load(result, buffer, offset) if buffer in widths and _is_single(operation):
                place = offset.offset % (width := widths[buffer])
                if (key := (buffer, offset - place)) not in vectors:
                    vectors[key] = Value(result.dtype, width)
                    yield ir.Load(vectors[key], buffer, offset - place + element_of(width), ())
                yield ir.Extract(result, vectors[key], place)
            case ir.For():
                yield dataclasses.replace(operation, body=_widened(operation.body, widths))
            case ir.If(condition, body, otherwise):
                yield ir.If(condition, _widened(body, widths), _widened(otherwise, widths))
            case _:
                yield operation
        if isinstance(operation, ir.Store | ir.Let | ir.For | ir.If | ir.Intrinsic):
            vectors.clear()

    return tuple(x for operation in block for x in rewritten(operation))
