"""What only CPUs do for contractions: dot instructions, bytes, shorter convolutions, and attention in turns."""

import dataclasses
import random

import ml_dtypes
import numpy as np
import pytest
from support import Builder, assert_all_close, assert_close, check, integers, model_of, normal, reference

import tilewright
from tilewright import devices
from tilewright.config import chain_choice, selection
from tilewright.dtypes import DType
from tilewright.targets import AVX2, AVX512
from tilewright.thread.ir import Intrinsic, operations

CPU, BF16 = {"target": "cpu"}, ml_dtypes.bfloat16
WITH_DOTS = dataclasses.replace(AVX512, features="+avx512bf16,+avx512vnni")


@pytest.fixture(params=["host", "simulated", "without"])
def cpu(request, monkeypatch):
    """This machine's, one that has dot instructions whatever this machine has, and one that has none."""
    if request.param == "simulated":
        monkeypatch.setattr(devices, "resolve", lambda *_: (WITH_DOTS, "sim"))
    if request.param == "without":
        return {"target": AVX2.name, "device": "sim" if devices.hardware_problem(AVX2) else "cpu"}
    return CPU


@pytest.fixture
def with_dots(monkeypatch):
    if not devices.resolve("cpu", None)[0].dot_for(DType.UINT8, DType.INT8):
        monkeypatch.setattr(devices, "resolve", lambda *_: (WITH_DOTS, "sim"))
    return CPU


def dot_types(monkeypatch, proto, **options):
    """The operand types of the dot instructions in a model's kernels, and the model."""
    monkeypatch.setattr(devices, "resolve", lambda *_: (WITH_DOTS, "sim"))
    model = tilewright.compile(proto, **options)
    calls = (x for kernel in model.program.kernels for x in operations(kernel.code.body) if isinstance(x, Intrinsic))
    return {dtype for x in calls if x.name == "dot" for dtype in x.attributes["instruction"].operand_types}, model


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("transposes", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_bfloat16_products_of_any_depth_and_orientation(cpu, transposes):
    left, right = normal(13, 37, dtype=BF16), normal(37, 21, dtype=BF16)
    arrays = [x.T.copy() if is_transposed else x for x, is_transposed in zip((left, right), transposes, strict=True)]
    flags = dict(zip(("transA", "transB"), transposes, strict=True))
    model = tilewright.compile(model_of(lambda b, x, y: b.Gemm(x, y, **flags), *arrays, dynamic=True), **cpu)
    assert_close(model(*arrays)[0], (left.astype(np.float32) @ right.astype(np.float32)).astype(BF16))


@pytest.mark.parametrize("channels", [3, 18])
def test_precision_bf16_only_rounds_the_operands(cpu, channels):
    x, weight = (normal(*shape, dtype=BF16).astype(np.float32) for shape in [(1, channels, 5, 6), (20, channels, 3, 3)])
    check(model_of(lambda b, x: b.Conv(x, weight, pads=[1] * 4), x), cpu, [x], precision="bf16")


def test_narrow_products_use_the_dot_instructions_and_keep_their_weights_narrow(monkeypatch):
    proto = model_of(lambda b, x: b.MatMul(x, b.weight(256, 64)), normal(9, 256))
    for precision, types in ("bf16", {DType.BFLOAT16}), ("int8", {DType.UINT8, DType.INT8}):
        found, model = dot_types(monkeypatch, proto, precision=precision)
        assert found == types
        assert max(x.nbytes for x in model.program.constants) == 256 * 64 * types.pop().bytes


def extremes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.where(integers(0, 4, *shape, seed=seed), limits.max, limits.min).astype(dtype)


@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.uint8, np.uint8), (np.int8, np.int8), (np.int8, np.uint8)])
def test_products_of_bytes_are_exact(cpu, types):
    """The sums are too large for float32, and pairs of products for the 16 bits in which some instructions saturate."""
    left, right = extremes(types[0], 7, 1101), extremes(types[1], 1101, 19, seed=1)
    zeros = types[0](3), integers(0, 9, 19, dtype=types[1])
    expected = (left.astype(np.int32) - zeros[0]) @ (right.astype(np.int32) - zeros[1])
    proto = model_of(lambda b, x, y: [b.MatMulInteger(x, w, *zeros) for w in (right, y)], left, right)
    assert_all_close(tilewright.compile(proto, **cpu)(left, right), [expected] * 2)


