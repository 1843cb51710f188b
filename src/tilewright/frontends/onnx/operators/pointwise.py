"""Ops on each element alone."""

import functools
import itertools
import math
from collections.abc import Callable
from functools import partial

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import activations, division, elementwise, rounding, special, views
from tilewright.graph.ops.elementwise import arithmetic, cast
from tilewright.graph.scalar import Scalar, apply, select

# Each function of floats, and the attributes that follow its argument, with their defaults.
_FUNCTIONS: dict[str, tuple[Callable[..., Scalar], dict[str, float]]] = {
    **{name: (partial(apply, name.lower()), {}) for name in ("Atan", "Cos", "Erf", "Exp", "Log", "Sin", "Tanh")},
    "Acos": (special.arc_cosine, {}),
    "Acosh": (special.inverse_hyperbolic_cosine, {}),
    "Asin": (special.arc_sine, {}),
    "Asinh": (special.inverse_hyperbolic_sine, {}),
    "Atanh": (special.inverse_hyperbolic_tangent, {}),
    "Celu": (lambda x, alpha: select(x > 0, x, special.exp_minus_one(x / alpha) * alpha), {"alpha": 1}),
    "Cosh": (special.hyperbolic_cosine, {}),
    "Elu": (activations.exponential_linear, {"alpha": 1}),
    "Expm1": (special.exp_minus_one, {}),
    "HardSigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (lambda x: x * activations.hard_sigmoid(x, 1 / 6, 0.5), {}),
    "LeakyRelu": (activations.leaky_relu, {"alpha": 0.01}),
    "Log1p": (special.log_one_plus, {}),
    "Reciprocal": (lambda x: 1 / x, {}),
    "Selu": (activations.exponential_linear, {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}),
    "Sigmoid": (elementwise.sigmoid, {}),
    "Sinh": (special.hyperbolic_sine, {}),
    "Softplus": (activations.softplus, {}),
    "Softsign": (activations.softsign, {}),
    "Tan": (lambda x: apply("sin", x) / apply("cos", x), {}),
    "ThresholdedRelu": (activations.thresholded_relu, {"alpha": 1}),
}
# Those that other ops name in an attribute, in lower case.
ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], dict[str, float]]] = {
    **{name.lower(): entry for name, entry in _FUNCTIONS.items()},
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1, "beta": 0}),
    "clip": (activations.clamp, {"alpha": -math.inf, "beta": math.inf}),
    "relu": (elementwise.relu, {}),
    "scaledtanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, {"alpha": 1, "beta": 1}),
}
_UNARY: dict[str, Callable[[Scalar], Scalar]] = {
    **{name: partial(apply, name.lower()) for name in ("Abs", "Ceil", "Floor", "Round", "Sqrt")},
    "BitwiseNot": lambda x: apply("xor", x, -1),
    "Neg": Scalar.__neg__,
    "Not": Scalar.__invert__,
    "Relu": elementwise.relu,
    "Sign": rounding.sign,
}
_BINARY: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    **{kind + name: partial(apply, name.lower()) for name in ("And", "Or", "Xor") for kind in ("", "Bitwise")},
    "Add": Scalar.__add__,
    "Equal": Scalar.equals,
    "Greater": Scalar.__gt__,
    "GreaterOrEqual": lambda left, right: apply("less_equal", right, left),
    "Less": Scalar.__lt__,
    "LessOrEqual": partial(apply, "less_equal"),
    "Mul": Scalar.__mul__,
    "PRelu": activations.leaky_relu,
    "Sub": Scalar.__sub__,
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}

TRANSLATORS |= {
    "Div": lambda node: arithmetic(partial(elementwise.divide, owner=str(node)), node[0], node[1]),
    "Where": lambda node: elementwise.where(node[0], node[1], node[2]),
}


@translates(*_UNARY, *_BINARY)
def _arithmetic(node: Node) -> Tensor:
    if node.op in ("Neg", "Sub"):  # or folding constants would try it first
        elementwise.require_operation("subtract", node[0].dtype)
    return arithmetic(_UNARY[node.op], node[0]) if node.op in _UNARY else arithmetic(_BINARY[node.op], node[0], node[1])


@translates(*_FUNCTIONS)
def _function(node: Node) -> Tensor:
    elementwise.require_floats(node[0])
    function, defaults = _FUNCTIONS[node.op]
    return arithmetic(lambda x: function(x, *itertools.starmap(node.attribute, defaults.items())), node[0])


@translates(*_VARIADIC)
def _variadic(node: Node) -> Tensor:
    combine = partial(apply, _VARIADIC[node.op])
    return functools.reduce(partial(arithmetic, combine), node.operands)


@translates("Mean")
def _mean(node: Node) -> Tensor:
    elementwise.require_floats(node[0])
    return arithmetic(lambda *values: functools.reduce(Scalar.__add__, values) / len(values), *node.operands)


@translates("Pow")
def _power(node: Node) -> Tensor:
    base, exponent = node[0], node[1]
    dtype = DType.FLOAT64 if exponent.dtype.is_float and not base.dtype.is_float else base.dtype.computed
    return cast(arithmetic(elementwise.power, cast(base, dtype), cast(exponent, dtype)), base.dtype)


@translates("Mod")
def _remainder(node: Node) -> Tensor:
    def floored(left: Scalar, right: Scalar) -> Scalar:
        rest = division.floor_remainder(left, right, str(node))
        return elementwise.with_sign_of(rest, right) if rest.dtype.is_float else rest

    truncated = partial(division.truncated_remainder, owner=str(node))
    return arithmetic(truncated if node.attribute("fmod", 0) else floored, node[0], node[1])


@translates("BitShift")
def _shift(node: Node) -> Tensor:
    node.attribute("direction")
    if node[0].dtype.is_float:
        raise Error(f"{node[0].dtype} has no bits to shift; cast to an integer type first")
    is_left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return arithmetic(elementwise.shift_left if is_left else elementwise.shift_right, node[0], node[1])


@translates("Gelu")
def _gelu(node: Node) -> Tensor:
    by_tanh = node.choice("approximate", "none", "tanh") == "tanh"
    return arithmetic(elementwise.gelu_by_tanh if by_tanh else elementwise.gelu, node[0])


@translates("Clip")
def _clip(node: Node) -> Tensor:
    result = node[0]
    for position, (name, operation) in enumerate([("min", "maximum"), ("max", "minimum")], start=1):
        limit = node.optional(position)
        if name in node.attributes:
            limit = views.full((), scalar.literal(node.attributes[name], result.dtype))
        if limit is not None:
            result = arithmetic(partial(apply, operation), result, limit)
    return result
