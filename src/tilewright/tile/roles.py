"""Cuts one program into roles that fill the rings and a role that drains them."""

import dataclasses
from collections.abc import Callable

from tilewright.config.contraction import PRODUCER_SUBGROUPS
from tilewright.config.registers import RegisterPlan
from tilewright.tile.ir import Block, Drain, Fill, Let, Loop, Nested, Role, Statement


def producer_and_consumers(body: Block, subgroups: int, registers: RegisterPlan) -> tuple[Role, Role]:
    is_uneven = registers.producer != registers.consumer
    return (
        Role("producer", PRODUCER_SUBGROUPS, _part(body, fills=True), registers.producer if is_uneven else None),
        Role("consumer", subgroups, _part(body, fills=False), registers.consumer if is_uneven else None),
    )


def _part(block: Block, fills: bool) -> Block:
    """The same loops, with only the statements that fill rings, or only the others."""
    kept: list[Statement] = []
    for statement in block:
        if isinstance(statement, Loop | Drain):
            body = _part(statement.body, fills)
            if fills and isinstance(statement, Drain):
                kept += body
            elif body:
                kept.append(dataclasses.replace(statement, body=body))
        elif isinstance(statement, Let) or isinstance(statement, Fill) == fills:
            kept.append(statement)
    return tuple(kept)


def divide_producer(role: Role, name: str, subgroups: int, takes: Callable[[Statement], bool]) -> tuple[Role, ...]:
    """Gives some of its copies to a new role, so that neither holds up the other. One that takes all or none stays."""
    rest, taken = _copies(role.body, lambda copy: not takes(copy)), _copies(role.body, takes)
    if not rest or not taken:
        return (role,)
    return Role(role.name, role.subgroups - subgroups, rest, role.registers), Role(
        name, subgroups, taken, role.registers
    )


def _copies(block: Block, is_kept: Callable[[Statement], bool]) -> Block:
    kept: list[Statement] = []
    for statement in block:
        if isinstance(statement, Nested):
            body = _copies(statement.body, is_kept)
            kept += [dataclasses.replace(statement, body=body)] if body else []
        elif isinstance(statement, Let) or is_kept(statement):
            kept.append(statement)
    return () if all(isinstance(statement, Let) for statement in kept) else tuple(kept)
