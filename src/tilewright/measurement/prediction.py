"""What a dispatch must do, and how long that should take, without running it."""

from typing import NamedTuple

from tilewright.config.chain import ChainSchedule
from tilewright.config.chain_choice import estimate_chain
from tilewright.config.contraction import ContractionSchedule
from tilewright.config.cost import Estimate, Sizes
from tilewright.dispatch.ir import Bundle, Dispatch, buffer_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Apply, Contract, Reduction
from tilewright.graph.words import elements_in_word
from tilewright.indexing.maps import trip_count
from tilewright.linking import Linked
from tilewright.runtime.binding import Binding
from tilewright.targets import Target


class Work(NamedTuple):
    operations: int  # two for each product of a contraction; without any, one for each step of arithmetic
    bytes: int  # each element that it reads or writes, once
    dtype: DType = DType.FLOAT32  # of the operands

    def floor_seconds(self, target: Target) -> float:
        """What the arithmetic or the memory traffic alone must take, by the nominal rates of the target."""
        return max(self.operations / peak_operations(target, self.dtype), self.bytes / peak_bytes(target))


def peak_operations(target: Target, dtype: DType) -> float:
    has_dot = any(target.dot_for(dtype, other) for other in DType)  # it takes a word in the time of a float
    products = (target.matrix_for(dtype) or target).products_per_cycle * (elements_in_word(dtype) if has_dot else 1)
    return 2 * target.units * products * target.hertz


def peak_bytes(target: Target) -> float:
    return target.memory_bytes_per_cycle * target.hertz


def work_of(dispatch: Dispatch, sizes: Sizes) -> Work:
    if isinstance(dispatch, Bundle):
        members = [work_of(member, sizes) for member in dispatch.members]
        return Work(sum(x.operations for x in members), sum(x.bytes for x in members))

    def count(node: scalar.Scalar) -> int:
        """How often it has a new value."""
        loops = {x for x in node.symbols if not x.is_size} | set(node.loops if isinstance(node, Reduction) else ())
        return int(trip_count(loops).evaluate(sizes))

    touched = dict.fromkeys(dispatch.parameters, 0)
    for access in (*scalar.loads(*dispatch.values), *(result.destination for result in dispatch.results)):
        touched[buffer_of(access)] += count(access)
    moved = sum(min(elements, int(x.size.evaluate(sizes))) * x.dtype.bytes for x, elements in touched.items())
    nodes = list(scalar.walk(*dispatch.values))
    if products := [node for node in nodes if isinstance(node, Contract)]:
        return Work(2 * sum(map(count, products)), moved, products[0].left.dtype)
    steps = (x for x in nodes if isinstance(x, Reduction) or (isinstance(x, Apply) and x.operation != "cast"))
    return Work(sum(map(count, steps)), moved)


def predicted_seconds(linked: Linked, dispatch: Dispatch, binding: Binding) -> float:
    """By the cost models, which include the combining of a split. A sweep takes its floor and a launch."""
    target, parts, cycles = linked.target, linked.running(dispatch, binding), 0.0
    for part in parts:
        match schedule := part.lowering.schedule:
            case ContractionSchedule():
                cycles += Estimate(schedule.dispatch, schedule, binding.values).cycles(schedule.config.splits)
            case ChainSchedule():
                cycles += estimate_chain(schedule, binding.values, schedule.config.splits)
    if cycles or not parts:
        return cycles / target.hertz
    return work_of(dispatch, binding.values).floor_seconds(target) + len(parts) * target.launch_cycles / target.hertz
