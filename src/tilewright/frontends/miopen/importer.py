"""Builds the Graph IR of a driver line's problem. Every tensor is a run-time argument, in its stored layout."""

from collections.abc import Mapping

from tilewright.frontends.miopen.problems import Convolution, Direction, MatrixProduct, Problem
from tilewright.graph.ir import Graph, Input, Tensor, name_new_ops
from tilewright.graph.ops.contractions import matmul
from tilewright.graph.ops.convolutions import convolution, input_gradient, weight_gradient
from tilewright.graph.ops.elementwise import cast, pointwise, widen
from tilewright.graph.ops.reductions import reduce
from tilewright.graph.ops.views import transpose
from tilewright.graph.ops.windows import Window
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import as_index


def import_problem(problem: Problem) -> Graph:
    inputs = tuple(
        Input(name, problem.dtype, tuple(map(as_index, operand.stored_shape)))
        for name, operand in problem.inputs.items()
    )
    with collect_assumptions() as assumptions:
        logical = {x.name: transpose(x, problem.inputs[x.name].to_logical) for x in inputs}
        results = _convolve(problem, logical) if isinstance(problem, Convolution) else _multiply(problem, logical)
        outputs = {name: transpose(results[name], operand.order) for name, operand in problem.outputs.items()}
    for name, output in outputs.items():
        name_new_ops(output, name)
    return Graph(inputs, outputs, assumptions)


def _convolve(problem: Convolution, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A transposed convolution is the input gradient of a plain one, so its input and output swap roles."""
    windows = [
        Window(as_index(x.taps), x.stride, x.dilation, as_index(x.padding), as_index(x.padding - x.output_padding))
        for x in problem.axes
    ]

    def apply_weight(x: Tensor, bias: Tensor | None, spreads: bool, shape: tuple[int, ...]) -> Tensor:
        if spreads:
            return input_gradient(x, tensors["weight"], bias, windows, problem.groups, tuple(map(as_index, shape[2:])))
        return convolution(x, tensors["weight"], bias, windows, problem.groups)

    results = {}
    if Direction.FORWARD in problem.directions:
        results["output"] = apply_weight(
            tensors["input"], tensors.get("bias"), problem.transposed, problem.output.shape
        )
    if Direction.INPUT in problem.directions:
        results["input_gradient"] = apply_weight(
            tensors["output_gradient"], None, not problem.transposed, problem.input.shape
        )
    if Direction.WEIGHT in problem.directions:
        pair = tensors["input"], tensors["output_gradient"]
        gradient, x = pair if problem.transposed else pair[::-1]
        results["weight_gradient"] = weight_gradient(gradient, x, windows, problem.groups)
    if "bias_gradient" in problem.outputs:
        gradient = tensors["output_gradient"]
        results["bias_gradient"] = reduce("add", gradient, [0, *range(2, gradient.rank)], keep_axes=False)
    return results


def _multiply(problem: MatrixProduct, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    result = matmul(tensors["a"], tensors["b"])
    if problem.alpha != 1:
        result = pointwise(lambda total: total * problem.alpha, result)
    if problem.beta:
        result = pointwise(lambda total, addend: total + widen(addend) * problem.beta, result, tensors["c"])
    return {"output": cast(result, problem.dtype)}
