"""The generator for everything but contractions: elementwise ops, reductions, normalisations, scans and scatters.

    for each tile of rows:
        for each pass:
            for each step along the columns:
                add to the pass's reductions, and store the results that need none of them
            combine the columns

Where the steps are few they are written out. The passes then name the same loads, so the row is read only once.
A GPU keeps as much of a longer row as it can in staged memory.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.buffers import Buffer, Space
from tilewright.config.schedules import BundleSchedule
from tilewright.config.sweep import Pass, SweepSchedule
from tilewright.dispatch.ir import Result, fullest_offsets, read
from tilewright.graph import scalar
from tilewright.graph.approximations import roughly
from tilewright.graph.combiners import State, combine, empty_state
from tilewright.graph.folds import Scan, carried_with
from tilewright.graph.ir import REPLACE
from tilewright.graph.scalar import Apply, Check, Literal, Load, Reduction, Scalar
from tilewright.indexing.expression import (
    ONE,
    ZERO,
    Index,
    Symbol,
    ceil_divide,
    maximum,
    minimum,
    product,
    round_up,
    variable,
)
from tilewright.indexing.layout import Layout
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import Bound, Bounds, flat_position, symbols_of, trip_count
from tilewright.tile import grid
from tilewright.tile.ir import (
    Assign,
    Block,
    Combine,
    Fragment,
    Let,
    Loop,
    Role,
    Statement,
    Store,
    Transpose,
    When,
    Workgroup,
)

_UNROLL = 9  # loads of several steps in flight, on a GPU


def tile_sweep(schedule: SweepSchedule) -> Workgroup:
    return _Generator(schedule).workgroup()


def tile_bundle(schedule: BundleSchedule) -> Workgroup:
    """Each member takes a range of the workgroups."""
    members = list(map(tile_sweep, schedule.members))
    *starts, count = itertools.accumulate((member.number.extent for member in members), initial=ZERO)
    number = variable("bundled", count)
    body = tuple(
        When((Bound(number - start, x.number.extent),), (Let(x.number, number - start), *x.roles[0].body))
        for start, x in zip(starts, members, strict=True)
    )
    parameters = tuple(dict.fromkeys(buffer for member in members for buffer in member.parameters))
    role = Role("all", members[0].roles[0].subgroups, body)
    return Workgroup(parameters, number, (role,), extents=sum((member.extents for member in members), ()))


class _Step(NamedTuple):
    schedule: SweepSchedule
    values: dict[Symbol, Index]
    bounds: list[tuple[Loops, Bounds]]  # of the rows, and of the columns
    padded: list[tuple[Loops, Bounds]]  # the same, to the end of the last vector

    def limits(self, access: Load) -> list[tuple[Loops, Bounds]]:
        return self.padded if self.schedule.has_room(access) else self.bounds

    def placed(self, root: Scalar) -> Scalar:
        """A load gets only the bounds of the loops that it uses, so that steps can share it."""

        def rule(node: Scalar) -> Scalar:
            if isinstance(node, Load):
                needed = (
                    x for loops, bounds in self.limits(node) if not node.symbols.isdisjoint(loops) for x in bounds
                )
                return Load(node.source, node.map.restrict(needed), node.lookups)
            if isinstance(node, Check):
                return scalar.check(node.condition, node.message, (*node.bounds, *self.bounds[0][1], *self.is_column))
            return node

        return scalar.substitute(scalar.rewrite(root, rule), self.values)

    @property
    def is_column(self) -> Bounds:
        return self.bounds[1][1]

    def masked(self, term: Scalar, fill: Literal) -> Scalar:
        load = scalar.without_casts(term)
        is_zero_outside = isinstance(load, Load) and set(self.is_column) <= set(load.map.bounds)
        return term if is_zero_outside and fill.value == 0 else scalar.select(scalar.within(self.is_column), term, fill)


class _Stretch(NamedTuple):
    """A loop along some of the columns."""

    first_step: int
    turn: Symbol
    steps_in_a_turn: int
    is_stashed: bool = False

    @property
    def numbers(self) -> list[Index]:
        start = self.turn % self.turn.extent * self.steps_in_a_turn + self.first_step
        return [start + step for step in range(self.steps_in_a_turn)]


class _Generator:
    def __init__(self, schedule: SweepSchedule) -> None:
        self.schedule, self.dispatch, self.config = schedule, schedule.dispatch, schedule.config
        self.layout, self.rows = schedule.layout, schedule.run(schedule.sweep.rows, 0)
        self.turns = self.config.workgroup[0] // self.layout.shape[0]
        self.group = variable("row_tile", ceil_divide(self.rows.extent, self.config.workgroup[0]))
        self.block: Index = self.group  # of rows, that the lanes hold at once
        self.known: dict[Scalar, Scalar] = {}  # the reductions that earlier passes have finished
        self.stash: dict[Scalar, Scalar] = {}  # where loads have been put: staged memory, or a transposed square
        self.staged: tuple[Buffer, ...] = ()

    def workgroup(self) -> Workgroup:
        dispatch, group, passes = self.dispatch, self.group, self.schedule.sweep.passes
        program = self._in_turns() if self.turns > 1 else self._program(group)
        loops = [dispatch.split, group] if dispatch.split else [group]
        number = grid.workgroup_number(loops, self.schedule.target.most_workgroups)
        role = Role("all", self.schedule.subgroups, grid.over_tiles(loops, number, program))
        # Left to itself, the assembler saves registers to fit more workgroups on a unit. It spills a jammed kernel's,
        # and makes loads wait for each other's where there are no more workgroups to fit.
        occupancy = None if self.config.jam == (1, 1) else self.config.occupancy
        if not occupancy and self.schedule.has_spare_registers(number.extent):
            occupancy = 2
        extents = self.rows.extent, *(self.schedule.run(x.loops, 1).extent for x in passes)
        return Workgroup(dispatch.parameters, number, (role,), self.staged, occupancy=occupancy, extents=extents)

    def _program(self, block: Index) -> Block:
        self.block, self.known, sweep = block, {}, self.schedule.sweep
        return tuple(self._scan(sweep.scan) if sweep.scan else (x for work in sweep.passes for x in self._pass(work)))

    def _in_turns(self) -> Block:
        """A CPU's blocks of rows. The innermost rows get loops of their own, which keeps divisions out of them."""
        (*outer, inner), height = self.rows.shape or (ONE,), self.layout.shape[0]
        if inner % height is not ZERO or inner // height is ONE:
            outer, inner = [], self.rows.extent
        line, length = variable("row_line", product(outer)), ceil_divide(inner, height)
        start = self.group * self.turns
        stop, first = minimum(start + self.turns, line.extent * length), line % line.extent * length
        body: list[Statement] = []
        for count in (ONE, length - 2, ONE) if self._has_edges(length) else (length,):
            if count is not ZERO:
                block = variable(f"row_block{len(body)}", count)
                program = self._program(first + block % count)
                body.append(Loop(block, minimum(stop - first, count), program, maximum(start - first, 0)))
                first += count
        return (Loop(line, ceil_divide(stop, length), tuple(body), start // length),) if outer else tuple(body)

    def _has_edges(self, blocks: Index) -> bool:
        """Whether the first and the last vector of a row are best written out, so that the others test nothing."""
        sweep = self.schedule.sweep
        if sweep.vector_axis or self.config.patch or (blocks.constant or 0) < 2:
            return False
        return any(
            loop in symbols_of(access.map.bounds) or not access.map.indices[0].stride(loop)
            for access, loop in sweep.vector_accesses
            if not access.lookups
        )

    def _step(self, loops: Loops, number: Index) -> _Step:
        runs = self.rows, self.schedule.run(loops, 1)
        firsts, tile = (self.block, number), zip(self.layout.shape, self.layout.coordinates, strict=True)
        places = [first * length + at % length for first, (length, at) in zip(firsts, tile, strict=True)]
        values = runs[0].values(places[0]) | runs[1].values(places[1])
        bounds = [(run.loops, run.bounds(place)) for run, place in zip(runs, places, strict=True)]
        padded, axis = list(bounds), self.schedule.sweep.vector_axis
        if (run := runs[axis]).loops and run.multiple % self.config.thread[axis] == 0:
            whole = variable("whole", round_up(run.inner_extent, self.config.thread[axis]))
            padded[axis] = run.loops, dataclasses.replace(run, loops=(*run.loops[:-1], whole)).bounds(places[axis])
        return _Step(self.schedule, values, bounds, padded)

    def _placed(self, value: Scalar, step: _Step) -> Scalar:
        return scalar.replace(step.placed(scalar.replace(value, self.known)), self.stash)

    def _cheapened(self, value: Scalar) -> Scalar:
        return roughly(value) if self.schedule.is_rough else value

    def _pass(self, work: Pass) -> Iterator[Statement]:
        totals: dict[Reduction, tuple[Fragment, ...]] = {}
        for node in work.reductions:
            first = len(self.known) + sum(map(len, totals.values()))
            totals[node] = tuple(self._fragment(f"total{first + n}", node) for n in range(len(node.children)))
            yield from map(Assign, totals[node], empty_state(node.combiner, node.dtype))

        for number, load in enumerate(self.schedule.squares):
            yield from self._transposing(f"square{number}", self._step((), ZERO).placed(load))

        is_first = work is self.schedule.sweep.passes[0]
        # A second reading starts at the end, which the cache is likeliest to have kept.
        for stretch in self._stretches(work)[:: 1 if is_first else -1]:
            numbers = stretch.numbers
            body = [x for node, some in self._in_order(work, numbers) for x in self._update(node, totals[node], some)]
            body += (self._store(x, self._step(work.loops, number)) for number in numbers for x in work.results)
            if is_first and stretch.is_stashed:
                body += self._stashing(work, numbers)
            yield from self._repeated(stretch.turn, tuple(body), self.dispatch.split if work.loops else None)

        for node, state in totals.items():
            yield Combine(state, node.combiner)
            self.known.update(zip(carried_with(node), state, strict=True))

    def _in_order(self, work: Pass, numbers: list[Index]) -> list[tuple[Reduction, list[Index]]]:
        """Which steps each reduction takes in next. Overlapping windows go by address, so that loads die young."""
        if self.config.jam_height == 1:
            return [(node, numbers) for node in work.reductions]

        def address(node: Reduction, number: Index) -> int:
            return fullest_offsets(node)[0].substitute({node.loops[0]: number}).offset

        return [
            (node, [n]) for node, n in sorted(itertools.product(work.reductions, numbers), key=lambda x: address(*x))
        ]

    def _stretches(self, work: Pass) -> list[_Stretch]:
        """A long row on a GPU has a loop for what is stashed, one for its other whole turns, and then the rest."""
        steps, at_once, config = self.schedule.steps_of(work), self.schedule.steps_at_once(work), self.config
        whole = (self.schedule.run(work.loops, 1).extent.constant or 0) // (at_once * config.reduction)
        if whole < 2 or at_once == 1 or self.dispatch.split or self.schedule.target.is_cpu:
            return [_Stretch(0, variable("step", ceil_divide(steps, at_once)), at_once)]
        kept = min(whole, self.schedule.stashed[1]) if self.schedule.stashed else 0
        parts = (0, kept, at_once), (kept, whole - kept, at_once), (whole, 1, steps.offset - whole * at_once)
        return [
            _Stretch(first * at_once, variable("step", turns), count, is_stashed=number == 0)
            for number, (first, turns, count) in enumerate(parts)
            if turns * count
        ]

    def _stashing(self, work: Pass, numbers: list[Index]) -> Iterator[Store]:
        """Each lane reads back only what it has stored itself."""
        assert self.schedule.stashed
        (load, turns), tile = self.schedule.stashed, self.layout.coordinates
        size = trip_count(tile)
        self.staged = (buffer := Buffer("stash", load.dtype, size * turns * len(numbers), Space.STAGED),)
        for number in numbers:
            value, offset = self._step(work.loops, number).placed(load), number * size + flat_position(tile)
            self.stash[value] = read(buffer, offset)
            yield Store(self.layout, buffer, offset, (), value)

    def _transposing(self, name: str, load: Scalar) -> Iterator[Statement]:
        (down, across), columns = self.layout.axes
        turned = Fragment(f"turned_{name}", load.dtype, Layout(((across, down), columns)))
        self.stash[load] = square = self._fragment(name, load)
        yield from (Assign(turned, load), Transpose(square, turned))

    def _fragment(self, name: str, like: Scalar) -> Fragment:
        return Fragment(name, like.dtype, self.layout)

    def _repeated(self, turn: Symbol, body: Block, split: Symbol | None = None) -> Block:
        if turn.extent is ONE and not split:
            return body
        if self.schedule.target.is_cpu:
            start, stop = grid.share_of(turn.extent, split)
            return (Loop(turn, stop, body, start),)
        unroll = min(_UNROLL // math.prod(self.config.jam) or 1, turn.extent.constant or _UNROLL // 2)
        if split:  # shares that advance together walk through memory as one stream
            return (Loop(turn, turn.extent, body, split, split.extent),)
        return (Loop(turn, turn.extent, body, unroll=unroll if self.config.stages == 1 else 1),)

    def _update(self, node: Reduction, state: tuple[Fragment, ...], numbers: list[Index]) -> Iterator[Statement]:
        steps, empty = [self._step(node.loops, number) for number in numbers], empty_state(node.combiner, node.dtype)
        terms = [[self._placed(operand, step) for operand in node.children] for step in steps]
        if node.combiner == "add":
            total: Scalar = state[0]
            for step, (term,) in zip(steps, terms, strict=True):
                total = _added(total, term, step)
            yield Assign(state[0], self._cheapened(total))
            return
        states: list[State] = [tuple(map(step.masked, term, empty)) for step, term in zip(steps, terms, strict=True)]
        is_cpu = self.schedule.target.is_cpu  # which tests only the first operand of a maximum for NaN
        states = [*states, state] if is_cpu and len(state) == 1 else [state, *states]
        values = tuple(map(self._cheapened, combine(node.combiner, states, not is_cpu)))
        if len(state) > 1:  # each new value needs all the old ones
            following = tuple(self._fragment(f"next_{fragment}", fragment) for fragment in state)
            yield from map(Assign, following, values)
            values = following
        yield from map(Assign, state, values)

    def _store(self, result: Result, step: _Step) -> Store:
        x = result.transformed(lambda node: self._placed(node, step))
        every = (bound for _, bounds in step.limits(result.destination) for bound in bounds)
        x = dataclasses.replace(x, bounds=x.destination.map.restrict(every).bounds)
        if self.dispatch.is_ordered and x.combiner and x.combiner != REPLACE:  # no other thread has this row
            x = Result.at(x.destination, scalar.apply(x.combiner, x.destination, x.value), REPLACE)
        return Store(self.layout, x.buffer, x.offset, x.bounds, self._cheapened(x.value), x.lookups, x.combiner)

    def _scan(self, scan: Scan) -> Iterator[Statement]:
        carry, part, running = (self._fragment(name, scan) for name in ("carry", "part", "running"))
        work = Pass(self.schedule.sweep.columns, results=list(self.dispatch.results))
        turn = variable("step", self.schedule.steps_of(work))
        step = self._step(work.loops, turn % turn.extent)
        term = step.placed(scalar.substitute(scan.operand, Run(scan.loops).values(scan.last)))
        (self.known[scan],) = combine(scan.combiner, [(carry,), (running,)])
        body: Block = (
            Assign(part, term),
            Combine((part,), scan.combiner, (running,)),
            *(self._store(result, step) for result in work.results),
            Assign(carry, *combine(scan.combiner, [(carry,), (part,)])),
        )
        yield Assign(carry, *empty_state(scan.combiner, scan.dtype))
        yield from self._repeated(turn, body)


def _added(total: Scalar, term: Scalar, step: _Step) -> Scalar:
    zero = scalar.literal(0, term.dtype)
    if isinstance(term, Apply) and term.dtype.is_float:
        if term.operation == "multiply":
            return scalar.apply("fma", *(step.masked(factor, zero) for factor in term.operands), total)
        if term.operation == "add" and isinstance(last := term.operands[1], Apply) and last.operation == "multiply":
            return _added(_added(total, term.operands[0], step), last, step)
    return total + step.masked(term, zero)
