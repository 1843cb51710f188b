"""The Vulkan target on a real driver. Nothing here is skipped without one: `make test` installs lavapipe."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import networks
import numpy as np
import pytest
import test_targets
import torch
from driver_lines import check_convolution, check_product
from ml_dtypes import bfloat16
from onnx import TensorProto, helper
from support import assert_all_close, assert_close, check, code_of, integers, model_of, normal, run

import tilewright
from tilewright import devices
from tilewright.backends.spirv.emitter import SpirvEmitter
from tilewright.backends.spirv.widening import accesses_of, least_widths, widen_loads
from tilewright.runtime.vulkan_adapter import open_adapter
from tilewright.torch_backend.backend import compile_module

VULKAN, SIMULATED, CPU = {"target": "vulkan"}, {"target": "vulkan", "device": "sim"}, {"target": "cpu"}
SPECIAL = [
    0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    0.5,
    1.5,
    2.5,
    -1,
    127.5,
    -129,
    65519.9,
    65520,
    3e9,
    -3e9,
    1e19,
    6e-8,
    3e-8,
]


@pytest.fixture(autouse=True)
def _every_module_is_valid(monkeypatch):
    emit = SpirvEmitter.module

    def validated(emitter):
        name, code = emit(emitter)
        subprocess.run(["spirv-val", "--target-env", "vulkan1.1", "-"], input=code, check=True)
        return name, code

    monkeypatch.setattr(SpirvEmitter, "module", validated)


@pytest.fixture
def limits(monkeypatch):
    """The adapter's, which a test may lower."""
    monkeypatch.setattr(open_adapter(), "limits", dict(open_adapter().limits))
    return open_adapter().limits


def agrees_with_the_cpu(function, *arrays, tolerance=None, **options):
    assert_all_close(run(VULKAN, function, *arrays, **options), run(CPU, function, *arrays, **options), tolerance)


@pytest.mark.parametrize(
    ("command", "sizes", "options"),
    [
        ("gemm", (130, 70, 100), {}),
        ("gemm", (33, 65, 700), {"transpose_left": 1, "transpose_right": 0, "split": 3}),
        ("gemmfp16", (67, 35, 41), {"batch": 2, "beta": 1}),
        ("gemmbfp16", (64, 128, 64), {"transpose_right": 0}),
    ],
)
def test_products(command, sizes, options):
    check_product(*sizes, command=command, **options, **VULKAN)


@pytest.mark.parametrize(
    ("command", "channels", "groups", "channels_last"),
    [("conv", 16, 1, True), ("convbfp16", 6, 2, False), ("convfp16", 24, 24, True)],
)
def test_convolutions_in_all_directions(command, channels, groups, channels_last):
    axes = [(7, 3, 1, 1, 1), (10, 3, 1, 2, 1)]
    check_convolution(2, channels, 24, axes, groups=groups, command=command, channels_last=channels_last, **VULKAN)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, None), (np.float16, 4e-3)])
def test_attention(dtype, tolerance):
    test_targets.test_attention(VULKAN, dtype, tolerance)


@pytest.mark.parametrize("shape", [(5, 7), (70, 301), (2, 20000)])
def test_reductions(shape):
    test_targets.test_reductions(VULKAN, shape)


def test_transformer():
    check(networks.encoder(layers=1), VULKAN, networks.tokens(2, 13))


def test_functions_survive_the_drivers_algebra():
    def function(b, x):
        return *(b.node(op, x) for op in ["Exp", "Log", "Tanh", "Erf", "Sin", "Sqrt", "Round"]), b.Max(x, 1.0)

    x = np.concatenate([normal(500) * 10, np.float32(SPECIAL)])
    for got, expected in zip(run(VULKAN, function, x), run(CPU, function, x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)
    agrees_with_the_cpu(lambda b, x: (b.Mul(x, 0.0), b.Sub(x, x), b.IsNaN(x), b.Sub(b.Add(x, 2.0**24), 2.0**24)), x)


def test_functions_that_need_a_fused_product_get_one():
    base, exponent = np.exp(normal(500) * 3), normal(500, seed=1) * 2
    power = run(VULKAN, lambda b, x, y: b.Pow(x, y), base, exponent)[0]
    np.testing.assert_allclose(power, base.astype(np.float64) ** exponent, rtol=4e-7)
    large = normal(500) * np.float32(1e9)
    agrees_with_the_cpu(lambda b, x, y: [b.Mod(x, z, fmod=1) for z in (y, 0.7)], large, base, tolerance=0)
    angle = normal(500, dtype=np.float64) * 10.0 ** integers(0, 300, 500)
    np.testing.assert_allclose(run(VULKAN, lambda b, x: b.Cos(x), angle)[0], np.cos(angle), rtol=1e-15)


def test_whole_quotients_and_roots_are_exact():
    n = np.arange(1, 2000, dtype=np.float32)
    for got in run(VULKAN, lambda b, square, n: (b.Div(square, n), b.Sqrt(square)), n * n, n):
        np.testing.assert_array_equal(got, n)


@pytest.mark.parametrize("source", [np.float32, np.float64, np.float16, bfloat16, np.int8, np.uint16, np.int64, bool])
def test_casts_give_the_bits_of_the_cpu(source):
    types = [bool, np.int8, np.uint8, np.int16, np.int32, np.uint64, np.float16, bfloat16, np.float32, np.float64]
    with np.errstate(all="ignore"):
        x = np.concatenate([normal(201, dtype=np.float64) * 10.0 ** integers(-7, 7, 201), SPECIAL]).astype(source)
    agrees_with_the_cpu(lambda b, x: [b.Cast(x, to=code_of(dtype)) for dtype in types], x, tolerance=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64])
