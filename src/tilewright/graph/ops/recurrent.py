"""Recurrent layers. The input's share of every gate is one product beforehand, so a step multiplies only the state."""

from collections.abc import Callable, Sequence

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import control, views
from tilewright.graph.ops.arranging import parts, row
from tilewright.graph.ops.contractions import matmul
from tilewright.graph.ops.elementwise import arithmetic, cast, pointwise
from tilewright.graph.scalar import Scalar, select
from tilewright.indexing.expression import ONE, Index

Activation = Callable[[Scalar], Scalar]
Cell = Callable[[Tensor, Sequence[Tensor]], list[Tensor]]  # of the input's share and the state; the output comes first


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight is [outputs, inputs]. The result is not yet rounded."""
    product = matmul(cast(x, weight.dtype), views.transpose(weight, [1, 0]))
    return product if bias is None else arithmetic(Scalar.__add__, product, cast(bias, product.dtype))


def plain_cell(weight: Tensor, activate: Activation) -> Cell:
    return lambda shares, state: [arithmetic(activate, project(state[0], weight, shares))]


def gated_cell(weight: Tensor, bias: Tensor, gate: Activation, activate: Activation, resets_last: bool) -> Cell:
    """A GRU, with the gates in the order update, reset, candidate."""

    def cell(shares: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        given, own = parts(shares, 3), parts(project(state[0], weight, bias), 3) if resets_last else []
        if not resets_last:
            own = [project(state[0], w, b) for w, b in zip(parts(weight, 3, 0)[:2], parts(bias, 3), strict=False)]
        update, reset = (arithmetic(lambda a, b: gate(a + b), given[n], own[n]) for n in range(2))
        kept = arithmetic(Scalar.__mul__, reset, own[2] if resets_last else state[0])
        kept = kept if resets_last else project(kept, parts(weight, 3, 0)[2], parts(bias, 3)[2])
        return [arithmetic(lambda z, a, b, old: (1 - z) * activate(a + b) + z * old, update, given[2], kept, state[0])]

    return cell


def memory_cell(weight: Tensor, peepholes: Tensor | None, activations: Sequence[Activation], is_coupled: bool) -> Cell:
    """An LSTM, with the gates in the order input, output, forget, candidate. The state is the output and the memory."""
    gate, activate, activate_memory = activations

    def opened(gates: Sequence[Tensor], number: int, memory: Tensor) -> Tensor:
        if peepholes is None:
            return arithmetic(gate, gates[number])
        peephole = cast(parts(peepholes, 3)[number], memory.dtype)
        return arithmetic(lambda total, weight, seen: gate(total + weight * seen), gates[number], peephole, memory)

    def cell(shares: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        gates = parts(project(state[0], weight, shares), 4)
        admit = opened(gates, 0, state[1])
        keep = arithmetic(lambda value: 1 - value, admit) if is_coupled else opened(gates, 2, state[1])
        memory = arithmetic(lambda f, old, i, new: f * old + i * activate(new), keep, state[1], admit, gates[3])
        return [arithmetic(lambda o, value: o * activate_memory(value), opened(gates, 1, memory), memory), memory]

    return cell


def run(
    cell: Cell,
    shares: Tensor,
    initial: Sequence[Tensor],
    lengths: Tensor | None,
    is_reversed: bool,
    captured: Sequence[Tensor],
    name: str,
) -> tuple[Tensor, list[Tensor]]:
    """The outputs of all steps, and the last state. `shares` is [steps, batch, gates].

    Beyond its length, a sequence gives zeros and keeps its state.
    """
    steps = shares.shape[0]

    def step(number: Index, state: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        time = steps - 1 - number if is_reversed else number
        following = cell(row(shares, time), state)
        if lengths is None:
            return following, following[:1]
        is_live = pointwise(lambda n: scalar.cast(n, DType.INT64) > scalar.index_value(time), lengths)
        is_live = views.reshape(is_live, [lengths.size, ONE])
        output = pointwise(lambda live, new: select(live, new, 0), is_live, following[0])
        return [pointwise(select, is_live, new, old) for new, old in zip(following, state, strict=True)], [output]

    wide = [cast(x, shares.dtype) for x in initial]
    last, (outputs,) = control.scan(step, wide, steps, [shares, *captured], name)
    return views.flip(outputs, [0]) if is_reversed else outputs, last
