"""Random numbers as pure functions of a seed and a position, so that they fuse and can be computed again.

The generator is Philox-2x32 with seven rounds (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as
1, 2, 3"). A round is one widening product and two exclusive ors.
"""

import math
from collections.abc import Callable, Sequence

import ml_dtypes

from tilewright.dtypes import DType
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.scalar import Scalar, apply, cast, index_value
from tilewright.indexing.expression import ZERO, Index
from tilewright.indexing.maps import linearize

_ROUNDS, _MULTIPLIER, _KEY_STEP = 7, 0xD256D193, 0x9E3779B9

Distribution = Callable[[Scalar, Scalar, DType], Scalar]  # of a seed and a position


def _halves(value: Scalar) -> tuple[Scalar, Scalar]:
    value = cast(value, DType.UINT64)
    return cast(value, DType.UINT32), cast(apply("shift_right", value, 32), DType.UINT32)


def words(seed: Scalar, position: Scalar) -> tuple[Scalar, Scalar]:
    """Two independent uint32 for each pair of integers. The key has 32 bits, so the others join the counter."""
    (key, rest), (left, right) = _halves(seed), _halves(position)
    right = apply("xor", right, rest)
    for number in range(_ROUNDS):
        low, high = _halves(cast(left, DType.UINT64) * _MULTIPLIER)
        left, right = apply("xor", apply("xor", high, key + number * _KEY_STEP % 2**32), right), low
    return left, right


def bits(seed: Scalar, position: Scalar, dtype: DType = DType.UINT64) -> Scalar:
    """Any value of an integer type."""
    high, low = (cast(word, DType.UINT64) for word in words(seed, position))
    return cast(apply("shift_left", high, 32) | low, dtype)


def uniform(seed: Scalar, position: Scalar, dtype: DType = DType.FLOAT32) -> Scalar:
    """In [0, 1). It has no more digits than the type holds, so rounding never reaches 1."""
    digits = int(ml_dtypes.finfo(dtype.numpy).nmant) + 1  # type: ignore[no-untyped-call]
    source = bits(seed, position) if digits > 32 else words(seed, position)[0]
    whole = cast(apply("shift_right", source, 8 * source.dtype.bytes - digits), DType(f"int{8 * source.dtype.bytes}"))
    return cast(cast(whole, dtype.computed) * 2.0**-digits, dtype)


def normal(seed: Scalar, position: Scalar, dtype: DType = DType.FLOAT32) -> Scalar:
    """Mean 0 and variance 1, by the Box-Muller transform in float32."""
    share, turns = ((cast(word, DType.FLOAT32) + 0.5) * 2.0**-32 for word in words(seed, position))
    return cast(apply("sqrt", apply("log", share) * -2) * apply("cos", turns * math.tau), dtype)


def draw(distribution: Distribution, seed: Tensor, shape: Sequence[Index], dtype: DType) -> Tensor:
    """`seed` holds one integer. Positions count in row-major order."""
    return compute(
        shape, lambda at: distribution(seed.read([ZERO] * seed.rank), index_value(linearize(at, shape)), dtype)
    )
