"""Keeps a source's weights inside the constants that were packed from them, so that they take no room of their own.

The compiler is not asked how it packed them. An arrangement is looked for and then checked bit by bit, so a weight
that was rounded, folded or packed in some other way simply stays as it is.
"""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import Array
from tilewright.mapping import in_pieces

_MOST_AXES, _MOST_STACKED = 5, 64
_PROBES = 32


class Weight(NamedTuple):
    """`array` has the axes in `order`. The first of them is cut into panels, whose elements come last of all.

    With order (1, 0) and panels of 16, element [k, n] is at [n // 16, k, n % 16]. Zeros fill the last panel.
    """

    array: Array
    shape: tuple[int, ...]
    order: tuple[int, ...] = ()  # empty if the array is simply the weight
    panel: int = 1

    @staticmethod
    def of(array: Array) -> "Weight":
        return Weight(array, array.shape)

    def unpacked(self) -> Array:
        if not self.order:
            return self.array
        first, *others = (self.shape[axis] for axis in self.order)
        ordered = np.moveaxis(self.array.reshape(-1, *others, self.panel), -1, 1).reshape(-1, *others)[:first]
        return ordered.transpose(np.argsort(self.order))

    def element(self, at: tuple[int, ...]) -> np.generic:
        position, within = divmod(at[self.order[0]], self.panel)
        for axis in self.order[1:]:
            position = position * self.shape[axis] + at[axis]
        element: np.generic = self.array.flat[position * self.panel + within]
        return element


def shared_with(constants: Sequence[Array], weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The same weights, each in one of the constants if it can be found there."""
    used = set(map(id, constants))
    homeless = {name: x for name, x in weights.items() if id(x.array) not in used and x.array.size}
    starts = {x.array.flat[:1].tobytes() for x in homeless.values()}  # no arrangement moves the first element

    @functools.cache
    def homes(dtype: np.dtype[Any], size: int) -> dict[int, list[Array]]:
        """By checksum, the constants of about that size, and such parts of those that may be stacks of several."""
        found = defaultdict(list)
        for constant in constants:
            if constant.dtype == dtype and 0 < (count := constant.size // size) <= _MOST_STACKED:
                for part in constant.reshape(1 if constant.size % count else count, -1):
                    if part[:1].tobytes() in starts:
                        found[_checksum(part)].append(part)
        return found

    def shared(weight: Weight) -> Weight:
        if not (found := homes(weight.array.dtype, math.prod(weight.shape))):
            return weight
        values, places = weight.unpacked(), _spread_over(weight.shape)
        guesses = (x for part in found[_checksum(weight.array)] for x in _guesses(part, weight.shape))
        likely = (x for x in guesses if all(x.element(at).tobytes() == values[at].tobytes() for at in places))
        return next((x for x in likely if _are_same(x.unpacked(), values)), weight)

    return {name: shared(x) if name in homeless else x for name, x in weights.items()}


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _are_same(found: Array, values: Array) -> bool:
    return all(np.array_equal(_bits(found[piece]), _bits(values[piece])) for piece in in_pieces(values))


def _checksum(array: Array) -> int:
    """It depends neither on the order of the elements nor on zeros among them."""
    wide = np.dtype(f"u{max(4, array.itemsize)}")
    return int(np.array([_bits(array[piece]).sum(dtype=wide) for piece in in_pieces(array)]).sum(dtype=wide))


def _guesses(constant: Array, shape: tuple[int, ...]) -> Iterator[Weight]:
    long, short = ([axis for axis, extent in enumerate(shape) if (extent > 1) is x] for x in (True, False))
    for order in itertools.permutations(long) if 0 < len(long) <= _MOST_AXES else ():
        padded, rest = divmod(constant.size, math.prod(shape[axis] for axis in order[1:]))
        if not rest and (padding := padded - shape[order[0]]) >= 0:
            divisors = {x for n in range(1, math.isqrt(padded) + 1) if not padded % n for x in (n, padded // n)}
            yield from (Weight(constant, shape, (*order, *short), x) for x in sorted(divisors) if x > padding)


def _spread_over(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    generator = random.Random(0)
    return [tuple(map(generator.randrange, shape)) for _ in range(_PROBES)]
