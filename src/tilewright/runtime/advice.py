"""Words why a program does not work with some sizes, in terms of its inputs and of the sizes that would."""

from collections.abc import Iterable

import numpy as np

from tilewright.indexing.expression import Symbol
from tilewright.runtime.binding import Binding

_LEAST_TRIED, _MOST_TRIED = 1 << 12, 1 << 21


def describe_sizes(binding: Binding, computed: Iterable[tuple[str, int]]) -> str:
    """Those that break an assumption, or else all, and the `computed` ones."""
    program, suspects = binding.program, binding.suspects
    given = [
        f"{size} = {binding(size)} (input {next(x.name for x in program.inputs if size in x.shape)!r})"
        for size in suspects or program.sizes
    ]
    remedies = " or ".join(filter(None, (_remedy(binding, size) for size in suspects)))
    return ", ".join([*given, *(f"{name} = {value}" for name, value in computed)]) + (remedies and f"; use {remedies}")


def _remedy(binding: Binding, size: Symbol) -> str:
    """The nearest value of this size alone that meets all the assumptions."""
    given = binding(size)
    tried = np.arange(min(2 * given + _LEAST_TRIED, _MOST_TRIED))
    holds = np.ones(tried.shape, bool)
    for assumption in binding.program.assumptions:
        holds &= assumption.evaluate({**binding.values, size: tried}) >= 0
    if not (working := tried[holds]).size:
        return ""
    nearest = working[np.abs(working - given).argmin()]
    is_run = 1 < working.size == working[-1] - working[0] + 1
    return f"{size} {'=' if not is_run else '<=' if nearest < given else '>='} {nearest}"
