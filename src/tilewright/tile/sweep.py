"""The generator for everything but contractions: elementwise ops, reductions, normalisations and gathers."""

import itertools
from collections.abc import Iterator

from tilewright.arithmetic import identity_of
from tilewright.config.sweep import SweepSchedule
from tilewright.dispatch.ir import Result
from tilewright.graph import scalar
from tilewright.graph.combiners import combine, empty_state
from tilewright.graph.ir import REPLACE
from tilewright.graph.scalar import Apply, Reduction, Scalar
from tilewright.indexing.expression import Index, Symbol, ceil_divide, minimum, variable
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import Bounds
from tilewright.tile import grid
from tilewright.tile.ir import Assign, Block, Combine, Fragment, Loop, Role, Statement, Store, Workgroup

_UNROLL = 9  # loads of several steps in flight, on a GPU


def tile_sweep(schedule: SweepSchedule) -> Workgroup:
    dispatch, config, layout, target = schedule.dispatch, schedule.config, schedule.layout, schedule.target
    rows = schedule.run(schedule.sweep.rows, 0)
    row, column = layout.coordinates
    turns = config.workgroup[0] // layout.shape[0]
    group = variable("row_tile", ceil_divide(rows.extent, config.workgroup[0]))
    block = variable("row_block", ceil_divide(rows.extent, layout.shape[0])) if turns > 1 else group
    row_position = block * layout.shape[0] + row % layout.shape[0]
    held: dict[Scalar, Scalar] = {}
    extents = [rows.extent]

    def columns_of(run: Run) -> tuple[Symbol, dict[Symbol, Index], Bounds]:
        step = variable("step", ceil_divide(run.extent, config.reduction))
        position = step * config.reduction + column % config.reduction
        extents.append(run.extent)
        return step, rows.values(row_position) | run.values(position), rows.bounds(row_position) + run.bounds(position)

    def repeat(step: Symbol, *body: Statement, split: Symbol | None = None) -> Loop:
        start, stop = grid.share_of(step.extent, split)
        return Loop(
            step,
            stop,
            body,
            start,
            unroll=1
            if target.is_cpu
            else min(_UNROLL // config.jam[0] // config.jam[1] or 1, (stop - start).constant or _UNROLL // 2),
        )

    body: list[Statement] = []
    scan = schedule.sweep.scan
    for nodes in _side_by_side([] if scan else schedule.sweep.reductions):
        totals = {node: Fragment(f"total{len(held) + n}", node.dtype, layout) for n, node in enumerate(nodes)}
        step, values, bounds = columns_of(schedule.run(nodes[0].loops, 1))
        updates = []
        for node, total in totals.items():
            term = scalar.substitute(scalar.replace(node.children[0], held), values)
            body.append(Assign(total, scalar.literal(identity_of(node.combiner, node.dtype), node.dtype)))
            updates.append(Assign(total, _accumulated(node.combiner, total, term, bounds)))
        body.append(repeat(step, *updates, split=dispatch.split))
        body += (Combine((total,), node.combiner) for node, total in totals.items())
        held.update(totals.items())

    step, values, bounds = columns_of(schedule.run(schedule.sweep.columns, 1))
    stores: list[Statement] = []
    if scan:
        carry, part, running = (Fragment(name, scan.dtype, layout) for name in ("carry", "part", "running"))
        term = scalar.substitute(scan.operand, values | Run(scan.loops).values(scan.last.substitute(values)))
        body.append(Assign(carry, *empty_state(scan.combiner, scan.dtype)))
        stores += Assign(part, scalar.restrict(term, bounds)), Combine((part,), scan.combiner, (running,))
        (held[scan],) = combine(scan.combiner, [(carry,), (running,)])
    for result in dispatch.results:
        x = result.transformed(
            lambda node: scalar.restrict(scalar.substitute(scalar.replace(node, held), values), bounds)
        )
        if target.is_cpu and x.combiner and x.combiner != REPLACE:  # no other thread has this row
            x = Result.at(x.destination, scalar.apply(x.combiner, x.destination, x.value), REPLACE)
        stores.append(Store(layout, x.buffer, x.offset, x.bounds, x.value, x.lookups, x.combiner))
    if scan:
        stores.append(Assign(carry, *combine(scan.combiner, [(carry,), (part,)])))
    body.append(repeat(step, *stores))

    program: Block = tuple(body)
    if turns > 1:
        program = (Loop(block, minimum((group + 1) * turns, block.extent), program, group * turns),)
    loops = [dispatch.split, group] if dispatch.split else [group]
    number = grid.workgroup_number(loops, target.most_workgroups)
    role = Role("all", schedule.subgroups, grid.over_tiles(loops, number, program))
    # Left to itself, the assembler spills a jammed kernel's registers to fit more workgroups on a unit.
    occupancy = None if config.jam == (1, 1) else 2
    return Workgroup(dispatch.parameters, number, (role,), occupancy=occupancy, extents=tuple(extents))


def _side_by_side(nodes: list[Reduction]) -> Iterator[list[Reduction]]:
    """Reductions over the same loops share one pass. Neither can need the other: it would have loops of its own."""
    return (list(group) for _, group in itertools.groupby(nodes, lambda node: node.loops))


def _accumulated(combiner: str, total: Scalar, term: Scalar, bounds: Bounds) -> Scalar:
    if combiner == "add" and isinstance(term, Apply) and term.dtype.is_float:
        if term.operation == "multiply":
            return scalar.apply("fma", *(scalar.masked(factor, bounds) for factor in term.operands), total)
        if term.operation == "add" and isinstance(last := term.operands[1], Apply) and last.operation == "multiply":
            return _accumulated(combiner, _accumulated(combiner, total, term.operands[0], bounds), last, bounds)
    return scalar.apply(combiner, total, scalar.masked(term, bounds, identity_of(combiner, term.dtype)))
