"""Elimination on real or complex matrices, one column in each turn of a loop. Axes before the last two are a batch.

`name` labels the loop.
"""

import math
from collections.abc import Callable

from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import complexes, control, reductions, views
from tilewright.graph.ops.arranging import move_axis
from tilewright.graph.ops.complexes import Number, Parts, choose, compute_parts, divide, multiply, read
from tilewright.graph.ops.elementwise import cast
from tilewright.graph.ops.views import At
from tilewright.graph.scalar import apply, index_value
from tilewright.indexing.expression import Index


def transposed(x: Parts) -> Parts:
    return tuple(move_axis(part, part.rank - 1, part.rank - 2) for part in x)


def conjugated(x: Parts) -> Parts:
    return compute_parts(x[0].shape, lambda at: complexes.conjugate(tuple(part.read(at) for part in x)))


def _eliminate(x: Parts, share: Callable[[Parts, At, Index], Number], captured: Parts, name: str) -> Parts:
    """Turn `k` takes `share(x, at, k)` from each element below row `k`. 16-bit floats give float32."""

    def turn(k: Index, state: list[Tensor]) -> tuple[Parts, Parts]:
        def element(at: At) -> Number:
            old = read(tuple(state), at)
            return choose(
                index_value(k) < index_value(at[-2]), complexes.subtract(old, share(tuple(state), at, k)), old
            )

        return compute_parts(x[0].shape, element), ()

    wide = [cast(part, part.dtype.computed) for part in x]
    return tuple(control.scan(turn, wide, x[0].shape[-2], captured, name)[0])


def solve_triangular(matrix: Parts, b: Parts, lower: bool, unit_diagonal: bool, name: str) -> Parts:
    """The `x` with `matrix @ x == b`. The other triangle is not read. The result is not yet rounded."""
    if not lower:
        rows = b[0].rank - 2
        matrix = tuple(views.flip(part, [rows, rows + 1]) for part in matrix)
        x = solve_triangular(matrix, tuple(views.flip(part, [rows]) for part in b), True, unit_diagonal, name)
        return tuple(views.flip(part, [rows]) for part in x)

    def solution(rest: Parts, at: At, row: Index) -> Number:
        value = read(rest, [*at[:-2], row, at[-1]])
        return value if unit_diagonal else divide(value, read(matrix, [*at[:-2], row, row]))

    rest = _eliminate(b, lambda x, at, k: multiply(read(matrix, [*at[:-1], k]), solution(x, at, k)), matrix, name)
    return compute_parts(b[0].shape, lambda at: solution(rest, at, at[-2]))


def cholesky(matrix: Parts, name: str) -> Parts:
    """The lower factor, from the lower triangle. It is NaN unless the matrix is positive definite. Not yet rounded."""

    def share(x: Parts, at: At, k: Index) -> Number:
        own, mirrored, pivot = (read(x, [*at[:-2], row, k]) for row in (at[-2], at[-1], k))
        value = multiply(own, divide(complexes.conjugate(mirrored), pivot[:1]))
        return tuple(scalar.select(index_value(k) < index_value(at[-1]), part, 0) for part in value)

    def element(at: At) -> Number:
        row, column = index_value(at[-2]), index_value(at[-1])
        root = scalar.select(least.read(at[:-2]) > 0, apply("sqrt", pivots.read([*at[:-2], at[-1]])), math.nan)
        real, *imaginary = divide(read(rest, at), (root,))
        return scalar.select(row < column, 0, real), *(scalar.select(column < row, part, 0) for part in imaginary)

    rest = _eliminate(matrix, share, (), name)
    pivots = views.diagonal(rest[0], rest[0].rank - 2, rest[0].rank - 1, 0, rest[0].shape[-1])
    least = reductions.reduce("minimum", pivots, [pivots.rank - 1], keep_axes=False)
    return compute_parts(matrix[0].shape, element)