def test_the_padding_of_a_quantised_image_is_its_zero(cpu):
    x, weight = integers(0, 256, 2, 6, 5, 4, dtype=np.uint8), integers(0, 256, 18, 6, 3, 3, dtype=np.uint8)
    check(model_of(lambda b, x: b.ConvInteger(x, weight, np.uint8(77), np.uint8(9), pads=[1] * 4), x), cpu, [x])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_between_dequantisations_takes_bytes_if_its_scales_allow(monkeypatch, axis):
    def function(b, x):
        x = b.DequantizeLinear(b.QuantizeLinear(x, 0.03, np.int8(5)), 0.03, np.int8(5))
        scales, zeros = np.abs(normal(40)), np.zeros(40, np.int8)
        return b.MatMul(x, b.DequantizeLinear(integers(-128, 128, 40, 40, dtype=np.int8), scales, zeros, axis=axis))

    proto = model_of(function, x := normal(9, 40))
    types, model = dot_types(monkeypatch, proto)
    assert bool(types) == (axis == 1), "a scale that varies along the sum cannot leave it"
    assert_all_close(model(x), reference(proto)(x))


def test_int8_is_close_for_rows_of_any_size_and_keeps_nan_to_its_row(with_dots):
    x = normal(7, 70) * np.float32([1e-20, 1e-3, 1, 1e20, 0, 1, 1])[:, None]
    x[5], x[6, 3] = np.abs(x[5]) + 1, np.nan
    weights = normal(70, 33), normal(70, 17) * np.float32(10) ** np.arange(-8, 9, dtype=np.float32) / 1e8
    proto = model_of(lambda b, x: [b.MatMul(x, w) for w in weights], x)
    for found, weight in zip(tilewright.compile(proto, **with_dots, precision="int8")(x), weights, strict=True):
        expected = x.astype(np.float64) @ weight
        assert max(relative_error(found[n], expected[n]) for n in (0, 1, 2, 3, 5)) < 0.03
        assert not found[4].any()
        assert np.isnan(found[6]).all()


def test_int8_survives_a_huge_channel_whose_weights_are_alike(with_dots):
    x, weight = normal(8, 128), normal(128, 64)
    x[:, 5], weight[5] = 300, 0.5 + weight[5] / 300
    (found,) = tilewright.compile(model_of(lambda b, x: b.MatMul(x, weight), x), **with_dots, precision="int8")(x)
    assert relative_error(found - 150, x @ weight - 150) < 0.06


