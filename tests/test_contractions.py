"""Every legal config must be right, not only those that the cost model likes today."""

import dataclasses
import random

import pytest
from driver_lines import check_convolution, check_product

import tilewright
from tilewright import devices, pipeline
from tilewright.config import selection
from tilewright.config.contraction_search import candidates


@pytest.fixture
def force(monkeypatch):
    """Compiles contractions with the config that `choose` picks from the legal ones, on a chip of four units."""

    def install(choose, splits=1):
        def select(dispatch, target, split):
            if not dispatch.contraction:
                return selection.select_variants(dispatch, target, split)
            config = choose([schedule.config for schedule in candidates(dispatch, target, splits > 1)])
            return [selection.Variant(dataclasses.replace(config, splits=splits))]

        def resolve(*names, resolve=devices.resolve):
            target, device = resolve(*names)
            return dataclasses.replace(target, units=4), device

        monkeypatch.setattr(pipeline, "select_variants", select)
        monkeypatch.setattr(devices, "resolve", resolve)

    return install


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
        ({"stages": 40}, r"it stages \d+ bytes, and sm_90a has 232448"),
        ({"subgroup": (64, 24)}, r"cannot be cut into tiles of \(64, 24\)"),
        ({"workgroup": (256, 256), "subgroup": (128, 256)}, r"256 accumulators \+ \d+ exceed \d+ registers"),
        ({"reduction": 24}, "48 bytes must be a multiple of 32"),
    ],
)
def test_an_illegal_config_is_refused_with_the_arithmetic(change, message, force):
    force(lambda configs: dataclasses.replace(next(x for x in configs if x.workgroup == (128, 128)), **change))
    with pytest.raises(tilewright.Error, match=message):
        tilewright.compile("gemmbfp16 -m 512 -n 512 -k 512", target="sm_90a")
