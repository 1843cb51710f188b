"""RNN, GRU and LSTM."""

from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, translates
from tilewright.frontends.onnx.operators.pointwise import ACTIVATIONS
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import activations, arranging, elementwise, recurrent, views
from tilewright.graph.ops.elementwise import arithmetic, cast
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import as_index

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _activations(node: Node, directions: int) -> list[recurrent.Activation]:
    """Those of all directions. Each takes as many of the alphas and betas as it needs."""
    defaults, limit = _DEFAULT_ACTIVATIONS[node.op], node.attribute("clip", None)
    names = [name.decode(errors="replace") for name in node.attribute("activations", [])] or defaults * directions
    if len(names) < len(defaults) * directions:
        raise Error(f"there are {len(names)} activations; it needs {len(defaults) * directions}")
    given = {name: iter(node.attribute(f"activation_{name}", [])) for name in ("alpha", "beta")}

    def activation(number: int) -> recurrent.Activation:
        if names[number].lower() not in ACTIVATIONS:
            raise Error(f"there is no activation {names[number]!r}")
        function, parameters = ACTIVATIONS[names[number].lower()]
        values = [next(given.get(name, iter(())), default) for name, default in parameters.items()]
        clips = limit is not None and number % len(defaults) < 2  # not an LSTM's memory, which is no gate
        return lambda x: function(activations.clamp(x, -limit, limit) if clips else x, *values)

    return list(map(activation, range(len(defaults) * directions)))


@translates(*_GATES)
def _recurrent(node: Node) -> list[Tensor]:
    elementwise.require_floats(node[0])
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    batch_axis = 0 if node.attribute("layout", 0) else 1
    x, directions = arranging.move_axis(node.of_rank(0, 3), batch_axis, 1), 2 if direction == "bidirectional" else 1
    hidden, batch, functions = node.of_rank(2, 3).shape[2], x.shape[1], _activations(node, directions)
    gates, zero = hidden * _GATES[node.op], scalar.literal(0, x.dtype)
    weights, own_weights = node.shaped(1, directions, gates, x.shape[2]), node.shaped(2, directions, gates, hidden)
    biases = views.full([as_index(directions), 2 * gates], zero)
    biases = node.shaped(3, *biases.shape) if node.optional(3) else biases
    lengths = node.shaped(4, batch) if node.optional(4) else None

    def initial(position: int, number: int) -> Tensor:
        if node.optional(position) is None:
            return views.full([batch, hidden], zero)
        shape = (directions, batch) if batch_axis else (batch, directions)
        return arranging.row(node.shaped(position, *shape, hidden), number, axis=1 - batch_axis)

    def one_way(number: int) -> list[Tensor]:
        weight, own = arranging.row(weights, number), arranging.row(own_weights, number)
        bias, own_bias = arranging.parts(cast(arranging.row(biases, number), x.dtype.computed), 2)
        chosen, state = functions[number * len(functions) // directions :], [initial(5, number)]
        if node.op == "GRU":
            resets_last = bool(node.attribute("linear_before_reset", 0))
            cell = recurrent.gated_cell(own, own_bias, chosen[0], chosen[1], resets_last)
        elif node.op == "RNN":
            cell = recurrent.plain_cell(own, chosen[0])
        else:
            peepholes = arranging.row(node.shaped(7, directions, 3 * hidden), number) if node.optional(7) else None
            cell = recurrent.memory_cell(own, peepholes, chosen[:3], bool(node.attribute("input_forget", 0)))
            state.append(initial(6, number))
        shares = recurrent.project(x, weight, bias if node.op == "GRU" else arithmetic(Scalar.__add__, bias, own_bias))
        captured = [y for y in (own, own_bias, lengths, node.optional(7)) if y]
        is_reversed = direction == "reverse" or number == 1
        outputs, last = recurrent.run(cell, shares, state, lengths, is_reversed, captured, f"{node.label}.{number}")
        return [outputs, *last]

    groups = zip(*map(one_way, range(directions)), strict=True)
    results = [arranging.stack(group, group[0].rank - 2) for group in groups]
    return [cast(y if batch_axis else arranging.move_axis(y, y.rank - 2, 0), x.dtype) for y in results]
