"""Shares a GPU unit's registers between a contraction's producer and its consumers. Counts are for one lane."""

import math
from typing import NamedTuple

from tilewright.config.contraction import PRODUCER_SUBGROUPS, ContractionSchedule

_GRAIN, _MOST = 8, 248
_WORKING = 40  # the least beside the accumulators, for addresses and the epilogue
_FOR_A_TILE, _FOR_A_VECTOR = 32, 4  # that the epilogue reads from global memory: values, addresses and masks
_COMFORT = 24  # with this many to spare, nothing need be shared
_COPYING_LANES, _ROOMY_PRODUCER, _TIGHT_PRODUCER = 104, 40, 32


class RegisterPlan(NamedTuple):
    accumulators: int
    working: int
    at_launch: int
    producer: int
    consumer: int


def plan_registers(schedule: ContractionSchedule) -> RegisterPlan:
    config, target = schedule.config, schedule.target
    consumers, producers = schedule.consumer_subgroups * target.lanes, PRODUCER_SUBGROUPS * target.lanes

    def share(registers: int, lanes: int) -> int:
        return min(_MOST, registers // lanes // _GRAIN * _GRAIN)

    staged, loops = {tile.value for tile in schedule.epilogue_tiles}, set(schedule.dispatch.loops)
    reads = (load for load in schedule.epilogue_loads if load not in staged)
    working = _WORKING + sum(_FOR_A_TILE if load.symbols >= loops else _FOR_A_VECTOR for load in reads)
    accumulators = math.prod(config.workgroup) // consumers
    each = share(target.registers // config.occupancy, consumers + producers)
    if accumulators + working + _COMFORT <= each:
        return RegisterPlan(accumulators, working, each, each, each)
    kept = _COPYING_LANES if schedule.has_lane_copies else _ROOMY_PRODUCER if each > 128 else _TIGHT_PRODUCER
    producer = min(each, kept)
    return RegisterPlan(
        accumulators, working, each, producer, share(each * (consumers + producers) - producer * producers, consumers)
    )
