"""Breaking IR on purpose, to show that the checks notice."""

import dataclasses


def rewritten(block, rule):
    """Tile or Thread IR with `rule` applied to every statement. Where the rule gives None, the statement goes."""
    statements = []
    for statement in block:
        nested = {
            name: rewritten(getattr(statement, name), rule)
            for name in ("body", "otherwise")
            if hasattr(statement, name)
        }
        if (result := rule(dataclasses.replace(statement, **nested))) is not None:
            statements.append(result)
    return tuple(statements)


def mutate_kernels(model, rule):
    """Rewrite the Thread IR of a simulated model in place."""
    before = [kernel.code.body for kernel in model.program.kernels]
    for kernel in model.program.kernels:
        object.__setattr__(kernel, "code", dataclasses.replace(kernel.code, body=rewritten(kernel.code.body, rule)))
    assert [kernel.code.body for kernel in model.program.kernels] != before, "the rule changed nothing"
