"""Branches, loops, and sizes that depend on data.

A region is a function that builds ops, and may be called more than once. `captured` lists the outer tensors that it
reads, which are computed once, beforehand; any other is computed again inside. `name` labels an op's new sizes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.control import Branch, Loop, Read, Region, ValuesNeededError, recorder
from tilewright.graph.ir import Input, Tensor, compute, name_new_ops
from tilewright.graph.ops import views
from tilewright.graph.ops.elementwise import cast, pointwise
from tilewright.graph.scalar import Scalar
from tilewright.graph.size_arithmetic import size_of
from tilewright.graph.sizes import assume_equal, known_scalars
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, as_index, maximum, minimum, size

_TYPICAL_SIZE = 61


def elements_of(x: Tensor) -> list[Scalar]:
    """Of a small tensor. Those that follow from constants and sizes are worked out, and the others are read from it."""
    flat = views.reshape(x, [x.size])
    reads = (flat.read([as_index(n)]) for n in range(x.size.offset))
    try:
        pairs = zip(known_scalars(x), reads, strict=True)
    except RecursionError:  # so long a chain of ops is left to the kernels
        return list(reads)
    return [read if scalar.loads(value) or scalar.reductions(value) else value for value, read in pairs]


def read_sizes(x: Tensor, name: str) -> list[Index]:
    """The elements of a small tensor of integers. Those that depend on data are read back when the model runs."""
    if x.dtype.is_float:
        raise Error(f"{x.name!r} gives sizes, so it must hold integers, not {x.dtype}")
    sizes = list(map(size_of, elements_of(x)))
    unknown: dict[Symbol, int] = {}
    with recorder().label(name) as label:
        for position in [position for position, known in enumerate(sizes) if known is None]:
            sizes[position] = symbol = size(f"{label}[{position}]")
            if symbol.name in recorder().fixed:
                sizes[position] = as_index(recorder().fixed[symbol.name])
            else:
                unknown[symbol] = position
    if unknown:
        flat = views.reshape(x, [x.size])
        source = views.concatenate([views.strided_slice(flat, 0, as_index(n), ONE) for n in unknown.values()], 0)
        name_new_ops(source := cast(source, DType.INT64), name)
        recorder().region.controls.append(Read(source, tuple(unknown)))
    return [known for known in sizes if known]


def read_size(x: Tensor, name: str) -> Index:
    assume_equal(x.size, ONE, f"{x.name!r} has the shape {list(x.shape)}; it must hold one element")
    return read_sizes(views.reshape(x, []), name)[0]


def _kinds(tensors: Sequence[Tensor]) -> str:
    return ", ".join(f"{x.dtype} of rank {x.rank}" for x in tensors)


def branch(
    selector: Tensor, arms: Sequence[Callable[[], Sequence[Tensor]]], captured: Iterable[Tensor], name: str
) -> list[Tensor]:
    """The results of the arm that `selector` numbers, or of the last if there is no such arm. False is 0.

    Where the arms give different ranks or types, or one cannot be built, the likeliest is assumed. A call that takes
    another then gets a program of its own.
    """
    if selector.dtype is not DType.BOOL:
        last = len(arms) - 1
        selector = pointwise(lambda n: scalar.select((n < 0) | (n > last), last, n), selector)

    def results_of(arm: int) -> list[Tensor]:
        with recorder().label(str(arm), is_repeatable=True):
            return list(arms[arm]())

    regions: list[Region] = []
    problems: dict[int, Error] = {}
    with recorder().label(name) as label:
        number = read_size(selector, "arm")
        if number.constant is not None:
            return results_of(number.constant)
        for arm in range(len(arms)):
            try:
                with recorder().nested() as region:
                    region.results += results_of(arm)
                regions.append(region)
            except Error as error:
                problems[arm] = error
        if problems or len({_kinds(region.results) for region in regions}) > 1:
            likeliest = min(int(number.evaluate(dict.fromkeys(number.symbols, _TYPICAL_SIZE))), len(arms) - 1)
            chosen = min(range(len(arms)), key=lambda arm: (arm in problems, arm != likeliest))
            for problem in problems.values():
                if chosen in problems or isinstance(problem, ValuesNeededError):
                    raise problem
            assume_equal(number, as_index(chosen), "")
            return results_of(chosen)

    def extent(choices: Sequence[Index]) -> Index:
        if len(set(choices)) == 1:
            return choices[0]
        symbol = size(f"{label}[{len(regions[0].sizes)}]")
        for region, choice in zip(regions, choices, strict=True):
            region.sizes[symbol] = choice
        return symbol

    results = [
        Input(name, group[0].dtype, tuple(map(extent, zip(*(x.shape for x in group), strict=True))))
        for group in zip(*(region.results for region in regions), strict=True)
    ]
    recorder().region.controls.append(Branch(number, regions, list(captured), results))
    return list(results)


class Iteration(NamedTuple):
    state: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()
    proceed: Tensor | None = None  # whether another iteration may follow


Step = Callable[[Index, list[Tensor]], Iteration]  # of the iteration's number and the state


def _trace_body(
    step: Step, iteration: Symbol, initial: Sequence[Tensor], name: str
) -> tuple[list[Tensor], Region, Index]:
    """The state as the body sees it, the body, and whether it proceeds.

    Each round learns from the last: which sizes change, and which tensors do not and so need not be carried.
    """
    state: list[Tensor] = [Input(name, x.dtype, x.shape) for x in initial]
    while True:
        with recorder().nested(is_loop=True) as body:
            result = step(iteration, list(state))
            body.results += (*result.state, *result.stacked)
            proceeds = ONE if result.proceed is None else read_size(result.proceed, "proceeds")
        if (before := _kinds(initial)) != (after := _kinds(result.state)):
            raise Error(f"an iteration turns the state from ({before}) into ({after}); types and ranks must stay")
        settled = [_settled(initial[n], state[n], x, f"{name}.{n}") for n, x in enumerate(result.state)]
        if settled == state:
            return state, body, proceeds
        state = settled


def _settled(first: Tensor, before: Tensor, after: Tensor, name: str) -> Tensor:
    if before is after or before is first:
        return first
    shape = tuple(
        size(f"{name}[{axis}]") if start is old is not new else old
        for axis, (start, old, new) in enumerate(zip(first.shape, before.shape, after.shape, strict=True))
    )
    return before if shape == before.shape else Input(name, first.dtype, shape)


def loop(
    step: Step,
    initial: Sequence[Tensor],
    count: Index | None,
    proceed: Tensor | None,
    captured: Iterable[Tensor],
    name: str,
    is_numbered: bool = True,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last state and the stacked results, after `count` iterations or once told not to proceed.

    A step that is not `is_numbered` must ignore its number. All its iterations can then replay the same launches.
    """
    with recorder().label(name) as label:
        starts = ONE if proceed is None else read_size(proceed, "starts")
        iteration, flag = size(f"{label}.iteration"), size(f"{label}.flag")
        state, body, proceeds = _trace_body(step, iteration, initial, label)
    carried = [(x, n) for n, x in enumerate(state) if x is not initial[n] and isinstance(x, Input)]
    sizes = {iteration: ZERO, flag: starts}
    body.sizes |= {iteration: iteration + 1, flag: proceeds}
    for x, n in carried:
        for extent, first, following in zip(x.shape, initial[n].shape, body.results[n].shape, strict=True):
            if extent is not first and isinstance(extent, Symbol):
                sizes[extent], body.sizes[extent] = first, following

    stacked = body.results[len(state) :]
    body.results = [*(body.results[n] for _, n in carried), *stacked]
    varying = {*sizes, *_defined_in(body)}

    def steady(extent: Index) -> Index:
        """A size of a stacked result must be the same in all iterations, even where that cannot be proved."""
        if varying.isdisjoint(extent.symbols):
            return extent
        symbol = size(f"{label}[{len(sizes)}]")
        sizes[symbol], body.sizes[symbol] = ZERO, extent
        body.assumptions += (minimum(iteration, 1) * gap for gap in (symbol - extent, extent - symbol))
        return symbol

    length = maximum(count, 0) if count is not None and starts is proceeds is ONE else iteration
    stacks = [Input(name, x.dtype, (length, *map(steady, x.shape))) for x in stacked]
    recorder().region.controls.append(
        Loop(
            flag if count is None else minimum(count - iteration, flag),
            body,
            [*captured, *(x for x, first in zip(state, initial, strict=True) if x is first)],
            [initial[n] for _, n in carried],
            [x for x, _ in carried],
            stacks,
            iteration,
            sizes,
            frozenset({flag} if is_numbered else {flag, iteration}),
        )
    )
    return list(map(_at_fixed_sizes, state)), list(map(_at_fixed_sizes, stacks))


