"""The generator for everything but contractions: elementwise ops, reductions, normalisations, scans and scatters.

    for each tile of rows:
        for each pass:
            for each step along the columns:
                add to the pass's reductions, and store the results that need none of them
            combine the columns

Where the steps are few they are written out. The passes then name the same loads, so the row is read only once.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.config.schedules import BundleSchedule
from tilewright.config.sweep import Pass, SweepSchedule
from tilewright.dispatch.ir import Result
from tilewright.graph import scalar
from tilewright.graph.approximations import roughly
from tilewright.graph.combiners import State, combine, empty_state
from tilewright.graph.folds import Scan, carried_with
from tilewright.graph.ir import REPLACE
from tilewright.graph.scalar import Apply, Check, Literal, Load, Reduction, Scalar
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, ceil_divide, minimum, round_up, variable
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import Bound, Bounds
from tilewright.tile import grid
from tilewright.tile.ir import Assign, Block, Combine, Fragment, Let, Loop, Role, Statement, Store, When, Workgroup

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
    values: dict[Symbol, Index]
    reach: list[tuple[Loops, Bounds]]  # of accesses along the rows and the columns; they may run on into padding
    is_column: Bounds

    @property
    def bounds(self) -> Bounds:
        return tuple(bound for _, bounds in self.reach for bound in bounds)

    def placed(self, root: Scalar) -> Scalar:
        """A load gets only the bounds of the loops that it uses, so that steps can share it."""

        def rule(node: Scalar) -> Scalar:
            if isinstance(node, Load):
                needed = (bounds for loops, bounds in self.reach if not node.symbols.isdisjoint(loops))
                return Load(node.source, node.map.restrict(sum(needed, ())), node.lookups)
            return (
                scalar.check(node.condition, node.message, node.bounds + self.bounds)
                if isinstance(node, Check)
                else node
            )

        return scalar.substitute(scalar.rewrite(root, rule), self.values)

    def masked(self, term: Scalar, fill: Literal) -> Scalar:
        load = scalar.without_casts(term)
        is_zero_outside = isinstance(load, Load) and set(self.is_column) <= set(load.map.bounds)
        return term if is_zero_outside and fill.value == 0 else scalar.select(scalar.within(self.is_column), term, fill)


class _Generator:
    def __init__(self, schedule: SweepSchedule) -> None:
        self.schedule, self.dispatch, self.config = schedule, schedule.dispatch, schedule.config
        self.layout, self.rows = schedule.layout, schedule.run(schedule.sweep.rows, 0)
        self.turns = self.config.workgroup[0] // self.layout.shape[0]
        self.group = variable("row_tile", ceil_divide(self.rows.extent, self.config.workgroup[0]))
        self.block = self.group
        if self.turns > 1:
            self.block = variable("row_block", ceil_divide(self.rows.extent, self.layout.shape[0]))
        self.known: dict[Scalar, Scalar] = {}  # the reductions that earlier passes have finished

    def workgroup(self) -> Workgroup:
        dispatch, group, passes = self.dispatch, self.group, self.schedule.sweep.passes
        scan = self.schedule.sweep.scan
        program = tuple(self._scan(scan) if scan else (statement for x in passes for statement in self._pass(x)))
        if self.turns > 1:
            stop = minimum((group + 1) * self.turns, self.block.extent)
            program = (Loop(self.block, stop, program, group * self.turns),)
        loops = [dispatch.split, group] if dispatch.split else [group]
        number = grid.workgroup_number(loops, self.schedule.target.most_workgroups)
        role = Role("all", self.schedule.subgroups, grid.over_tiles(loops, number, program))
        # Left to itself, the assembler spills a jammed kernel's registers to fit more workgroups on a unit.
        occupancy = None if self.config.jam == (1, 1) else 2
        extents = self.rows.extent, *(self.schedule.run(x.loops, 1).extent for x in passes)
        return Workgroup(dispatch.parameters, number, (role,), occupancy=occupancy, extents=extents)

    def _step(self, loops: Loops, number: Index) -> _Step:
        runs = self.rows, self.schedule.run(loops, 1)
        firsts, tile = (self.block, number), zip(self.layout.shape, self.layout.coordinates, strict=True)
        places = [first * length + at % length for first, (length, at) in zip(firsts, tile, strict=True)]
        values = runs[0].values(places[0]) | runs[1].values(places[1])
        bounds = [run.bounds(place) for run, place in zip(runs, places, strict=True)]
        reach, axis = list(bounds), self.schedule.sweep.vector_axis
        if self.schedule.may_reach_into_padding and (run := runs[axis]).loops:
            whole = variable("whole", round_up(run.inner_extent, self.config.thread[axis]))
            reach[axis] = Run((*run.loops[:-1], whole)).bounds(places[axis])
        return _Step(values, [(run.loops, x) for run, x in zip(runs, reach, strict=True)], bounds[1])

    def _placed(self, value: Scalar, step: _Step) -> Scalar:
        return step.placed(scalar.replace(value, self.known))

    def _cheapened(self, value: Scalar) -> Scalar:
        return roughly(value) if self.schedule.is_rough else value

    def _pass(self, work: Pass) -> Iterator[Statement]:
        totals: dict[Reduction, tuple[Fragment, ...]] = {}
        for node in work.reductions:
            first = len(self.known) + sum(map(len, totals.values()))
            totals[node] = tuple(self._fragment(f"total{first + n}", node) for n in range(len(node.children)))
            yield from map(Assign, totals[node], empty_state(node.combiner, node.dtype))

        at_once = self.schedule.steps_at_once(work)
        turn = variable("step", ceil_divide(self.schedule.steps_of(work), at_once))
        # A second reading starts at the end, which the cache is likeliest to have kept.
        backwards = self.known and not totals and not self.schedule.target.is_cpu
        numbers = [(turn.extent - 1 - turn if backwards else turn) % turn.extent * at_once + n for n in range(at_once)]
        body = [statement for node in totals for statement in self._update(node, totals[node], numbers)]
        body += (self._store(x, self._step(work.loops, number)) for number in numbers for x in work.results)
        is_shared = bool(
            work.loops
        )  # a split gives each share some of the columns, and a result of its own for the row
        yield from self._repeated(turn, tuple(body), self.dispatch.split if is_shared else None, at_once)

        for node, state in totals.items():
            yield Combine(state, node.combiner)
            self.known.update(zip(carried_with(node), state, strict=True))

    def _fragment(self, name: str, like: Scalar) -> Fragment:
        return Fragment(name, like.dtype, self.layout)

    def _repeated(self, turn: Symbol, body: Block, split: Symbol | None = None, at_once: int = 1) -> Block:
        if turn.extent is ONE and not split:
            return body
        start, stop = grid.share_of(turn.extent, split)
        unroll = min(_UNROLL // self.config.jam[0] // self.config.jam[1] or 1, (stop - start).constant or _UNROLL // 2)
        return (Loop(turn, stop, body, start, unroll=1 if self.schedule.target.is_cpu or at_once > 1 else unroll),)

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
        values = tuple(map(self._cheapened, combine(node.combiner, [state, *states])))
        if len(state) > 1:  # each new value needs all the old ones
            following = tuple(self._fragment(f"next_{fragment}", fragment) for fragment in state)
            yield from map(Assign, following, values)
            values = following
        yield from map(Assign, state, values)

    def _store(self, result: Result, step: _Step) -> Store:
        x = result.transformed(lambda node: self._placed(node, step))
        x = dataclasses.replace(x, bounds=x.destination.map.restrict(step.bounds).bounds)
        if self.schedule.target.is_cpu and x.combiner and x.combiner != REPLACE:  # no other thread has this row
            x = Result.at(x.destination, scalar.apply(x.combiner, x.destination, x.value), REPLACE)
        return Store(self.layout, x.buffer, x.offset, x.bounds, self._cheapened(x.value), x.lookups, x.combiner)

    def _scan(self, scan: Scan) -> Iterator[Statement]:
        carry, part, running = (self._fragment(name, scan) for name in ("carry", "part", "running"))
        work = self.schedule.sweep.passes[-1]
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
