"""Matrix products."""

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops.elementwise import arithmetic, cast, common_type, widen
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.ops.views import At, broadcast_indices, broadcast_shape
from tilewright.graph.scalar import Contract, Scalar
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE, Symbol


def sum_of_products(loops: tuple[Symbol, ...], left: Scalar, right: Scalar) -> Scalar:
    loops = tuple(loop for loop in loops if loop.extent is not ONE)
    if loops and left.dtype.computed is DType.FLOAT32:
        return Contract(loops, left, right)
    return reduce_over("add", loops, widen(left) * widen(right))


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """NumPy's matmul. The result is not yet rounded: 16-bit operands give float32."""
    common_type(left, right)
    problem = f"cannot multiply {list(left.shape)} by {list(right.shape)}: the inner sizes must agree"
    if not left.rank or not right.rank:
        raise Error(problem)
    rows, columns = left.shape[-2:-1], right.shape[-1:] if right.rank > 1 else ()
    loops = new_loops([assume_equal(left.shape[-1], right.shape[-min(2, right.rank)], problem)])
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])

    def element(at: At) -> Scalar:
        outer, row, column = at[: len(batch)], at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        left_at = (*broadcast_indices(left.shape[:-2], outer), *row, *positions(loops))
        right_at = (*broadcast_indices(right.shape[:-2], outer), *positions(loops), *column)
        return sum_of_products(loops, left.read(left_at), right.read(right_at))

    return compute([*batch, *rows, *columns], element)


def scale_and_add(product: Tensor, alpha: float, addend: Tensor | None, beta: float) -> Tensor:
    """`alpha * product + beta * addend`, in the product's type. If `beta` is 0 the addend is not read."""

    def scaled(x: Tensor, name: str, factor: float) -> Tensor:
        if not float(factor).is_integer() and not x.dtype.is_float:
            raise Error(f"{name} is {factor}, but must be a whole number for {x.dtype} operands")
        return x if factor == 1 else arithmetic(lambda value: value * factor, x)

    result = scaled(product, "alpha", alpha)
    if addend is None or beta == 0:
        return result
    return arithmetic(Scalar.__add__, result, scaled(cast(addend, result.dtype), "beta", beta))
