"""What only a CPU does with its vector registers."""

from tilewright.distribute.vectors import Evaluator, Lane
from tilewright.thread.ir import Value
from tilewright.tile.ir import Dot, Transpose


def emit_dot(lane: Lane, dot: Dot) -> None:
    evaluate, sums = Evaluator(lane), dot.accumulator
    for register, point in zip(lane.registers(sums), lane.points(sums.layout), strict=True):
        words = evaluate(dot.left, point), evaluate(dot.right, point)
        lane.builder.call("dot", *words, results=[register], instruction=dot.instruction)


def emit_transpose(lane: Lane, transpose: Transpose) -> None:
    """Each round moves one bit of an element's position into the number of its register, and one the other way."""
    registers = lane.registers(transpose.source)
    half = len(registers) // 2
    for _ in range(half.bit_length()):
        mixed = [Value(x.dtype, x.width) for x in registers]
        for n in range(half):
            lane.builder.call("interleave", registers[n], registers[n + half], results=mixed[2 * n : 2 * n + 2])
        registers = mixed
    for destination, value in zip(lane.registers(transpose.fragment), registers, strict=True):
        lane.builder.move(destination, value)
