"""Functions of float64, and special functions, against eager PyTorch."""

import math

import pytest
import torch
from torch import special
from torch_support import DEVICE, backend, normal, strict  # noqa: F401

EDGES = [0, -0.0, 1e-30, -1e-6, 0.5, 1, -1, 2, -7, 1e9, math.inf, -math.inf, math.nan]


def _values(dtype, *others):
    return torch.cat(
        [torch.tensor(EDGES, dtype=dtype).to(DEVICE), *(normal(300, dtype=dtype) * n for n in (1, 9)), *others]
    )


def _compare(function, *arguments, relative, absolute):
    """`function` gives named results. The reference is float64 on the CPU."""
    actual, expected = strict(function)(*arguments), function(*(x.double().cpu() for x in arguments))
    expected = {name: x.to(actual[name]) for name, x in expected.items()}
    torch.testing.assert_close(actual, expected, rtol=relative, atol=absolute, equal_nan=True)


def test_float64_functions_are_accurate_for_any_float(where, monkeypatch):
    def function(x, y):
        unary = {name: getattr(torch, name)(x) for name in ("atan", "cos", "erf", "exp", "log", "sin", "tanh")}
        return {"pow": x**y, **unary}

    for name, value in where.items():
        monkeypatch.setenv(f"TILEWRIGHT_{name.upper()}", value)
    x = _values(torch.float64, torch.randint(-(2**63), 2**63 - 1, [600]).view(torch.float64).to(DEVICE))
    _compare(function, x, x.roll(300), relative=1e-15, absolute=1e-307)


def test_float64_remainders_and_small_powers_are_exact():
    x, y = torch.randint(-(2**63), 2**63 - 1, [2, 500]).view(torch.float64).nan_to_num(1).to(DEVICE)
    exponents = torch.arange(16, dtype=torch.float64, device=DEVICE)
    remainders, powers = strict(lambda x, y, n: (x.fmod(y), 10**n))(x, y, exponents)
    assert remainders.tolist() == list(map(math.fmod, x.tolist(), y.tolist()))
    assert powers.tolist() == [10**n for n in range(16)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
def test_special_functions(dtype, tolerance):
    names = ["digamma", "erfc", "erfcx", "erfinv", "gammaln", "log_ndtr", "ndtri"]
    names += ["i0e", "i1", "modified_bessel_k1", "scaled_modified_bessel_k0"]

    def function(x):
        return {name: getattr(special, name)(x) for name in names}

    _compare(function, _values(dtype), relative=tolerance, absolute=tolerance / 10)


def test_functions_that_oscillate_or_have_two_arguments():
    def function(x, y):
        return {
            "bessel_j1": special.bessel_j1(x),
            "bessel_y0": special.bessel_y0(x),
            "chebyshev": special.chebyshev_polynomial_v(x.clamp(-2, 2), y),
            "gammainc": special.gammainc(y, x),
            "gammaincc": special.gammaincc(y, x),
            "zeta": special.zeta(y.round(), x.clamp(max=1e9)),
        }

    x = _values(torch.float32)
    _compare(function, x, normal(len(x)).abs() * 5, relative=2e-6, absolute=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_neighbours_and_exponents(dtype):
    def function(x, y):
        return torch.nextafter(x, y), *torch.frexp(x)

    edges = torch.tensor([*EDGES, torch.finfo(dtype).tiny / 4], dtype=dtype, device=DEVICE)
    x, y = torch.cartesian_prod(edges, edges).t()
    torch.testing.assert_close(strict(function)(x, y), function(x, y), rtol=0, atol=0, equal_nan=True)
