"""How the partial results of a reduction are put together. Every combiner is associative and commutative.

Most are an operation of `tilewright.arithmetic`. Two carry several values, so that what would otherwise need the mean
or the maximum first takes one pass:

    moments        the count, the mean, and the sum of squared distances from the mean
    exponentials   the maximum m, and the sum of exp(x - m) less 1, so that a clear winner does not round the rest away

They take any number of states at once, which shares a division or an exponential among them.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.approximations import LOG2_E
from tilewright.graph.ops.elementwise import log_one_plus
from tilewright.graph.scalar import Literal, Scalar, apply, select

State = tuple[Scalar, ...]  # what a reduction carries


def _folded(operation: str, values: Iterable[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(apply, operation), values)


def _moments(states: Sequence[State], is_rough: bool) -> State:
    counts, means, squares = zip(*states, strict=True)
    count = _folded("add", counts)
    origin = select(apply("abs", means[0]) < math.inf, means[0], 0)  # sums of distances from it stay small
    distances, divisor = _folded("add", (n * (x - origin) for n, x, _ in states)), apply("maximum", count, 1)
    mean = origin + (distances * apply("rough_reciprocal", divisor) if is_rough else distances / divisor)
    total = _folded("add", squares)
    for n, x, _ in states:
        total = apply("fma", n * (x - mean), x - mean, total)
    return count, mean, total


def _exponentials(states: Sequence[State], is_rough: bool) -> State:
    def exp(x: Scalar) -> Scalar:
        return apply("rough_exp2", x * LOG2_E) if is_rough else apply("exp", x)

    top = _folded("maximum", (x for x, _ in states))
    shift = select(top.equals(-math.inf), 0, top)
    winners = _folded("add", (scalar.cast((x - shift).equals(0), x.dtype) for x, _ in states))
    rests = (select((x - shift).equals(0), rest, (rest + 1) * exp(x - shift)) for x, rest in states)
    return top, winners - 1 + _folded("add", rests)


def _log_add_exp(states: Sequence[State], _: bool) -> State:
    def pair(left: Scalar, right: Scalar) -> Scalar:
        distance = select(left.equals(right), 0, apply("abs", left - right))  # infinities have no difference
        return apply("maximum", left, right) + log_one_plus(apply("exp", -distance))

    return (functools.reduce(pair, (x for (x,) in states)),)


# Each with the state of no elements.
_COMPOUND: dict[str, tuple[Callable[[Sequence[State], bool], State], tuple[float, ...]]] = {
    "exponentials": (_exponentials, (-math.inf, -1)),
    "log_add_exp": (_log_add_exp, (-math.inf,)),
    "moments": (_moments, (0, 0, -0.0)),
}


def empty_state(combiner: str, dtype: DType) -> tuple[Literal, ...]:
    values = _COMPOUND[combiner][1] if combiner in _COMPOUND else [identity_of(combiner, dtype)]
    return tuple(scalar.literal(value, dtype) for value in values)


def combine(combiner: str, states: Sequence[State], on_gpu: bool = False) -> State:
    """A GPU's rough functions serve here: they err by a last place or two, and only in corrections and small terms."""
    if combiner not in _COMPOUND:
        return (_folded(combiner, (x for (x,) in states)),)
    return _COMPOUND[combiner][0](states, on_gpu and states[0][0].dtype is DType.FLOAT32)
