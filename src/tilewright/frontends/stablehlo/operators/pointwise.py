"""Elementwise ops."""

from collections.abc import Callable
from functools import partial

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.stablehlo.call import Call, grouped, partwise, translates
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import bits, complexes, elementwise, rounding, special
from tilewright.graph.ops.complexes import Number, Parts
from tilewright.graph.ops.elementwise import arithmetic, pointwise, widen
from tilewright.graph.scalar import Scalar, apply

_OF_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def _combine(operation: str, left: Scalar, right: Scalar) -> Scalar:
    return apply(_OF_BOOLS[operation] if left.dtype is DType.BOOL else operation, left, right)


_REAL: dict[str, Callable[..., Scalar]] = {
    **{name: partial(_combine, name) for name in _OF_BOOLS},
    **{
        x: partial(apply, x)
        for x in ("abs", "and", "ceil", "floor", "log", "negate", "or", "sqrt", "subtract", "tanh", "xor")
    },
    "atan2": special.angle,
    "cbrt": rounding.cube_root,
    "chlo.acos": special.arc_cosine,
    "chlo.acosh": special.inverse_hyperbolic_cosine,
    "chlo.asin": special.arc_sine,
    "chlo.asinh": special.inverse_hyperbolic_sine,
    "chlo.atan": partial(apply, "atan"),
    "chlo.atanh": special.inverse_hyperbolic_tangent,
    "chlo.cosh": special.hyperbolic_cosine,
    "chlo.erf": partial(apply, "erf"),
    "chlo.sinh": special.hyperbolic_sine,
    "clamp": lambda low, x, high: _combine("minimum", _combine("maximum", x, low), high),
    "cosine": partial(apply, "cos"),
    "count_leading_zeros": bits.count_leading_zeros,
    "divide": rounding.total_quotient,
    "exponential": partial(apply, "exp"),
    "exponential_minus_one": special.exp_minus_one,
    "imag": lambda x: scalar.literal(0, x.dtype),
    "is_finite": lambda x: apply("abs", x) < float("inf"),
    "log_plus_one": special.log_one_plus,
    "logistic": elementwise.sigmoid,
    "not": bits.invert,
    "popcnt": bits.count_ones,
    "power": elementwise.power,
    "real": lambda x: x,
    "remainder": rounding.total_remainder,
    "round_nearest_afz": rounding.round_away,
    "round_nearest_even": partial(apply, "round"),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "shift_left": elementwise.shift_left,
    "shift_right_arithmetic": partial(bits.shift_right_as, "int"),
    "shift_right_logical": partial(bits.shift_right_as, "uint"),
    "sign": rounding.sign,
    "sine": partial(apply, "sin"),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
}
_COMPLEX: dict[str, Callable[..., Number]] = {
    "abs": complexes.magnitude,
    "add": lambda z, w: tuple(map(Scalar.__add__, z, w)),
    "clamp": lambda low, z, high: complexes.minimum(complexes.maximum(z, low), high),
    "cosine": complexes.cosine,
    "divide": complexes.divide,
    "exponential": complexes.exp,
    "exponential_minus_one": complexes.exp_minus_one,
    "imag": lambda z: z[1:],
    "log": complexes.log,
    "log_plus_one": complexes.log_one_plus,
    "logistic": complexes.sigmoid,
    "maximum": complexes.maximum,
    "minimum": complexes.minimum,
    "multiply": complexes.multiply,
    "negate": lambda z: (-z[0], -z[1]),
    "power": complexes.power,
    "real": lambda z: z[:1],
    "rsqrt": lambda z: complexes.reciprocal(complexes.sqrt(z)),
    "sign": complexes.sign,
    "sine": complexes.sine,
    "sqrt": complexes.sqrt,
    "subtract": complexes.subtract,
    "tan": complexes.tangent,
    "tanh": complexes.tanh,
}
_COMPARISONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "EQ": Scalar.equals,
    "NE": lambda left, right: ~left.equals(right),
    "LT": Scalar.__lt__,
    "GT": Scalar.__gt__,
    "LE": partial(apply, "less_equal"),
    "GE": lambda left, right: apply("less_equal", right, left),
}


def _each_part(call: Call, function: Callable[..., Number]) -> Parts:
    """`function` takes the parts of all the operands in one row."""
    return tuple(
        pointwise(lambda *x, part=part: function(*x)[part], *call.tensors) for part in range(call.result.parts)
    )


@translates(*_REAL)
def _elementwise(call: Call) -> Tensor | Parts:
    name = call.operation.name
    if len(call.values[0]) == 1 or name not in _COMPLEX:
        return arithmetic(_REAL[name], *(call[position] for position in range(len(call.values))))
    return _each_part(call, lambda *x: _COMPLEX[name](*grouped(x, map(len, call.values))))


@translates("map")
def _map(call: Call) -> Parts:
    return _each_part(call, call.function())


@translates("compare")
def _compare(call: Call) -> Tensor:
    compare = _COMPARISONS[call.attribute("comparison_direction")]
    if len(call.values[0]) == 2:
        return pointwise(lambda *x: complexes.compare(compare, x[:2], x[2:]), *call.tensors)
    key = bits.total_order if call.attribute("compare_type") == "TOTALORDER" else widen
    return pointwise(lambda left, right: compare(key(left), key(right)), *call.tensors)


@translates("select")
@partwise
def _select(call: Call) -> Tensor:
    return elementwise.where(*call.tensors)


@translates("convert")
def _convert(call: Call) -> Parts:
    """Every result is cast to its declared type anyway."""
    x = call.values[0]
    if len(x) == 2 and call.result.dtype is DType.BOOL:
        return (pointwise(lambda *z: ~complexes.is_zero(z), *x),)
    return complexes.with_parts(x, call.result.parts)


@translates("complex", "optimization_barrier", "@Sharding", "sdy.sharding_constraint")
def _unchanged(call: Call) -> Parts:
    return call.tensors


@translates("bitcast_convert")
def _bitcast_convert(call: Call) -> Tensor | Parts:
    x, result = call.values[0], call.result
    if len(x) == result.parts and x[0].dtype is result.dtype:
        return x
    if len(x) == result.parts == 1:
        return bits.reinterpret(x[0], result.dtype)
    raise Error("a complex number cannot be read as another type")


@translates("reduce_precision")
def _reduce_precision(call: Call) -> Tensor:
    widths = call.attribute("exponent_bits"), call.attribute("mantissa_bits")
    return pointwise(lambda x: bits.round_to_format(x, *widths), call[0])
