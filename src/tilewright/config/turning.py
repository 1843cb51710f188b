"""Has a CPU's convolution store channels-last results, and transposes those, where its filters are arguments.

Vectors that run along the pixels straddle the ends of rows, and so are put together from their elements, anew for each
tile and tap. A copy is transposed in registers, once. `realignment` makes such copies of the operands.
"""

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.formation import simplify_loops
from tilewright.dispatch.ir import Call, Dispatch, Result, buffer_of, read
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import flat_position, trip_count
from tilewright.targets import Target


def turn_results(calls: list[Call], target: Target) -> list[Call]:
    return [part for call in calls for part in _turned(call, target)]


def is_better_along(channels: Loops, pixels: Loops, call: Call, target: Target) -> bool:
    """Whether a CPU's product of two arguments should take its vectors along the first loops, and not the second."""
    contraction = call.dispatch.contraction
    assert contraction
    if any(isinstance(call.arguments[buffer_of(load)], Constant) for load in scalar.loads(contraction.node)):
        return False
    straddles = len(pixels) > 1 and pixels[-1].extent.alignment % target.float_vector != 0
    return straddles and bool(channels) and (channels[-1].extent.constant or 0) >= target.float_vector


def _turned(call: Call, target: Target) -> list[Call]:
    """The product, and then a sweep that transposes it and does the epilogue."""
    contraction = call.dispatch.contraction
    if not contraction or contraction.twins or contraction.sums_over_pixels:
        return [call]
    if not is_better_along(contraction.rows, contraction.columns, call, target):
        return [call]
    loops = *contraction.batch, *contraction.columns, *contraction.rows
    buffer = Buffer("turned", contraction.node.dtype, trip_count(loops), Space.GLOBAL)
    sums, place = {buffer: Tensor(call.name, buffer.dtype, buffer.shape)}, flat_position(loops)
    parts = (
        Dispatch(loops, (Result(buffer, place, contraction.node),)),
        call.dispatch.with_reduction(read(buffer, place)),
    )
    return [call.with_dispatch(simplify_loops(part), sums) for part in parts]
