"""Unroll and jam over a window, so that neighbouring results share their loads in registers.

    out[w] = sum(r, s: x[r, w + s] * f[r, s])

becomes, for two taps and two results at a time,

    out[2*v]     = sum(r: x[r, 2*v]     * f[r, 0] + x[r, 2*v + 1] * f[r, 1])
    out[2*v + 1] = sum(r: x[r, 2*v + 1] * f[r, 0] + x[r, 2*v + 2] * f[r, 1])

Equal loads are one node, so nothing more is needed to share them.
"""

import functools

from tilewright.dispatch.ir import Dispatch, windows_of
from tilewright.graph import scalar
from tilewright.graph.scalar import Reduce
from tilewright.indexing.expression import ONE, Index, Symbol, variable
from tilewright.indexing.loops import Loops


def innermost_window(dispatch: Dispatch) -> tuple[Symbol, Symbol] | None:
    """The parallel loop that slides together with the innermost loop of the only reduction, and that loop."""
    nodes = scalar.reductions(*dispatch.values)
    if len(nodes) != 1 or not isinstance(node := nodes[0], Reduce) or not node.symbols >= set(dispatch.loops):
        return None
    windows = windows_of(node)
    return next(((loop, node.loops[-1]) for loop in dispatch.loops if {loop, node.loops[-1]} in windows), None)


def _unrolled(loops: Loops, loop: Symbol, factor: int) -> tuple[Loops, list[dict[Symbol, Index]]]:
    outer = variable(loop.name, loop.extent // factor)
    kept = tuple(x for x in (outer if x is loop else x for x in loops) if x.extent is not ONE)
    return kept, [{loop: outer % outer.extent * factor + offset} for offset in range(factor)]


def outer_window(dispatch: Dispatch) -> Symbol | None:
    """The parallel loop that slides together with the outer of two reduced loops."""
    (node,) = scalar.reductions(*dispatch.values)
    return next((x for x in dispatch.loops if len(node.loops) == 2 and {x, node.loops[0]} in windows_of(node)), None)


def unroll_and_jam(dispatch: Dispatch, factors: tuple[int, int], height: int = 1) -> Dispatch:
    """The factors, for the window's parallel and reduced loop, must divide their extents, as must the outer one's."""
    if factors == (1, 1) or not (window := innermost_window(dispatch)):
        return dispatch
    (node,) = scalar.reductions(*dispatch.values)
    loops, steps = _unrolled(node.loops, window[1], factors[1])
    terms = [scalar.substitute(node.children[0], values) for values in steps]
    term = functools.reduce(functools.partial(scalar.apply, node.combiner), terms)
    parallel = (window[0], factors[0]), (outer_window(dispatch), height)
    dispatch = dispatch.with_reduction(Reduce(node.combiner, loops, term) if loops else term)
    for loop, factor in parallel:
        if loop and factor > 1:
            loops, steps = _unrolled(dispatch.loops, loop, factor)
            results = tuple(x for values in steps for x in dispatch.with_loops(loops, values).results)
            dispatch = Dispatch(loops, results, dispatch.split)
    return dispatch
