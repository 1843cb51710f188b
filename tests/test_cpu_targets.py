"""Every CPU target gives the same results: on this machine if it can run them, and otherwise in the simulator."""

import networks
import numpy as np
import pytest
from random_graphs import RandomGraph
from support import check, model_of, normal

import tilewright
from tilewright import devices
from tilewright.targets import TARGETS

MATMUL = model_of(lambda b, x, y: b.MatMul(x, y), normal(96, 64), normal(64, 128))


@pytest.fixture(params=["cpu-avx2", "cpu-neon"])
def other_cpu(request):
    return {"target": request.param, "device": "sim" if devices.hardware_problem(TARGETS[request.param]) else "cpu"}


def test_encoder(other_cpu):
    check(networks.encoder(layers=1), other_cpu, networks.tokens(2, 7), sizes={"batch": 2})


def test_convolutions(other_cpu):
    x = normal(1, 5, 7, 6)
    check(model_of(lambda b, x: networks.bottleneck(b, x, 5, 28, stride=2), x), other_cpu, [x])


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_graph(other_cpu, seed):
    graph = RandomGraph(seed)
    check(graph.model, other_cpu, *graph.calls, tolerance=1e-4)


def test_neon_multiplies_whole_vectors():
    (kernel,) = tilewright.compile(MATMUL, target="cpu-neon").program.kernels
    assert kernel.code[:4] == b"\x7fELF"
    assert int.from_bytes(kernel.code[18:20], "little") == 183, "the machine is not AArch64"
    words = np.frombuffer(kernel.code, "<u4", len(kernel.code) // 4)
    # The encodings of `fmla v.4s`, by a vector and by one element.
    is_fmla = (words & 0xFFE0FC00 == 0x4E20CC00) | (words & 0xFFC0F400 == 0x4F801000)
    assert is_fmla.sum() >= 16


def test_code_for_another_machine_is_not_run():
    foreign = "cpu-neon" if devices.hardware_problem(TARGETS["cpu-neon"]) else "cpu-avx2"
    with pytest.raises(tilewright.Error, match=f"cannot run {foreign} code here"):
        tilewright.compile(MATMUL, target=foreign)(normal(96, 64), normal(64, 128))
