"""How the partial results of a reduction are put together. Every combiner is associative and commutative."""

import functools
import math
from collections.abc import Sequence

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ops.elementwise import log_one_plus
from tilewright.graph.scalar import Scalar, apply, select

State = tuple[Scalar, ...]  # what a reduction carries


def _log_add_exp(left: Scalar, right: Scalar) -> Scalar:
    distance = select(left.equals(right), 0, apply("abs", left - right))  # infinities have no difference
    return apply("maximum", left, right) + log_one_plus(apply("exp", -distance))


def empty_state(combiner: str, dtype: DType) -> State:
    return (scalar.literal(-math.inf if combiner == "log_add_exp" else identity_of(combiner, dtype), dtype),)


def combine(combiner: str, states: Sequence[State]) -> State:
    pair = _log_add_exp if combiner == "log_add_exp" else functools.partial(apply, combiner)
    return (functools.reduce(pair, (value for (value,) in states)),)
