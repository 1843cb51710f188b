"""What CPUs do in their own way outside contractions, against NumPy."""

import math

import numpy as np
import pytest
from support import run

from tilewright import devices
from tilewright.targets import TARGETS


@pytest.fixture(params=["cpu", "cpu-avx2"])
def cpu(request):
    is_foreign = request.param != "cpu" and devices.hardware_problem(TARGETS[request.param])
    return {"target": request.param, "device": "sim" if is_foreign else "cpu"}


@pytest.mark.parametrize(("op", "exact"), [("Erf", np.vectorize(math.erf)), ("Tanh", np.tanh)])
@pytest.mark.parametrize("divisor", [1, 2**0.5, -3, 100])
def test_the_gate_of_a_gelu_is_accurate_and_saturates(cpu, op, exact, divisor):
    far = np.geomspace(50, 3e36, 300)
    x = np.float32([0, np.nan, np.inf, -np.inf, *far, *-far, *np.linspace(-12, 12, 1 << 15)]) * np.float32(divisor)
    (gate,) = run(cpu, lambda b, x: b.Add(b.node(op, b.Div(x, float(divisor))), 1.0), x)
    expected = exact(x.astype(np.float64) / np.float32(divisor)) + 1
    np.testing.assert_allclose(gate, expected, rtol=0, atol=3e-7)
    np.testing.assert_array_equal(gate[:604], expected[:604])
