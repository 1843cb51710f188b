"""Seeded random inputs, made at the speed of a copy."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.dtypes import Array, DType
from tilewright.indexing.expression import Symbol
from tilewright.program import Signature
from tilewright.runtime import arrays

_LEAST_PERIOD = 250_000


def random_inputs(
    signatures: Sequence[Signature],
    sizes: Mapping[Symbol, int] | None = None,
    seed: int = 0,
    rounded_to: DType | None = None,
) -> list[Array]:
    """Floats are standard normal. Integers are 0 or 1, which suits indices and masks alike.

    A large array repeats one block. Its length is a prime, so that no stride lines up with it, and another for each
    input, so that their products do not repeat. A dynamic size that `sizes` lacks is 1.
    """
    inputs = []
    for position, (signature, period) in enumerate(zip(signatures, _primes(_LEAST_PERIOD), strict=False)):
        shape = tuple((sizes or {}).get(x, 1) if isinstance(x, Symbol) else x.offset for x in signature.shape)
        generator, count = np.random.default_rng([seed, position]), min(period, math.prod(shape))
        block: Array
        if signature.dtype.is_float:
            block = generator.standard_normal(count, np.float32).astype((rounded_to or signature.dtype).numpy)
        else:
            block = generator.integers(0, 2, count)
        inputs.append(_repeated(block.astype(signature.dtype.numpy), arrays.empty(shape, signature.dtype)))
    return inputs


def _primes(least: int) -> Iterator[int]:
    return (n for n in itertools.count(least) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def _repeated(block: Array, result: Array) -> Array:
    if block.size:
        source, destination = block.view(np.uint8), result.reshape(-1).view(np.uint8)
        blocks, rest = divmod(destination.size, source.size)
        destination[: blocks * source.size].reshape(blocks, -1)[...] = source
        destination[blocks * source.size :] = source[:rest]
    return result
