"""Every legal config must be right, not only those that the cost model likes today."""

import dataclasses
import random

import numpy as np
import pytest
from driver_lines import check_convolution, check_product, random_inputs
from support import check, model_of, normal

import tilewright


@pytest.mark.parametrize("seed", range(16))
def test_products_with_any_legal_config(seed, force, where):
    choose = random.Random(seed).choice
    force(choose, splits=choose([1, 1, 2, 5]))
    sizes = choose([1, 67, 200, 520]), choose([9, 136, 264, 301]), choose([24, 136, 203, 328])
    command = choose(["gemm", "gemmfp16", "gemmbfp16", "gemmbfp16"])
    sizes = [min(size, 136) for size in sizes] if command == "gemm" else sizes
    flags = {name: choose([0, 1]) for name in ("transpose_left", "transpose_right", "beta")}
    check_product(*sizes, command=command, batch=choose([1, 1, 2]), **flags, **where)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_with_any_legal_config(seed, force, where):
    choose = random.Random(seed).choice
    force(choose, splits=choose([1, 1, 2, 5]))
    groups = choose([1, 2])
    channels, filters = (groups * choose([48, 56, 64, 96]) for _ in range(2))
    axes = [
        (choose([5, 8]), 3, 1, choose([1, 1, 2]), 1),
        (choose([11, 16, 37]), 3, choose([0, 1]), choose([1, 1, 2]), 1),
    ]
    check_convolution(2, channels, filters, axes, groups=groups, directions=[1, 2, 4][seed % 3], **where)


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_cluster_shares_its_right_operand_over_several_tiles(transposed, force, gpu):
    force(lambda configs: next(x for x in configs if x.cluster == 2 and x.workgroup == (128, 128)))
    model = check_product(600, 264, 328, transpose_right=transposed, beta=1, **gpu)
    assert [kernel.cluster for kernel in model.program.kernels] == [2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stages": 40}, r"it stages 40 x \d+ \+ \d+ = \d+ bytes, and sm_90a has 232448"),
        ({"subgroup": (64, 24)}, r"cannot be cut into tiles of \(64, 24\)"),
        ({"workgroup": (256, 256), "subgroup": (128, 256)}, r"256 accumulators \+ \d+ exceed \d+ registers"),
        ({"reduction": 24}, "48 bytes must be a multiple of 32"),
    ],
)
def test_an_illegal_config_is_refused_with_the_arithmetic(change, message, force):
    force(lambda configs: dataclasses.replace(next(x for x in configs if x.workgroup == (128, 128)), **change))
    with pytest.raises(tilewright.Error, match=message):
        tilewright.compile("gemmbfp16 -m 512 -n 512 -k 512", target="sm_90a")


@pytest.mark.parametrize("seed", range(18))
def test_one_halo_serves_all_taps(seed, force, gpu):
    choose = random.Random(seed).choice
    direction, groups = [1, 2, 4][seed % 3], choose([1, 1, 2])
    force(
        lambda configs: choose([x for x in configs if x.patch]), splits=choose([2, 3] if direction == 4 else [1, 1, 2])
    )
    channels, filters = (groups * choose([16, 48, 56, 64, 96]) for _ in range(2))
    stride, dilation = choose([(1, 1), (1, 1), (1, 2), (2, 1)] if direction != 2 else [(1, 1), (1, 3)])
    taps = choose([(3, 3), (3, 3), (1, 3), (3, 1)])
    lengths = choose([8, 15, 16]) * stride, choose([15, 16, 24]) * stride
    axes = [(length, n, n // 2 * dilation, stride, dilation) for length, n in zip(lengths, taps, strict=True)]
    check_convolution(2, channels, filters, axes, groups=groups, directions=direction, **gpu)


def test_a_halo_does_not_spread_an_infinite_pixel_to_taps_that_miss_it(force, gpu):
    force(lambda configs: next(x for x in configs if x.patch), splits=2)
    model = tilewright.compile("convbfp16 -n 1 -c 64 -k 16 -H 11 -W 19 -p 1 -q 1 -F 4 -I NHWC -f NHWC -O NHWC", **gpu)
    inputs = random_inputs(model)
    inputs["input"][0, -1, -1, 7] = np.inf
    expected = np.ones((16, 3, 3, 64), bool)
    expected[:, 1:, 1:, 7] = False
    np.testing.assert_array_equal(np.isfinite(model(**inputs)[0].astype(np.float32)), expected)


@pytest.mark.parametrize("directions", [1, 4])
def test_a_cluster_may_start_past_the_last_pixel_of_a_lone_image(directions, force, gpu):
    def choose(configs):
        return next(
            x for x in configs if x.cluster == 2 and not x.patch and x.padding[0] == 1 and x.workgroup[0] == 128
        )

    force(choose)
    check_convolution(1, 64, 128, [(7, 3, 1, 1, 1), (11, 3, 1, 1, 1)], directions=directions, **gpu)


def test_a_last_band_of_tiles_may_be_narrower(force, gpu):
    force(lambda configs: next(x for x in configs if x.workgroup == (64, 16)))
    check_product(130, 16 * 17, 24, **gpu)


def test_the_rows_after_the_full_waves_can_be_a_kernel_of_their_own(force, gpu):
    force(lambda configs: dataclasses.replace(configs[0], head=256))
    assert len(check_product(300, 40, 520, beta=1, **gpu).program.launches) >= 2


def test_projections_of_one_input_are_one_launch(gpu):
    def function(b, x):
        query, key, value = (b.Add(b.MatMul(x, b.weight(64, 128)), b.weight(128)) for _ in range(3))
        return b.Concat(b.Softmax(query), b.Softmax(key), b.Softmax(value, axis=0), axis=0)

    x = normal(70, 64)
    model = check(model_of(function, x), gpu, [x], split="off")
    assert sum(bool(launch.kernel.tensor_maps) for launch in model.program.launches) == 1


@pytest.mark.parametrize("keeps_first", [False, True])
def test_the_two_products_of_a_gated_layer_are_one_launch(gpu, keeps_first):
    def function(b, x, gate, up):
        first = b.Gemm(x, up, transB=1)
        gated = b.Mul(b.Sigmoid(b.Gemm(x, gate, transB=1)), first)
        return (gated, first) if keeps_first else gated

    arrays = [
        normal(*shape, seed=n, dtype=np.float16) / 4 for n, shape in enumerate([(70, 136), (600, 136), (600, 136)])
    ]
    assert len(check(model_of(function, *arrays), gpu, arrays, tolerance=2e-3).program.launches) == 1
