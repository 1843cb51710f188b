import os
import random

import numpy as np
import pytest
from driver_lines import check_convolution, random_inputs

import tilewright

SEEDS = int(os.environ.get("CONVOLUTION_SEEDS", 24))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_convolutions_match_float64_in_all_directions(seed, where):
    choose = random.Random(seed).choice
    rank, groups = choose([1, 2, 2, 2, 3]), choose([1, 1, 1, 2, 3])
    channels, filters = (groups * choose([1, 3, 8, 16, 24, 35, 64, 67]) for _ in range(2))
    axes = []
    for _ in range(rank):
        taps, stride, dilation = choose([1, 2, 3, 3][: 5 - rank]), choose([1, 1, 2, 3]), choose([1, 1, 2])
        padding = choose(range(taps + 1))
        least = max(1, dilation * (taps - 1) + 1 - 2 * padding)
        axes.append((least + choose(range({1: 90, 2: 11, 3: 4}[rank])), taps, padding, stride, dilation))
    manner = {"command": choose(["conv", "convfp16", "convbfp16", "convbfp16"]), "channels_last": choose([1, 1, 0])}
    check_convolution(choose([1, 2, 3]), channels, filters, axes, groups=groups, **manner, **where)


@pytest.mark.parametrize("channels_last", [True, False])
def test_depthwise(channels_last, where):
    check_convolution(2, 24, 24, [(9, 3, 1, 2, 1), (10, 3, 1, 1, 1)], groups=24, channels_last=channels_last, **where)


@pytest.mark.parametrize(
    ("channels", "filters", "groups"), [(64, 64, 1), (112, 112, 2), (3, 64, 1), (35, 67, 1), (96, 48, 1)]
)
def test_the_copy_engine_serves_awkward_channel_counts(channels, filters, groups, gpu):
    axes = [(9, 3, 1, 1, 1), (20, 3, 1, 2, 1)]
    model = check_convolution(2, channels, filters, axes, groups=groups, directions=4, **gpu)
    assert max(len(kernel.tensor_maps) for kernel in model.program.kernels) >= 2


def test_phases_that_are_contiguous_in_the_filter_are_copied_whole(where):
    check_convolution(1, 8, 8, [(6, 2, 0, 2, 1)] * 2, channels_last=False, **where)


def test_an_infinite_gradient_reaches_only_the_pixels_under_its_window(where):
    layouts = "-I NHWC -f NHWC -O NHWC"
    model = tilewright.compile(f"convbfp16 -n 1 -c 16 -k 16 -H 9 -W 9 -u 2 -v 2 -p 1 -q 1 -F 2 {layouts}", **where)
    inputs = random_inputs(model)
    inputs["output_gradient"][0, 2, 3, 5] = np.inf
    expected = np.ones((1, 9, 9, 16), bool)
    expected[0, 3:6, 5:8] = False
    np.testing.assert_array_equal(np.isfinite(model(**inputs)[0].astype(np.float32)), expected)


def test_a_nan_stays_in_its_group(where):
    layouts = "-I NHWC -f NHWC -O NHWC"
    model = tilewright.compile(f"convbfp16 -n 2 -c 112 -k 32 -g 2 -H 5 -W 6 -p 1 -q 1 -F 1 {layouts}", **where)
    inputs = random_inputs(model)
    inputs["input"][..., 56] = np.nan
    is_nan = np.isnan(model(**inputs)[0].astype(np.float32))
    assert is_nan[..., 16:].all()
    assert not is_nan[..., :16].any()
