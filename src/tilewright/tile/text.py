"""The printer and the verifier of Tile IR."""

from collections.abc import Iterator

from tilewright.errors import verify_that
from tilewright.graph import scalar
from tilewright.graph.text import format_scalar, verify_scalar
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.maps import IndexMap
from tilewright.tile import ir
from tilewright.tile.ir import Block, Fragment, Workgroup


def format_workgroup(workgroup: Workgroup) -> str:
    lines = [f"workgroup count {workgroup.number.extent}, in clusters of {workgroup.cluster}"]
    lines += map(str, workgroup.parameters + workgroup.staged)
    for role in workgroup.roles:
        lines += [f"role {role.name}, {role.subgroups} subgroups:", *_lines(role.body, "  ")]
    return "\n".join(lines)


def _lines(block: Block, indent: str) -> Iterator[str]:
    for statement in block:
        yield indent + _heading(statement)
        if isinstance(statement, ir.Nested):
            yield from _lines(statement.body, indent + "  ")


def _heading(statement: ir.Statement) -> str:
    match statement:
        case ir.Loop():
            return f"for {statement.variable} in range({statement.start}, {statement.stop}, {statement.step}):"
        case ir.Let():
            return f"let {statement.variable} = {statement.value}"
        case ir.When(bounds):
            return f"when {list(bounds)}:"
        case ir.Fold(fragment, combiner, tile):
            return f"fold {tile} into {fragment} by {combiner}"
        case ir.Assign(fragment, value):
            return f"{fragment} {fragment.layout} = {format_scalar(value)}"
        case ir.Combine():
            running = f", running into {', '.join(map(str, statement.running))}" if statement.running else ""
            return f"combine {', '.join(map(str, statement.fragments))} by {statement.combiner}{running}"
        case ir.Mma(accumulator, left, right, depth, accumulates):
            operands = (f"{x.buffer.name}[{x.start}:]" if isinstance(x, ir.View) else str(x) for x in (left, right))
            return f"{accumulator} {'+' * accumulates}= mma({', '.join(operands)}, depth {depth})"
        case ir.Dot(accumulator, left, right):
            return f"{accumulator} += dot({format_scalar(left)}, {format_scalar(right)})"
        case ir.Transpose(fragment, source):
            return f"{fragment} {fragment.layout} = {source}"
        case ir.Prefetch(buffer, offset):
            return f"prefetch {buffer.name}[{offset}]"
        case ir.Store(layout, buffer, offset, bounds, value, lookups, combiner):
            destination = format_scalar(scalar.Load(buffer, IndexMap((offset,), bounds), lookups))
            return f"{destination} {layout} {combiner or ''}= {format_scalar(value)}"
        case ir.BulkLoad(tensor_map, coordinates, offsets, buffer, offset, multicast):
            verb = "multicast" if multicast else "copy"
            return f"{buffer.name}[{offset}:] = {verb} {tensor_map} at {list(coordinates)} {list(offsets)}"
        case ir.Publish(store) | ir.Copy(store):
            return f"{type(statement).__name__.lower()} {_heading(store)}"
        case ir.StagedStore(store, buffer, box=box):
            copy = f", to {box.tensor_map} at {list(box.coordinates)}" if box else ""
            return f"{_heading(store)} through {buffer.name}{copy}"
        case ir.Fill(ring) | ir.Drain(ring):
            return f"{type(statement).__name__.lower()} {ring.name}, {ring.slots} slots:"


def verify_workgroup(workgroup: Workgroup) -> None:
    everything = [statement for role in workgroup.roles for statement in ir.statements(role.body)]
    filled, drained = ({x.ring for x in everything if isinstance(x, kind)} for kind in (ir.Fill, ir.Drain))
    verify_that(filled == drained, f"rings {filled} are filled, but {drained} are drained")
    for role in workgroup.roles:
        _verify_block(workgroup, role.body, {workgroup.number}, set())


def _verify_block(workgroup: Workgroup, block: Block, outer: set[Symbol], assigned: set[Fragment]) -> None:
    scope, buffers = set(outer), {*workgroup.parameters, *workgroup.staged}

    def verify_indices(*indices: Index, also: tuple[Symbol, ...] = ()) -> None:
        for index in indices:
            verify_that(index.variables <= scope | set(also), f"{index} uses a variable that is not in scope")

    for statement in block:
        match statement:
            case ir.Loop():
                verify_indices(statement.start, statement.stop, statement.step)
                _verify_block(workgroup, statement.body, scope | {statement.variable}, assigned)
            case ir.Fill(ring) | ir.Drain(ring):
                slot = ring.filled_slot if isinstance(statement, ir.Fill) else ring.slot
                _verify_block(workgroup, statement.body, scope | {slot}, assigned)
            case ir.When():
                _verify_block(workgroup, statement.body, scope, assigned)
            case ir.Mma(fragment, accumulates=False) | ir.Transpose(fragment):
                assigned.add(fragment)
            case ir.Let():
                verify_indices(statement.value)
                scope.add(statement.variable)
            case ir.Combine(fragments, running=running):
                verify_that(assigned.issuperset(fragments), f"{fragments} are used before they are assigned")
                assigned.update(running)
            case ir.Fold(fragment) | ir.Mma(fragment) | ir.Dot(fragment):
                verify_that(fragment in assigned, f"{fragment} is used before it is assigned")
            case ir.BulkLoad():
                verify_indices(statement.offset, *statement.coordinates, *statement.window_offsets)
            case ir.StagedStore() | ir.Publish() | ir.Copy():
                _verify_block(workgroup, (statement.store,), scope, assigned)
            case ir.Assign() | ir.Store():
                layout = statement.fragment.layout if isinstance(statement, ir.Assign) else statement.layout
                verify_scalar(statement.value, scope | set(layout.coordinates))
                for node in scalar.walk(statement.value):
                    verify_that(not isinstance(node, scalar.Reduction), "a reduction was not tiled")
                    verify_that(
                        not isinstance(node, scalar.Load) or node.source in buffers, "an undeclared buffer is read"
                    )
                    if isinstance(node, Fragment):
                        wanted = layout.without_columns() if isinstance(node, ir.RowFragment) else layout
                        verify_that(
                            node in assigned and node.layout == wanted, f"{node} is unassigned, or in another layout"
                        )
                if isinstance(statement, ir.Assign):
                    assigned.add(statement.fragment)
                elif isinstance(statement, ir.Store):
                    verify_that(statement.buffer in buffers, f"{statement.buffer} is not declared")
                    bound = (*layout.coordinates, *(symbol for symbol, _ in statement.lookups))
                    verify_indices(statement.offset, *(x.position for x in statement.bounds), also=bound)
