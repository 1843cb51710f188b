"""If, Loop and Scan."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import onnx

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, translates
from tilewright.frontends.onnx.values import Value
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import arranging, control, views
from tilewright.graph.ops.elementwise import cast
from tilewright.graph.ops.views import normalize_axis
from tilewright.graph.scalar import Literal, index_value
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import Index, as_index

_MOST_UNROLLED = 4096


def _run(node: Node, graph: onnx.GraphProto, inputs: Sequence[Value], iteration: Index | None = None) -> list[Value]:
    if len(graph.input) != len(inputs):
        raise Error(f"its subgraph takes {len(graph.input)} inputs; it must take {len(inputs)}")
    return node.scope.run(graph, {x.name: value for x, value in zip(graph.input, inputs, strict=True)}, iteration)


def _are_tensors(values: Sequence[Value]) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if not _are_tensors(values):
        raise Error("only tensors of types that kernels compute in can pass through control flow that depends on data")
    return [value for value in values if isinstance(value, Tensor)]


@translates("If")
def _if(node: Node) -> Sequence[Value]:
    graphs = node.attribute("else_branch"), node.attribute("then_branch")
    if isinstance(known := scalar.cast(node.scalar(0), DType.BOOL), Literal):
        return _run(node, graphs[int(known.value)], [])

    def arm(graph: onnx.GraphProto) -> list[Tensor]:
        if not _are_tensors(results := _run(node, graph, [])):
            raise node.needs_values(node[0])
        return _tensors(results)

    arms = [partial(arm, graph) for graph in graphs]
    return control.branch(cast(node[0], DType.BOOL), arms, node.scope.captured(*graphs), node.label)


@translates("Loop")
def _loop(node: Node) -> Sequence[Value]:
    body, initial, proceed = node.attribute("body"), node.inputs[2:], node.optional(1)
    if node.optional(0) is None and proceed is None:
        raise Error("it has neither a trip count nor a condition, so it would never end")

    def run(number: Index, state: Sequence[Value]) -> tuple[Tensor | None, list[Value], list[Tensor]]:
        counter, going = views.full((), index_value(number)), views.full((), scalar.TRUE)
        outputs = _run(node, body, [counter, going, *state], number)
        if len(outputs) <= len(state):
            raise Error(f"its subgraph gives {len(outputs)} outputs; it must give a condition and {len(state)} more")
        return proceed and _tensors(outputs[:1])[0], outputs[1 : len(state) + 1], _tensors(outputs[len(state) + 1 :])

    def step(number: Index, state: list[Tensor]) -> control.Iteration:
        going, following, stacked = run(number, state)
        return control.Iteration(_tensors(following), stacked, going)

    if not _are_tensors(initial):
        return _unrolled(node, run)
    count = node.size("count", 0) if node.optional(0) else None
    last, stacks = control.loop(step, _tensors(initial), count, proceed, node.scope.captured(body), node.label)
    return [*last, *stacks]


def _unrolled(node: Node, run: Callable[..., tuple[Tensor | None, list[Value], list[Tensor]]]) -> list[Value]:
    """A sequence has a length that is fixed when compiling, so a loop that carries one is written out."""
    count = node.known(node[0])[0] if node.optional(0) else math.inf
    going, state, rows = node.optional(1), node.inputs[2:], list[list[Tensor]]()
    while len(rows) < count and (going is None or node.known(going)[0]):
        if len(rows) == _MOST_UNROLLED:
            raise Error(f"it carries a sequence through more than {_MOST_UNROLLED} iterations; carry a tensor instead")
        going, state, stacked = run(as_index(len(rows)), state)
        rows.append(stacked)
    return [*state, *(arranging.stack(group, 0) for group in zip(*rows, strict=True))]


def _scan_over(node: Node, inputs: Sequence[Tensor], captured: Sequence[Tensor]) -> list[Tensor]:
    def per_tensor(name: str, count: int) -> list[int]:
        if len(values := node.attribute(name, [0] * count)) != count:
            raise Error(f"{name} has {len(values)} elements; it must have {count}")
        return list(values)

    if not 0 < (count := node.attribute("num_scan_inputs")) <= len(inputs):
        raise Error(f"num_scan_inputs is {count}; it must be from 1 to {len(inputs)}")
    axes, directions = (
        per_tensor(name, count)
        for name in ("scan_input_axes", "directions" if node.opset < 9 else "scan_input_directions")
    )
    initial, scanned = inputs[:-count], []
    for x, axis, is_reversed in zip(inputs[-count:], axes, directions, strict=True):
        scanned.append(views.flip(arranging.move_axis(x, normalize_axis(axis, x.rank), 0), [0] * is_reversed))
        assume_equal(scanned[-1].shape[0], scanned[0].shape[0], "the scanned inputs must have one length")

    def step(number: Index, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows = [arranging.row(x, number) for x in scanned]
        outputs = _tensors(_run(node, node.attribute("body"), [*state, *rows], number))
        return outputs[: len(state)], outputs[len(state) :]

    last, stacks = control.scan(step, initial, scanned[0].shape[0], [*captured, *scanned], node.label)
    axes, directions = (per_tensor(f"scan_output_{name}", len(stacks)) for name in ("axes", "directions"))
    for x, axis, is_reversed in zip(stacks, axes, directions, strict=True):
        last.append(arranging.move_axis(views.flip(x, [0] * is_reversed), 0, normalize_axis(axis, x.rank)))
    return last


@translates("Scan")
def _scan(node: Node) -> list[Tensor]:
    captured = node.scope.captured(node.attribute("body"))
    if node.opset >= 9:
        return _scan_over(node, node.operands, captured)
    if node.optional(0):
        raise Error("sequence_lens is not supported; convert the model to opset 9 or later")
    inputs = [node[position] for position in range(1, max(2, len(node.inputs)))]
    if not all(x.rank for x in inputs):
        raise Error("each input needs a batch axis")
    for x in inputs:
        assume_equal(x.shape[0], inputs[0].shape[0], "the inputs must have one batch size")

    def one_of_batch(number: Index, _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [], _scan_over(node, [arranging.row(x, number) for x in inputs], [])

    return control.scan(one_of_batch, [], inputs[0].shape[0], [*captured, *inputs], f"{node.label}.batch")[1]
