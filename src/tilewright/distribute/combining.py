"""Combines the columns of a tile: within each vector, then between lanes, then between subgroups."""

import functools
from collections.abc import Callable, Sequence

from tilewright.buffers import Buffer, Space
from tilewright.dispatch.ir import read
from tilewright.distribute.functions import expand_functions
from tilewright.distribute.vectors import Evaluator, Held, Lane, Point, reduce_vector
from tilewright.graph import scalar
from tilewright.graph.combiners import State, combine, empty_state
from tilewright.indexing.expression import ONE, Index, variable
from tilewright.indexing.layout import Digit, Level, element_of
from tilewright.indexing.maps import Bound
from tilewright.thread.ir import Value
from tilewright.tile.ir import Combine, Fold

Values = tuple[Value, ...]

_MOST_READ = 8  # values that one lane reads from other subgroups; more are shared out among lanes, and shuffled


def emit_combine(
    lane: Lane, statement: Combine, subgroups: Index, place: Callable[[Buffer], None], may_be_own: bool
) -> None:
    """`place` finds room in staged memory, which with `may_be_own` need not be shared with other statements."""
    states = list(zip(*map(lane.registers, statement.fragments), strict=True))
    for registers in states:
        _Combination(lane, statement, registers, subgroups, place).emit(may_be_own and len(states) == 1)


def emit_fold(lane: Lane, fold: Fold) -> None:
    """Whole vectors are combined first, so that their elements are independent chains."""
    rows: dict[Value, list[Value]] = {}
    for register, point in zip(lane.registers(fold.tile), lane.points(fold.tile.layout), strict=True):
        rows.setdefault(lane.register_for_row(fold.fragment, point), []).append(register)
    merge = functools.partial(lane.builder.compute, fold.combiner, fold.tile.dtype)
    for total, registers in rows.items():
        own = reduce_vector(lane.builder, functools.reduce(merge, registers), fold.combiner)
        lane.builder.move(total, merge(total, own))


class _Combination:
    """`total` covers ever more columns. `before` covers those of them that lie left of the lane's own."""

    def __init__(
        self, lane: Lane, statement: Combine, total: Values, subgroups: Index, place: Callable[[Buffer], None]
    ) -> None:
        self.lane, self.builder, self.statement = lane, lane.builder, statement
        self.threads, self.place = subgroups * lane.target.lanes, place
        self.empty = empty_state(statement.combiner, statement.fragments[0].dtype)
        self.before: State = self.empty
        self.total = total

    def emit(self, may_be_own: bool) -> None:
        digits = {digit.level: digit for digit in self.statement.fragments[0].layout.axes[1]}
        registers, running = self.total, [self.total]
        if Level.ELEMENT in digits:
            running = self._within_vectors()
        if lanes := digits.get(Level.LANE):
            self._between_lanes(lanes)
        if subgroups := digits.get(Level.SUBGROUP):
            self._between_subgroups(subgroups, lanes, may_be_own)
        if self.statement.running:
            own = (self.builder.compute("join", parts[0].dtype, *parts) for parts in zip(*running, strict=True))
            values = self._merged([self.before, _held(tuple(own))])
            for fragment, value in zip(self.statement.running, values, strict=True):
                self.builder.move(self.lane.registers(fragment)[0], value)
        for register, value in zip(registers, self.total, strict=True):
            self.builder.move(register, value)

    def _merged(self, states: Sequence[State], point: Point | None = None) -> Values:
        evaluate = Evaluator(self.lane)
        state = combine(self.statement.combiner, states, not self.lane.target.is_cpu)
        return tuple(
            evaluate(expand_functions(value, self.lane.target), point or Point(0, 0, 1, {})) for value in state
        )

    def _part(self, start: int, width: int) -> Values:
        return tuple(self.builder.extract(value, start, width) for value in self.total)

    def _within_vectors(self) -> list[Values]:
        """Returns the running totals of the elements, if they are wanted."""
        width, running = self.total[0].width, []
        if self.statement.running:
            running.append(self._part(0, 1))
            for element in range(1, width):
                running.append(self._merged([_held(running[-1]), _held(self._part(element, 1))]))
            self.total = running[-1]
        while (half := self.total[0].width // 2) > 0:
            self.total = self._merged([_held(self._part(start, half)) for start in (0, half)])
        return running

    def _take_in(self, states: Sequence[tuple[Bound, State]], point: Point | None = None) -> None:
        """Each state lies left of the lane's columns if its bound holds."""
        if self.statement.running:
            earlier = [
                tuple(scalar.select(scalar.within([bound]), *pair) for pair in zip(state, self.empty, strict=True))
                for bound, state in states
            ]
            self.before = _held(self._merged([*earlier, self.before], point))

    def _between_lanes(self, lanes: Digit) -> None:
        for bit in range(lanes.radix.bit_length() - 1):
            mask, other = lanes.stride << bit, tuple(Value(value.dtype, value.width) for value in self.total)
            for value, result in zip(self.total, other, strict=True):
                self.builder.call("shuffle_xor", value, results=[result], mask=mask)
            self._take_in([(Bound(self.lane.lane // mask % 2 - 1, ONE), _held(other))])
            self.total = self._merged([_held(self.total), _held(other)])

    def _between_subgroups(self, subgroups: Digit, lanes: Digit | None, may_be_own: bool) -> None:
        """Every lane publishes its values and reads those of the same lane in the other subgroups, in a fixed order."""
        width, me = max(value.width for value in self.total), self.lane.subgroup
        dtype, at = self.total[0].dtype, variable("at", width)
        # Memory that is used only once needs no barrier to free it.
        is_own = may_be_own and width * len(self.total) == 1 and not self.statement.running
        name = f"exchange_{self.statement.fragments[0]}" if is_own else f"exchange_{dtype}"
        exchange = Buffer(name, dtype, self.threads * width * len(self.total), Space.STAGED)
        self.place(exchange)
        point = Point(0, 0, width, {at: element_of(width) % width})

        def slot(part: int, subgroup: Index) -> Index:
            return (part * self.threads + subgroup * self.lane.target.lanes + self.lane.lane) * width + at

        for part, value in enumerate(self.total):
            Evaluator(self.lane).store(exchange, slot(part, me), (), value, point)
        self.builder.call("workgroup_barrier")
        rank = me // subgroups.stride % subgroups.radix

        def share(number: Index) -> State:
            other = me + (number - rank) * subgroups.stride
            return tuple(read(exchange, slot(part, other)) for part in range(len(self.total)))

        is_many = subgroups.radix * len(self.total) * width > _MOST_READ and subgroups.radix.bit_count() == 1
        if lanes and is_many and not self.statement.running:
            lanes = lanes._replace(radix=min(lanes.radix, subgroups.radix))
            own = self.lane.lane // lanes.stride % lanes.radix
            self.total = self._merged([share(own + n) for n in range(0, subgroups.radix, lanes.radix)], point)
            self._between_lanes(lanes)
        else:
            shares = [share(ONE * number) for number in range(subgroups.radix)]
            self._take_in([(Bound(ONE * number, rank), x) for number, x in enumerate(shares[:-1])], point)
            self.total = self._merged(shares, point)
        if not is_own:
            self.builder.call("workgroup_barrier")


def _held(values: Values) -> State:
    return tuple(map(Held, values))
