"""Branches and loops.

JAX writes a scan as a `while` with a counter, which stores each result into a row of a tensor that it carries. Taken at
its word, every turn would read the condition back and copy that whole tensor. So counters and such rows are recognised.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilewright.frontends.stablehlo.blocks import Block, Operation
from tilewright.frontends.stablehlo.call import Call, flattened, grouped, translates
from tilewright.frontends.stablehlo.sizes import size_if_known
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import control, slices, views
from tilewright.graph.ops.complexes import Parts
from tilewright.graph.scalar import index_value
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, size

_TURN = size("turn")


@translates("case", "if")
def _branch(call: Call) -> list[Tensor]:
    arms = [partial(call.run, region) for region in call.operation.regions]
    return control.branch(call[0], arms[::-1] if call.operation.name == "if" else arms, call.captured, call.label)


class _Rows(NamedTuple):
    """A tensor of the state that does nothing but receive one row in each turn."""

    store: Operation
    is_reversed: bool


class _While:
    """The state's values go by their positions."""

    def __init__(self, call: Call) -> None:
        self.call, (self.condition, self.body) = call, call.operation.regions
        self.tested, self.before = list(self.condition.arguments), list(self.body.arguments)
        self.fixed = [n for n, value in enumerate(self.before) if self.body.results[n] == value]
        self._makers = {
            value: op for block in call.operation.regions for op in block.operations for value in op.results
        }
        self._counter: dict[int, Index] = {}
        self.count = self._count()

    def _index(self, value: int) -> Index | None:
        """A sum of sizes and the counter."""
        if (op := self._makers.get(value)) is None:
            fixed = {names[n]: self.call.values[n] for names in (self.tested, self.before) for n in self.fixed}
            outer = fixed.get(value) or self.call.scope.values.get(value)
            return size_if_known(outer[0]) if outer else self._counter.get(value)
        if op.name == "constant" and not op.results[value].shape and not op.results[value].dtype.is_float:
            return as_index(op.attributes["value"].item())
        if (
            op.name in ("add", "subtract")
            and (left := self._index(op.operands[0]))
            and (right := self._index(op.operands[1]))
        ):
            return left + right if op.name == "add" else left - right
        return None

    def _count(self) -> Index | None:
        test = self._makers.get(self.condition.results[0])
        if not test or test.attributes.get("comparison_direction") != "LT" or test.operands[0] not in self.tested:
            return None
        position = self.tested.index(test.operands[0])
        if not (start := size_if_known(self.call.values[position][0])) or not (end := self._index(test.operands[1])):
            return None
        self._counter[self.before[position]] = start + _TURN
        return end - start if self._index(self.body.results[position]) is start + _TURN + ONE else None

    def rows(self) -> dict[int, _Rows]:
        uses, found = Counter([*self.body.reads, *self.condition.reads]), {}
        for n, (before, after) in enumerate(zip(self.before, self.body.results, strict=True)):
            store = self._makers.get(after)
            if not self.count or not store or store.name != "dynamic_update_slice" or store.operands[0] != before:
                continue
            row, *starts = store.operands[1:]
            is_one_row = row in self._makers and self._makers[row].results[row].shape[:1] == (1,)
            if not is_one_row or (uses[before], uses[after], uses[self.tested[n]]) != (1, 1, 0):
                continue
            place, *others = map(self._index, starts)
            fits = self.count.is_within(self.call.values[n][0].shape[0] + 1) and all(x is ZERO for x in others)
            if fits and place in (_TURN, self.count - 1 - _TURN):
                found[n] = _Rows(store, place is not _TURN)
        return found


@translates("while")
def _while(call: Call) -> Parts:
    loop = _While(call)
    rows = loop.rows()
    carried = [n for n in range(len(call.values)) if n not in loop.fixed and n not in rows]
    stores = [x.store for x in rows.values()]
    body = replace(
        loop.body,
        operations=tuple(op for op in loop.body.operations if op not in stores),
        results=(*(loop.body.results[n] for n in carried), *(store.operands[1] for store in stores)),
    )

    def with_changes(positions: list[int], parts: list[Tensor]) -> Parts:
        changed = dict(zip(positions, grouped(parts, (len(call.values[n]) for n in positions)), strict=True))
        return flattened(changed.get(n, value) for n, value in enumerate(call.values))

    def run(block: Block, state: list[Tensor]) -> Parts:
        return call.run(block, with_changes(carried, state))

    def turn(_: Index, state: list[Tensor]) -> control.Iteration:
        results = run(body, state)
        return control.Iteration(results[: len(state)], [views.reshape(x, x.shape[1:]) for x in results[len(state) :]])

    initial = flattened(call.values[n] for n in carried)
    captured = [*call.captured, *flattened(call.values[n] for n in loop.fixed)]
    if not loop.count:
        state = control.while_loop(
            lambda x: run(loop.condition, x)[0], partial(run, body), initial, captured, call.label
        )
        return with_changes(carried, state)
    state, stacks = control.loop(turn, initial, loop.count, None, captured, call.label, is_numbered=False)
    targets = ((x, rows[n].is_reversed) for n in rows for x in call.values[n])
    for stack, (x, is_reversed) in zip(stacks, targets, strict=True):
        state.append(slices.replace_window(x, views.flip(stack, [0] * is_reversed), [index_value(ZERO)] * x.rank))
    return with_changes([*carried, *rows], state)
