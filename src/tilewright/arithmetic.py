"""What each scalar operation means, in NumPy. Folding, the interpreter and the simulator share this table."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.dtypes import Array, DType


def _divide(left: Array, right: Array) -> Any:
    """Integers round towards zero."""
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _fused_multiply_add(left: Array, right: Array, addend: Array) -> Any:
    plain = left.astype(np.float64) * right + addend
    if left.dtype != np.float64:
        return plain
    # No type is wider, so the errors of the product (Dekker) and of the sum (Knuth) are found and added.
    (x, x_exponent), (y, y_exponent) = np.frexp(left), np.frexp(right)
    x_high, y_high = (np.rint(factor * 2**26) / 2**26 for factor in (x, y))
    x_low, y_low = x - x_high, y - y_high
    error = x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low
    scale = np.maximum(x_exponent + y_exponent, np.frexp(addend)[1])
    product, error = (np.ldexp(part, x_exponent + y_exponent - scale) for part in (x * y, error))
    total = product + (other := np.ldexp(addend, -scale))
    error += (product - (total - (total - product))) + (other - (total - product))
    return np.where(np.isfinite(error) & (x * y != 0) & (addend != 0), np.ldexp(total + error, scale), plain)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "fma": _fused_multiply_add,
    "maximum": np.maximum,  # NaN wins
    "minimum": np.minimum,
    "rough_maximum": np.fmax,  # a CPU's own instruction, with which NaN may lose
    "negate": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,  # ties go to the even neighbour
    "ldexp": np.ldexp,  # the exponent is an integer
    "exp": np.exp,
    "rough_exp2": np.exp2,  # these three are a GPU's own instructions: within 2 ulps, and zero for subnormal results
    "rough_reciprocal": np.reciprocal,
    "rough_reciprocal_root": lambda x: 1 / np.sqrt(x),
    "rough_tanh": np.tanh,  # and this one is right to 11 bits
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "power": np.power,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "select": np.where,
    "cast": np.asarray,
    "bitcast": np.asarray,
}
COMPARISONS = frozenset({"equal", "less", "less_equal"})
TRANSCENDENTAL = frozenset({"exp", "log", "sin", "cos", "atan", "tanh", "erf", "power"})


def calculate(operation: str, dtype: DType, *operands: Array) -> Array:
    with np.errstate(all="ignore"):
        result = np.asarray(OPERATIONS[operation](*operands))
        return result.view(dtype.numpy) if operation == "bitcast" else result.astype(dtype.numpy, copy=False)


def identity_of(combiner: str, dtype: DType) -> float | int:
    """The value of a reduction over no elements."""
    if combiner in ("add", "or"):
        return 0
    if combiner in ("multiply", "and"):
        return 1
    if dtype.is_float:
        return -math.inf if combiner == "maximum" else math.inf
    if dtype is DType.BOOL:
        return combiner == "minimum"
    limits = np.iinfo(dtype.numpy)
    return int(limits.min if combiner == "maximum" else limits.max)
