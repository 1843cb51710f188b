"""What there is to say of each dispatch. The fields here are those of `explain --json`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.config.chain import ChainSchedule
from tilewright.config.contraction import ContractionSchedule
from tilewright.config.keys import key_of, kind_of
from tilewright.config.lowering import LoweringConfig
from tilewright.config.registers import plan_registers
from tilewright.config.schedules import BundleSchedule, Schedule
from tilewright.config.staged import Staged
from tilewright.config.sweep import SweepSchedule
from tilewright.config.swizzles import read_conflicts
from tilewright.dispatch.ir import Bundle, Call
from tilewright.explanation.banks import worst_conflicts
from tilewright.graph.ir import Tensor
from tilewright.indexing.expression import Index
from tilewright.indexing.layout import Layout, Level
from tilewright.indexing.maps import trip_count
from tilewright.linking import Linked, Part
from tilewright.measurement.prediction import peak_bytes, predicted_seconds, work_of
from tilewright.runtime.binding import Binding
from tilewright.targets import Target


@dataclass(frozen=True)
class TileFacts:
    """An operand on its way through shared memory, or on a CPU through the cache."""

    name: str
    dtype: str
    shape: tuple[int, int]  # with the contiguous axis last
    copy: str
    swizzle: str | None
    staged: Staged = field(repr=False)


@dataclass(frozen=True)
class KernelFacts:
    name: str
    conditions: list[str]
    runs: bool  # at the sizes that were asked for
    config: LoweringConfig
    workgroup_count: int | str  # a function of the sizes, unless it is constant
    workgroups: int
    threads: int
    shared_memory_bytes: int
    registers: int  # of one lane, as planned; the assembler has the last word
    register_limit: int
    tiles: list[TileFacts]
    bank_conflicts: float
    measured_seconds: float | None
    part: Part = field(repr=False)


@dataclass(frozen=True)
class DispatchFacts:
    """Where it has several kernels, the config and the resources are those of the first that runs."""

    name: str
    key: str
    kind: str
    source_ops: list[str]
    reads: list[int | str]  # the positions of earlier dispatches, and the names of inputs
    results: int
    config: LoweringConfig
    config_origin: str
    workgroup_count: int | str
    splits: int
    swizzles: list[str]
    bank_conflicts: float
    registers: int
    shared_memory_bytes: int
    operations: int
    bytes: int
    operand_type: str
    bound: str
    floor_seconds: float
    predicted_seconds: float
    measured_seconds: float | None
    bundled_keys: list[str]  # of the other sweeps in its launch
    kernels: list[KernelFacts]
    call: Call = field(repr=False)

    @property
    def seconds(self) -> float:
        return self.predicted_seconds if self.measured_seconds is None else self.measured_seconds


def dispatch_facts(
    linked: Linked, binding: Binding, seconds: Sequence[float | None], first_position: int
) -> Iterator[DispatchFacts]:
    """`seconds` has the time of each launch, or is empty."""
    target, times = linked.target, iter(seconds)
    writers: dict[Tensor, list[int | str]] = {}
    inputs = {signature.name for signature in linked.program.inputs}
    conflicts = functools.cache(functools.partial(_bank_conflicts, target=target))
    predicted = functools.cache(lambda dispatch: predicted_seconds(linked, dispatch, binding))
    for position, call in enumerate(linked.calls, first_position):
        dispatch, running = call.dispatch, linked.running(call.dispatch, binding)
        parts = linked.parts[dispatch]
        kernels = [_kernel(x, target, binding, x in running, conflicts(x), next(times, None)) for x in parts]
        first = next((kernel for kernel in kernels if kernel.runs), kernels[0])
        whole, variant, work = first.part.lowering.whole, first.part.lowering.variant, work_of(dispatch, binding.values)
        whole, *bundled = whole.members if isinstance(whole, Bundle) else [whole]
        read = (x for x in call.arguments.values() if x in call.reads)
        origins = (y for x in read for y in writers.get(x, [x.name] if x.name in inputs else []))
        floor = work.floor_seconds(target)
        yield DispatchFacts(
            name=call.name,
            key=key_of(whole),
            kind=kind_of(whole),
            source_ops=list(dict.fromkeys(filter(None, call.sources))),
            reads=list(dict.fromkeys(origins)),
            results=binding(trip_count(whole.loops)),
            config=variant.config,
            config_origin=str(variant.origin),
            workgroup_count=first.workgroup_count,
            splits=max(kernel.config.splits for kernel in kernels if kernel.runs or kernel is first),
            swizzles=[tile.swizzle for tile in first.tiles if tile.swizzle],
            bank_conflicts=first.bank_conflicts,
            registers=first.registers,
            shared_memory_bytes=first.shared_memory_bytes,
            operations=work.operations,
            bytes=work.bytes,
            operand_type=str(work.dtype),
            bound="arithmetic" if floor > work.bytes / peak_bytes(target) else "memory",
            floor_seconds=floor,
            predicted_seconds=predicted(dispatch),
            measured_seconds=sum(x.measured_seconds or 0 for x in kernels) if seconds else None,
            bundled_keys=list(map(key_of, bundled)),
            kernels=kernels,
            call=call,
        )
        for tensor in call.writes:
            writers.setdefault(tensor, []).append(position)


def number_or_formula(index: Index) -> int | str:
    return str(index) if index.constant is None else index.constant


def _kernel(
    part: Part, target: Target, binding: Binding, runs: bool, conflicts: float, seconds: float | None
) -> KernelFacts:
    kernel, schedule, variant = part.kernel, part.lowering.schedule, part.lowering.variant
    registers, register_limit = _registers(schedule, target)
    return KernelFacts(
        name=part.name,
        conditions=[f"results {x} {count}" for x, count in ((">=", variant.least), ("<", variant.limit)) if count],
        runs=runs,
        config=schedule.config,
        workgroup_count=number_or_formula(kernel.workgroup.extent),
        workgroups=binding(kernel.workgroup.extent) if runs else 0,
        threads=kernel.threads,
        shared_memory_bytes=kernel.staged_bytes,
        registers=registers,
        register_limit=register_limit,
        tiles=[_tile(name, staged, target) for name, staged in _staged(schedule).items()],
        bank_conflicts=conflicts,
        measured_seconds=seconds,
        part=part,
    )


def _staged(schedule: Schedule) -> dict[str, Staged]:
    match schedule:
        case ContractionSchedule():
            return dict(zip(("left", "right"), schedule.operands, strict=True))
        case ChainSchedule():
            sides = ("staying", schedule.staying.values()), ("passing", dict.fromkeys(schedule.passing.values()))
            return {f"{side} {number}": x for side, tiles in sides for number, x in enumerate(tiles)}
    return {}


def _tile(name: str, staged: Staged, target: Target) -> TileFacts:
    if target.is_cpu:
        copy = "read in place" if staged.is_in_place else "packed"
    elif staged.copy:
        copy = "halo tile" if staged.halo else "im2col TMA" if staged.copy.tensor_map.corners else "tiled TMA"
    else:
        copy = "asynchronous copy" if staged.is_copied_asynchronously(target) else "loads by lanes"
    layout, swizzle = staged.layout, staged.layout.swizzle
    shuffle = f"xor_shuffle<{swizzle.row_width}, {swizzle.access_width}>" if swizzle else None
    return TileFacts(name, str(staged.value.dtype), (layout.major, layout.minor), copy, shuffle, staged)


def register_layout(schedule: Schedule) -> Layout:
    """Of the results, or of a sweep's tile."""
    match schedule:
        case BundleSchedule():
            return schedule.members[0].layout
        case SweepSchedule():
            return schedule.layout
        case ChainSchedule():
            return schedule.layout(schedule.config.workgroup[1], schedule.config.thread[1])
    return schedule.accumulator


def _registers(schedule: Schedule, target: Target) -> tuple[int, int]:
    """On a CPU they are vectors. A sweep plans only those that hold one tile."""
    if not target.is_cpu and isinstance(schedule, ContractionSchedule | ChainSchedule):
        plan = schedule.registers if isinstance(schedule, ChainSchedule) else plan_registers(schedule)
        return plan.accumulators + plan.working, plan.consumer
    layout = register_layout(schedule)
    elements = layout.count(Level.REGISTER) * layout.count(Level.ELEMENT)
    return (
        (-(-elements // target.float_vector), target.registers) if target.is_cpu else (elements, target.lane_registers)
    )


def _bank_conflicts(part: Part, target: Target) -> float:
    if not target.banks:
        return 0.0
    schedule, conflicts = part.lowering.schedule, [worst_conflicts(part.kernel, target.banks)]
    if isinstance(schedule, ContractionSchedule | ChainSchedule) and schedule.matrix and not schedule.matrix.operands:
        tiles = _staged(schedule).values()  # the instruction reads them itself
        conflicts += (read_conflicts(target, 0, x.value.dtype, x.layout, x.minor_axis) for x in tiles)
    return max(conflicts)
