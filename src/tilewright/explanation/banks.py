"""The bank conflicts of a finished kernel, from the addresses that its lanes read."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.buffers import Buffer, Space
from tilewright.indexing.banks import Banks
from tilewright.indexing.expression import ONE, Index, Symbol
from tilewright.indexing.layout import element_of
from tilewright.thread import ir

_WIDEST_BYTES = 16


def worst_conflicts(kernel: ir.Kernel, banks: Banks) -> float:
    """The mean for one phase of its worst read of staged memory, in the first subgroup and each loop's first turn."""
    lanes, worst = np.arange(kernel.lane.extent.offset), 0.0
    values: dict[Symbol, Any] = defaultdict(lambda: 0, {kernel.lane: lanes})
    for operation in ir.operations(kernel.body):
        if isinstance(operation, ir.Let) and isinstance(operation.value, Index):
            values |= {symbol: 1 for symbol in operation.value.symbols if symbol.is_size}
            values[operation.variable] = operation.value.evaluate(values)
        for buffer, offset, size in _reads(operation):
            if buffer.space is Space.STAGED:
                addresses = np.broadcast_to(offset.evaluate(values), lanes.shape) * buffer.dtype.bytes
                worst = max(worst, banks.conflicts(addresses.tolist(), min(size, _WIDEST_BYTES)))
    return worst


def _reads(operation: ir.Operation) -> Iterator[tuple[Buffer, Index, int]]:
    """With the bytes that a lane takes at once."""
    match operation:
        case ir.Load(result, buffer, offset):
            is_whole = offset.stride(element_of(result.width)) is ONE
            yield buffer, offset, buffer.dtype.bytes * (result.width if is_whole else 1)
        case ir.Intrinsic("load_blocks", (ir.Address(buffer, offset),)):
            yield buffer, offset, _WIDEST_BYTES