def test_integers_wrap_in_their_own_width(dtype):
    x, y = (integers(-(2**62), 2**62, 103, seed=seed).astype(dtype) for seed in range(2))
    operations = "Add", "Sub", "Mul", "Div", "Mod", "Max", "Less", "BitwiseXor"
    agrees_with_the_cpu(lambda b, x, y: [b.node(op, x, y) for op in operations], x, y >> 3 | 1)


def test_widened_integers_keep_their_sign():
    agrees_with_the_cpu(lambda b, x: b.Less(b.Cast(x, to=code_of(np.int64)), 0), np.int32([-6, 0, 6]))


@pytest.mark.parametrize(("reduction", "dtype"), [("add", np.float32), ("max", np.int8), ("none", np.float16)])
def test_scatters_run_in_order(reduction, dtype):
    arrays = integers(-9, 9, 5, 33, dtype=dtype), integers(0, 5, 40, 33), integers(-99, 99, 40, 33, dtype=dtype)
    agrees_with_the_cpu(lambda b, *inputs: b.ScatterElements(*inputs, reduction=reduction), *arrays, tolerance=0)


def test_a_loop_stacks_rows_that_start_within_a_word():
    def declared(*names):
        return [helper.make_empty_tensor_value_info(name) for name in names]

    nodes = [helper.make_node("Add", ["x", "x"], ["y"]), helper.make_node("Identity", ["y"], ["row"])]
    nodes.append(helper.make_node("Identity", ["goes_on"], ["still"]))
    turn = helper.make_tensor_value_info("turn", TensorProto.INT64, [])
    body = helper.make_graph(nodes, "body", [turn, *declared("goes_on", "x")], declared("still", "y", "row"))
    arrays = np.array(5), np.int8([1, 2, 3])
    agrees_with_the_cpu(lambda b, count, x: b.Loop(count, True, x, body=body, outputs=2), *arrays)


def test_a_fault_is_reported_once():
    x, indices = normal(4, 3), np.array([0, 3])
    model = tilewright.compile(model_of(lambda b, x, i: b.Gather(x, i), x, indices), **VULKAN)
    with pytest.raises(tilewright.Error, match="index"):
        model(x, indices + 1)
    assert_close(model(x, indices)[0], x[indices])


def test_pytorch_sees_its_inputs_updated(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "vulkan")
    x = torch.arange(5.0)
    assert torch.compile(lambda x: x.mul_(2) + 1, backend=compile_module, fullgraph=True)(x).tolist() == [1, 3, 5, 7, 9]
    assert x.tolist() == [0, 2, 4, 6, 8]


def test_threads_share_a_model_at_any_size():
    model = tilewright.compile(model_of(lambda b, x: b.Neg(x), normal(2), dynamic=True), **VULKAN)
    arrays = [normal(size) for size in (0, 1, 5, 1000) * 3]
    with ThreadPoolExecutor(3) as threads:
        assert_all_close([outputs[0] for outputs in threads.map(model, arrays)], [-x for x in arrays])


def test_workgroups_beyond_the_limit_take_more_dispatches(limits):
    limits["max-compute-workgroups-per-dimension"] = 3
    assert_close(run(VULKAN, lambda b, x: b.Neg(x), x := normal(20000))[0], -x)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("max-storage-buffer-binding-size", "too many bytes"),
        ("max-storage-buffers-per-shader-stage", "too many buffers"),
        ("max-compute-invocations-per-workgroup", "too many threads"),
        ("max-compute-workgroup-storage-size", "stages too many bytes"),
    ],
)
def test_other_limits_are_errors(limit, message, limits):
    limits[limit] = 2
    with pytest.raises(tilewright.Error, match=message):
        run(VULKAN, lambda b, x: b.Neg(x), normal(8))


def test_a_missing_type_is_an_error(monkeypatch):
    monkeypatch.setattr(open_adapter(), "features", set())
    with pytest.raises(tilewright.Error, match=r"needs (float64|64-bit)"):
        run(VULKAN, lambda b, x: b.Neg(x), normal(8, dtype=np.float64))


def test_a_loop_that_the_driver_cuts_short_is_no_wrong_result():
    count = 70000
    arrays = np.zeros(1, np.int32), np.zeros(count, np.int64), np.ones(count, np.int32)
    try:
        outcome = run(VULKAN, lambda b, *inputs: b.ScatterElements(*inputs, reduction="add"), *arrays)[0].tolist()
    except tilewright.Error as error:
        outcome = str(error)
    assert outcome == [count] or "ended a loop early" in outcome


def test_auto_takes_vulkan_only_when_asked():
    assert devices.resolve("auto", None)[1] in ("cpu", "cuda")
    assert devices.resolve("auto", "vulkan")[0].name == "vulkan"


def test_staged_operands_are_read_in_whole_vectors():
    for kernel in tilewright.compile("gemm -m 64 -n 64 -k 64 -v 1", **SIMULATED).program.kernels:
        before, after = (least_widths(accesses_of(x)) for x in (kernel.code, widen_loads(kernel.code)))
        assert [(before[x], after[x]) for x in kernel.code.staged] == [(1, 4), (1, 4)]