@pytest.mark.parametrize(("taps", "stride", "groups"), [(3, 1, 1), (3, 2, 2), (1, 2, 1)])
def test_int8_convolutions(with_dots, taps, stride, groups):
    def function(b, x):
        weight, bias = b.weight(32, 34 // groups, taps, taps), b.weight(32)
        return b.Conv(x, weight, bias, pads=[taps // 2] * 4, strides=[stride] * 2, group=groups)

    x = normal(2, 34, 5, 6) * np.float32([1, 100])[:, None, None, None]
    proto = model_of(function, x)
    (found,), (expected,) = tilewright.compile(proto, **with_dots, precision="int8")(x), reference(proto)(x)
    assert all(1e-4 < relative_error(*pair) < 0.03 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("target", ["cpu-neon", "sm_90a"])
def test_int8_is_refused_without_the_instruction(target):
    with pytest.raises(tilewright.Error, match=f"{target} has no such instruction, so use 'bf16' or 'f32'"):
        tilewright.compile(model_of(lambda b, x: b.Relu(x), normal(3)), target=target, precision="int8")


def wide_convolution(shape, pads):
    b = Builder()
    return b.model(b.Conv(b.input("x", shape), b.weight(72, 64, 3, 3), b.weight(72), pads=pads))


@pytest.mark.parametrize("pads", [[1] * 4, [0, 2, 0, 1]])
def test_a_shortened_convolution_takes_any_size(pads):
    calls = ([normal(*shape)] for shape in [(1, 64, 12, 12), (2, 64, 3, 7), (1, 64, 9, 4)])
    model = check(wide_convolution([None, 64, None, None], pads), CPU, *calls, tolerance=2e-6)
    assert max(x.size for x in model.program.constants) >= 16 * 64 * 72


def test_a_shortened_convolution_keeps_infinities_and_huge_values_as_they_are():
    x, proto = normal(1, 64, 13, 12), wide_convolution([1, 64, 13, 12], [1] * 4)
    x[0, 3, 2, 2], x[0, 9, 12, 5], x[0, 0, 7, 8] = np.inf, -np.inf, np.nan
    check(proto, CPU, [x])


def attention(b, query, key, value, mask):
    return b.MatMul(b.Softmax(b.Add(b.MatMul(query, b.Transpose(key, perm=[0, 2, 1])), mask)), value)


@pytest.mark.parametrize("seed", range(6))
def test_attention_with_any_legal_config(seed, monkeypatch):
    choose = random.Random(seed).choice
    splits, dtype = choose([1, 1, 3]), choose([np.float32, np.float32, np.float16])
    monkeypatch.setattr(
        selection,
        "choose_chain_config",
        lambda dispatch, target, sizes, _: choose(list(chain_choice.chain_cycles(dispatch, target, sizes, splits))),
    )
    rows, keys, depth, width = choose([1, 29, 150]), choose([5, 70, 200]), choose([9, 32]), choose([24, 64, 80])
    shapes = (2, rows, depth), (2, keys, depth), (2, keys, width), (2, choose([1, rows]), keys)
    arrays = [normal(*shape, seed=n, dtype=dtype) for n, shape in enumerate(shapes)]
    arrays[3][0, :, :3] = -np.inf
    wide = [x.astype(np.float32) for x in arrays]
    model = tilewright.compile(model_of(attention, *arrays), **CPU)
    (expected,) = reference(model_of(attention, *wide))(*wide)
    assert_close(model(*arrays)[0], expected.astype(dtype), 1e-5 if dtype is np.float32 else 1e-2)
    assert len(model.program.launches) == 1 + (splits > 1)


def test_a_score_that_is_nan_spoils_its_row_alone():
    arrays = [normal(*shape, seed=n) for n, shape in enumerate([(1, 20, 8), (1, 150, 8), (1, 150, 16), (1, 20, 150)])]
    arrays[3][0, 4, 0], arrays[3][0, 9, 149], arrays[3][0, 11, 77] = np.nan, np.nan, np.inf
    (found,) = tilewright.compile(model_of(attention, *arrays), **CPU)(*arrays)
    np.testing.assert_array_equal(np.isnan(found[0]), np.isin(np.indices((20, 16))[0], [4, 9, 11]))


@pytest.mark.parametrize("seed", range(4))
def test_an_image_is_read_in_place_and_its_padding_as_zeros(seed, force):
    choose = random.Random(seed).choice
    force(choose, splits=choose([1, 2]))
    stride, dilation, channels = choose([1, 2]), choose([1, 3]), choose([32, 40, 128])

    def function(b, x):
        x = b.Conv(x, b.weight(channels, 20, 1, 1))
        return b.Conv(x, b.weight(24, channels, 3, 5), pads=[1, 4, 3, 2], strides=[stride] * 2, dilations=[dilation, 1])

    x = normal(2, 20, 9, 7)
    precision, tolerance = [("f32", None), ("bf16", 1e-2)][seed % 2]
    check(model_of(function, x), CPU, [x], precision=precision, tolerance=tolerance)


def test_large_weights_are_packed_a_few_panels_at_a_time():
    x = normal(3, 1100)
    check(model_of(lambda b, x: b.MatMul(x, b.weight(1100, 2001)), x), CPU, [x])


def test_shortened_convolutions_fuse_with_what_follows():
    def function(b, x):
        first, second = (b.Conv(x, b.weight(128, 64, 3, 3, scale=0.05), pads=[1] * 4, group=2) for _ in range(2))
        block = b.Relu(b.Add(first, b.Conv(x, b.weight(128, 128, 1, 1, scale=0.1))))
        return b.MaxPool(block, kernel_shape=[2, 2], strides=[2, 2]), b.Softmax(second, axis=1), b.ReduceMean(second)

    x = normal(1, 128, 11, 12)
    check(model_of(function, x), CPU, [x])


@pytest.mark.parametrize("sliced", [(0, 1), (2,)])
def test_attention_whose_heads_have_a_bounded_but_dynamic_width(sliced, where):
    b, lengths = Builder(), (30, 50, 50)
    inputs = [b.input(f"x{n}", [2, length, "width" if n in sliced else 8]) for n, length in enumerate(lengths)]
    proto = b.model(attention(b, *(b.Slice(x, [0], [24], [2]) for x in inputs), 0.0))
    calls = ([normal(2, x, width if n in sliced else 8, seed=n) for n, x in enumerate(lengths)] for width in (40, 7))
    check(proto, where, *calls)


@pytest.mark.parametrize("sizes", [(0, 5, 4, 4), (3, 0, 4, 4), (3, 5, 0, 4), (3, 5, 4, 0)])
def test_attention_with_an_empty_axis(sizes):
    rows, keys, depth, width = sizes
    arrays = normal(2, rows, depth), normal(2, keys, depth), normal(2, keys, width), normal(2, rows, keys)
    weights = np.exp(arrays[0] @ arrays[1].swapaxes(1, 2) + arrays[3])
    (found,) = tilewright.compile(model_of(attention, *arrays), **CPU)(*arrays)
    assert_close(found, weights / weights.sum(-1, keepdims=True) @ arrays[2])
