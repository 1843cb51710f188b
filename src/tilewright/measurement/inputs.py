"""Seeded random inputs, made at the speed of a copy."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.indexing.expression import Symbol
from tilewright.program import Program, Signature
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding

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


def binding_at(program: Program, sizes: Mapping[str, int]) -> Binding:
    """A dynamic size that `sizes` lacks is 1."""
    return Binding(program, tuple(sizes.get(symbol.name, 1) for symbol in program.sizes))


def refuse_misspelt_sizes(symbols: Sequence[Symbol], sizes: Mapping[str, int]) -> None:
    """A name too many does no harm once every dynamic size has its value."""
    known = [symbol.name for symbol in symbols]
    if (unknown := [name for name in sizes if name not in known]) and not sizes.keys() >= set(known):
        raise Error(f"there is no dynamic size {unknown[0]!r}; the sizes are {known}")


def _primes(least: int) -> Iterator[int]:
    return (n for n in itertools.count(least) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def _repeated(block: Array, result: Array) -> Array:
    if block.size:
        source, destination = block.view(np.uint8), result.reshape(-1).view(np.uint8)
        blocks, rest = divmod(destination.size, source.size)
        destination[: blocks * source.size].reshape(blocks, -1)[...] = source
        destination[blocks * source.size :] = source[:rest]
    return result
