"""Shares a GPU unit's registers between a producer and its consumers. Counts are for one lane."""

import math
from typing import NamedTuple

from tilewright.config.contraction import PRODUCER_SUBGROUPS, ContractionSchedule
from tilewright.config.staged import Staged
from tilewright.graph import scalar
from tilewright.indexing.layout import Level
from tilewright.targets import Target

_GRAIN, _MOST = 8, 248
_WORKING = 40  # the least beside the accumulators, for addresses and the epilogue
_FOR_A_TILE, _FOR_A_VECTOR = 32, 4  # that the epilogue reads from global memory: values, addresses and masks
_FOR_AN_INSTRUCTION = 26  # what the assembler wants beside one instruction's accumulators, before any sharing
_WORKING_IN_LOCKSTEP, _FOR_AN_ADDRESS = 28, 3
_MOST_FOR_AN_ACCESS = 12  # an operand with many sources is worked out as they arrive
_COMFORT = 24  # with this many to spare, nothing need be shared
_COPYING_LANES, _ROOMY_PRODUCER, _TIGHT_PRODUCER = 104, 40, 32


class RegisterPlan(NamedTuple):
    accumulators: int
    working: int
    at_launch: int
    producer: int
    consumer: int

    def problem(self, instruction_columns: int) -> str | None:
        if (needed := instruction_columns // 2 + _FOR_AN_INSTRUCTION) > self.at_launch:
            return f"one matrix instruction needs {needed} registers, and the launch has {self.at_launch}"
        if self.accumulators + self.working > self.consumer:
            return f"{self.accumulators} accumulators + {self.working} exceed {self.consumer} registers"
        return None


def plan_registers(schedule: ContractionSchedule) -> RegisterPlan:
    config, target = schedule.config, schedule.target
    staged, loops = (
        {tile.value for tile in schedule.epilogue_tiles + schedule.epilogue_vectors},
        set(schedule.dispatch.loops),
    )
    reads = (load for load in schedule.epilogue_loads if load not in staged)
    working = _WORKING + sum(_FOR_A_TILE if load.symbols >= loops else _FOR_A_VECTOR for load in reads)
    working += _FOR_A_TILE * (len(schedule.dispatch.results) - 1)
    accumulators = (
        math.prod(config.workgroup)
        * (1 + len(schedule.contraction.twins))
        // (schedule.consumer_subgroups * target.lanes)
    )
    if target.works_in_lockstep:
        lanes = schedule.consumer_subgroups * target.lanes
        return lockstep_plan(target, config.occupancy, lanes, accumulators, max(working, _for_a_step(schedule, lanes)))
    return share_registers(
        target, schedule.consumer_subgroups, config.occupancy, accumulators, working, schedule.has_lane_copies
    )


def _for_a_step(schedule: ContractionSchedule, lanes: int) -> int:
    """In lockstep, a lane holds operands of the products, and the addresses, masks and values of its copies."""
    (rows, columns), operands = schedule.config.subgroup, schedule.operands + schedule.twin_operands
    if matrix := schedule.matrix:
        held = 0
        for count, layout, x in zip((rows, columns * len(operands[1:])), matrix.operands, operands, strict=False):
            elements = count // layout.shape[0] * layout.count(Level.REGISTER) * layout.count(Level.ELEMENT)
            # Half of the next instructions' pairs arrive early. So do all of a step's elements that are read singly.
            singles = count * schedule.config.reduction // schedule.target.lanes if schedule.is_read_singly(x) else 0
            held += max(elements * 3 // 4, singles)
    else:
        held = 4 * (rows // schedule.fma_lanes[0] + columns // schedule.fma_lanes[1])
    return _WORKING_IN_LOCKSTEP + held + sum(for_a_copy(operand, schedule.target, lanes) for operand in operands)


def for_a_copy(operand: Staged, target: Target, lanes: int) -> int:
    """What each of the lanes that share it holds."""
    loads = scalar.loads(operand.value)
    accesses = -(-operand.layout.size * operand.value.dtype.bytes // (operand.access_bytes * lanes))
    words = sum(-(-operand.access.width * x.dtype.bytes // 4) for x in loads)
    for_places = sum(_FOR_AN_ADDRESS + len(load.map.bounds) for load in loads)
    for_values = 0 if operand.is_copied_asynchronously(target) else words
    return accesses * min(_MOST_FOR_AN_ACCESS, for_places + for_values)


def lockstep_plan(target: Target, occupancy: int, lanes: int, accumulators: int, working: int) -> RegisterPlan:
    each = min(target.lane_registers, target.registers // occupancy // lanes) // _GRAIN * _GRAIN
    return RegisterPlan(accumulators, working, each, each, each)


def share_registers(
    target: Target,
    subgroups: int,
    occupancy: int,
    accumulators: int,
    working: int,
    has_lane_copies: bool,
    roomy_producer: int = _ROOMY_PRODUCER,
) -> RegisterPlan:
    consumers, producers = subgroups * target.lanes, PRODUCER_SUBGROUPS * target.lanes

    def share(registers: int, lanes: int) -> int:
        return min(_MOST, registers // lanes // _GRAIN * _GRAIN)

    each = share(target.registers // occupancy, consumers + producers)
    if accumulators + working + _COMFORT <= each:
        return RegisterPlan(accumulators, working, each, each, each)
    producer = min(each, _COPYING_LANES if has_lane_copies else roomy_producer if each > 128 else _TIGHT_PRODUCER)
    return RegisterPlan(
        accumulators, working, each, producer, share(each * (consumers + producers) - producer * producers, consumers)
    )