def _defined_in(region: Region) -> Iterable[Symbol]:
    for control in region.controls:
        yield from control.arms[0].sizes if isinstance(control, Branch) else control.sizes


def _at_fixed_sizes(x: Tensor) -> Tensor:
    fixed = recorder().fixed
    shape = tuple(assume_equal(n, as_index(fixed[n.text]), "") if n.text in fixed else n for n in x.shape)
    return x if shape == x.shape else compute(shape, x.read)


def while_loop(
    condition: Callable[[list[Tensor]], Tensor],
    body: Callable[[list[Tensor]], Sequence[Tensor]],
    initial: Sequence[Tensor],
    captured: Iterable[Tensor],
    name: str,
) -> list[Tensor]:
    def step(_: Index, state: list[Tensor]) -> Iteration:
        following = list(body(state))
        return Iteration(following, proceed=condition(following))

    return loop(step, initial, None, condition(list(initial)), captured, name, is_numbered=False)[0]


def scan(
    step: Callable[[Index, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]],
    initial: Sequence[Tensor],
    count: Index,
    captured: Iterable[Tensor],
    name: str,
) -> tuple[list[Tensor], list[Tensor]]:
    """`step` gives the next state, and results to stack along a new first axis."""
    return loop(lambda number, state: Iteration(*step(number, state)), initial, count, None, captured, name)
