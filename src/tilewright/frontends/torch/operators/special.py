"""Special functions."""

from collections.abc import Callable
from functools import partial

from tilewright.frontends.torch.call import TRANSLATORS, Call, translates
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import bessel, floats, gamma, gaussian, polynomials
from tilewright.graph.ops.elementwise import arithmetic, pointwise, widen
from tilewright.graph.scalar import Scalar

_FUNCTIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "digamma": gamma.digamma,
    "erfc": gaussian.complementary_error,
    "erfinv": gaussian.inverse_error,
    "i0": partial(bessel.modified_first_kind, 0),
    "lgamma": gamma.log_gamma,
    "special_erfcx": gaussian.scaled_complementary_error,
    "special_i1": partial(bessel.modified_first_kind, 1),
    "special_log_ndtr": gaussian.log_normal_distribution,
    "special_ndtri": gaussian.normal_quantile,
    "special_spherical_bessel_j0": bessel.spherical_first_kind,
}
_BESSEL: dict[str, Callable[[int, Scalar], Scalar]] = {
    "special_bessel_j{}": bessel.first_kind,
    "special_bessel_y{}": bessel.second_kind,
    "special_i{}e": bessel.scaled_modified_first_kind,
    "special_modified_bessel_i{}": bessel.modified_first_kind,
    "special_modified_bessel_k{}": bessel.modified_second_kind,
    "special_scaled_modified_bessel_k{}": partial(bessel.modified_second_kind, scaled=True),
}
_FUNCTIONS |= {name.format(order): partial(function, order) for name, function in _BESSEL.items() for order in (0, 1)}


def _both(call: Call) -> tuple[Tensor, Tensor]:
    return call.operand(0, call.dtype), call.operand(1, call.dtype)


TRANSLATORS |= {
    **dict.fromkeys(_FUNCTIONS, lambda call: arithmetic(_FUNCTIONS[call.name], call.operand(0, call.dtype))),
    "igamma": lambda call: gamma.incomplete_gamma(*_both(call), upper=False),
    "igammac": lambda call: gamma.incomplete_gamma(*_both(call), upper=True),
    "nextafter": lambda call: pointwise(floats.next_after, *_both(call)),
    "polygamma": lambda call: arithmetic(partial(gamma.polygamma, call["n"]), call.operand("self", call.dtype)),
    "special_zeta": lambda call: arithmetic(gamma.zeta, *_both(call)),
}


@translates("frexp.Tensor")
def _fraction_and_exponent(call: Call) -> list[Tensor]:
    def part(number: int) -> Tensor:
        return pointwise(lambda x: floats.fraction_and_exponent(widen(x))[number], call.x)

    return [part(0), part(1)]


@translates(*(f"special_{how}chebyshev_polynomial_{kind}" for how in ("", "shifted_") for kind in "tuvw"))
def _chebyshev(call: Call) -> Tensor:
    kind, shifted = "tuvw".index(call.name[-1]) + 1, "shifted" in call.name
    return arithmetic(partial(polynomials.chebyshev, kind, shifted=shifted, owner=call.name), *_both(call))
