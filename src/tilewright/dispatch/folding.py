"""Constant folding."""

from tilewright.graph import interpreter
from tilewright.graph.ir import Constant, Graph, Structured, Tensor

# A result this small is worth storing even if it is larger than what it was computed from.
_SMALL = 4096


def fold_constants(graph: Graph) -> Graph:
    def fold(tensor: Structured) -> Tensor:
        if any(extent.constant is None for extent in tensor.shape) or not tensor.body.symbols <= set(tensor.axes):
            return tensor
        if not all(isinstance(operand, Constant) for operand in tensor.operands):
            return tensor
        if tensor.size.offset > max(_SMALL, sum(operand.size.offset for operand in tensor.operands)):
            return tensor
        if not interpreter.is_affordable([tensor]):
            return tensor
        return Constant(interpreter.evaluate(tensor.axes, tensor.body, interpreter.constant_array, {}), tensor.name)

    return graph.transform(fold)
