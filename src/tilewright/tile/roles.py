"""Cuts one program into a role that fills the rings and a role that drains them."""

import dataclasses

from tilewright.config.contraction import PRODUCER_SUBGROUPS
from tilewright.config.registers import RegisterPlan
from tilewright.tile.ir import Block, Drain, Fill, Let, Loop, Role, Statement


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
            if fills and not isinstance(statement, Loop):
                kept += body
            elif body:
                kept.append(dataclasses.replace(statement, body=body))
        elif isinstance(statement, Let) or isinstance(statement, Fill) == fills:
            kept.append(statement)
    return tuple(kept)
