"""Thread IR: scalars, short vectors, addresses, barriers and intrinsics, under structured control flow.

    operation = Constant | IndexOf | Test | Compute | Extract     values
              | Load | Store                                      memory, as a buffer plus an offset
              | Let | For | If                                    control
              | Intrinsic                                         what is particular to a target

A value is defined once unless it is mutable. An operand of width 1 serves every element of a wider result. In the
indices of an operation that is `n` wide, `element_of(n)` is the position in the vector.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from tilewright.buffers import Buffer, Space, TensorMap
from tilewright.dtypes import DType
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, variable
from tilewright.indexing.maps import Bounds

# The address of staged memory in units of 16 bytes, which is how matrix descriptors count.
STAGED_BASE = variable("staged_base", 1 << 14)
# Given by the launch: 1 if the kernel touches nothing that the kernels still running before it do.
IS_INDEPENDENT = variable("is_independent", 2)
# Also given by the launch: weights of a later kernel, and how much of them each of the first workgroups prefetches.
AHEAD, AHEAD_SHARE = Buffer("ahead", DType.UINT8, ZERO, Space.GLOBAL), variable("ahead_share", 1 << 20)
# Where a kernel reports a fault. It is the last parameter of those that can.
STATUS = Buffer("status", DType.UINT32, ONE, Space.GLOBAL)


@dataclass(eq=False)
class Value:
    dtype: DType
    width: int = 1
    mutable: bool = False


class Address(NamedTuple):
    buffer: Buffer
    offset: Index


@dataclass(frozen=True)
class Constant:
    result: Value
    bits: bytes


@dataclass(frozen=True)
class IndexOf:
    result: Value
    index: Index


@dataclass(frozen=True)
class Test:
    result: Value
    bounds: Bounds


@dataclass(frozen=True)
class Compute:
    """An operation of `tilewright.arithmetic`, or "move", or "join", which puts vectors end to end."""

    result: Value
    operation: str
    operands: tuple[Value, ...]


@dataclass(frozen=True)
class Extract:
    """As many elements as the result has, from `start` on."""

    result: Value
    vector: Value
    start: int


@dataclass(frozen=True)
class Load:
    """Elements whose bounds fail are zero, and are not touched."""

    result: Value
    buffer: Buffer
    offset: Index
    bounds: Bounds


@dataclass(frozen=True)
class Store:
    """With a combiner, others may store to the same place. Any but "replace" is atomic, and takes one element."""

    value: Value
    buffer: Buffer
    offset: Index
    bounds: Bounds
    combiner: str | None = None


@dataclass(frozen=True)
class Let:
    variable: Symbol
    value: Index | Value


@dataclass(frozen=True)
class For:
    variable: Symbol
    start: Index
    stop: Index
    step: Index
    body: Block
    unroll: int = 1


@dataclass(frozen=True)
class If:
    condition: Value
    body: Block
    otherwise: Block = ()


Operand: TypeAlias = Value | Index | Address | TensorMap


@dataclass(frozen=True)
class Intrinsic:
    name: str
    operands: tuple[Operand, ...] = ()
    results: tuple[Value, ...] = ()  # mutable ones are read as well
    attributes: dict[str, Any] = field(default_factory=dict)


# Each intrinsic's operands. One marked "..." may have more of the last kind.
INTRINSICS = {
    "workgroup_barrier": "",
    "cluster_barrier": "",
    "subgroup_barrier": "",
    "shuffle_xor": "Value",
    "elect": "",  # true in one lane, always the same one
    "set_registers": "",
    "start_dependents": "",
    "await_dependencies": "",
    "barrier_init": "Address",
    "barrier_init_fence": "",
    "barrier_arrive": "Address",
    "barrier_arrive_remote": "Address Index",
    "barrier_expect": "Address",
    "barrier_wait": "Address Index",
    "async_fence": "",
    "prefetch": "Address Index",  # that many bytes, into the cache
    "prefetch_map": "TensorMap",
    "bulk_load": "TensorMap Address Address Index ...",
    "bulk_store": "TensorMap Address Index ...",
    "bulk_store_wait": "",
    "async_copy": "Address Address Value",  # to staged from global memory for each lane, or zeros where it is false
    "linear_copy": "Address Address Value",  # the same, to one address from which the lanes' vectors lie side by side
    "async_commit": "",
    "async_wait": "",
    "load_blocks": "Address",  # four squares, whose rows the lanes name
    "lane_mma": "Value ...",  # the registers of its first operand, then those of its second
    "hold_order": "",  # keeps the assembler from moving a wait up, past work that should overlap what it waits for
    "mma_fence": "",
    "mma": "Index Index",
    "mma_from_registers": "Value Value Value Value Index",
    "mma_commit": "",
    "mma_wait": "",
    "prefetch_line": "Address",
    "as_words": "Value",  # the same bits, in elements of 32
    "interleave": "Value Value",  # their elements alternately, in two results
    "dot": "Value Value",  # of words
}

Operation: TypeAlias = Constant | IndexOf | Test | Compute | Extract | Load | Store | Let | For | If | Intrinsic
Block: TypeAlias = tuple[Operation, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    parameters: tuple[Buffer, ...]
    staged: dict[Buffer, int]  # each one's byte offset in the workgroup's staged memory
    staged_bytes: int
    workgroup: Symbol  # the extents of these three are the launch's dimensions
    subgroup: Symbol
    lane: Symbol
    cluster: int
    occupancy: int | None  # how many workgroups must fit on one unit
    body: Block
    index_bits: int

    @property
    def threads(self) -> int:
        return self.subgroup.extent.offset * self.lane.extent.offset

    @cached_property
    def tensor_maps(self) -> tuple[TensorMap, ...]:
        operands = (
            x for operation in operations(self.body) if isinstance(operation, Intrinsic) for x in operation.operands
        )
        return tuple(dict.fromkeys(operand for operand in operands if isinstance(operand, TensorMap)))

    @cached_property
    def written(self) -> frozenset[Buffer]:
        stores = (
            x
            for x in operations(self.body)
            if isinstance(x, Store) or (isinstance(x, Intrinsic) and x.name == "bulk_store")
        )
        destinations = (x if isinstance(x, Store) else x.operands[0] for x in stores)
        return frozenset(x.buffer for x in destinations if isinstance(x, Store | TensorMap))

    @cached_property
    def sizes(self) -> tuple[Symbol, ...]:
        """The run-time sizes that the kernel takes."""
        symbols = {
            symbol for operation in operations(self.body) for index in indices_of(operation) for symbol in index.symbols
        }
        return tuple(sorted((symbol for symbol in symbols if symbol.is_size), key=str))


def operations(block: Iterable[Operation]) -> Iterator[Operation]:
    """Every operation, nested ones too."""
    for operation in block:
        yield operation
        if isinstance(operation, For | If):
            yield from operations(operation.body)
        if isinstance(operation, If):
            yield from operations(operation.otherwise)


def indices_of(operation: Operation) -> list[Index]:
    bounds = [index for bound in getattr(operation, "bounds", ()) for index in bound]
    match operation:
        case IndexOf(_, index) | Let(_, Index() as index):
            return [index]
        case Load() | Store():
            return [operation.offset, *bounds]
        case For():
            return [operation.start, operation.stop, operation.step]
        case Intrinsic():
            operands = (x.offset if isinstance(x, Address) else x for x in operation.operands)
            return [operand for operand in operands if isinstance(operand, Index)]
    return bounds


def values_read(operation: Operation) -> list[Value]:
    match operation:
        case Compute() | Intrinsic():
            return [operand for operand in operation.operands if isinstance(operand, Value)]
        case Extract(_, value) | Store(value) | If(value) | Let(_, Value() as value):
            return [value]
    return []


def values_written(operation: Operation) -> tuple[Value, ...]:
    if isinstance(operation, Store | Let | For | If):
        return ()
    return operation.results if isinstance(operation, Intrinsic) else (operation.result,)
