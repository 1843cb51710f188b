"""GPUs without a copy engine: NVIDIA's before Hopper, and AMD's."""

import dataclasses
import random

import numpy as np
import pytest
from driver_lines import check_product
from mutation import mutate_kernels
from support import check, model_of, normal

import tilewright
from tilewright.simulator.memory import SimulationError
from tilewright.targets import TARGETS
from tilewright.targets.nvidia import NVIDIA_GPUS, card_problem
from tilewright.thread import ir


@pytest.mark.parametrize("seed", range(2))
def test_products_with_any_legal_config(seed, force, lockstep_gpu):
    choose = random.Random(f"{seed} {lockstep_gpu['target']}").choice
    force(choose, splits=choose([1, 1, 3]))
    sizes = choose([17, 72]), choose([9, 40]), choose([136, 203])
    flags = {name: choose([0, 1]) for name in ("transpose_left", "transpose_right", "beta")}
    check_product(*sizes, command=["gemmbfp16", "gemmfp16"][seed], **flags, **lockstep_gpu)


def test_attention_over_transposed_operands_reads_nothing_past_its_keys(lockstep_gpu):
    def attend(b, query, key, value, bias):
        key, value = (b.Slice(x, [0], [45], [2]) for x in (key, value))
        scores = b.Add(b.MatMul(b.Transpose(query, perm=[0, 2, 1]), key), bias)
        return b.MatMul(b.Softmax(scores), b.Transpose(value, perm=[0, 2, 1]))

    query, key, value = (normal(2, 20, n, seed=seed, dtype=np.float16) / 2 for seed, n in enumerate([24, 48, 48]))
    key[..., 45:] = value[..., 45:] = np.nan
    arrays = query, key, value, normal(2, 1, 45, dtype=np.float16)
    model = check(model_of(attend, *arrays), lockstep_gpu, arrays, tolerance=4e-3, split="off")
    assert len(model.program.launches) == 1


def test_a_last_vector_of_columns_stays_within_its_buffer():
    """Rows of 35 are copied to rows of 48, and then read in whole vectors."""
    model = check_product(16, 35, 136, transpose_right=0, split="off", target="sm_80", device="sim")
    calls = (x for x in ir.operations(model.program.kernels[-1].code.body) if isinstance(x, ir.Intrinsic))
    copies = {x.operands[1].buffer: x.attributes["size"] for x in calls if x.name == "async_copy"}
    assert list(copies.values()) == [16, 16]


@pytest.mark.parametrize("name", ["async_wait", "async_commit", "workgroup_barrier"])
def test_the_simulator_catches_dropped_synchronisation(name):
    left, right = normal(32, 256, dtype=np.float16), normal(256, 32, dtype=np.float16)
    proto = model_of(lambda b, x, y: b.MatMul(x, y), left, right)
    model = check(proto, {"target": "sm_80", "device": "sim"}, [left, right], split="off")
    mutate_kernels(model, lambda x: None if isinstance(x, ir.Intrinsic) and x.name == name else x)
    with pytest.raises(SimulationError, match="race"):
        model(left, right)


@pytest.mark.parametrize("target", ["sm_80", "gfx950"])
@pytest.mark.parametrize("shuffles", [((8, 8), (128, 8)), ((64, 16), (32, 8))])
def test_a_config_may_set_the_swizzles(force, target, shuffles):
    force(lambda configs: dataclasses.replace(next(x for x in configs if x.workgroup == (32, 32)), shuffles=shuffles))
    check_product(40, 24, 72, target=target, device="sim")


@pytest.mark.parametrize(
    ("target", "widths", "message"),
    [
        ("gfx950", (48, 8), r"must have 2\^n pieces"),
        ("gfx950", (64, 4), "a multiple of 8 elements"),
        ("gfx950", (64, 0), "a multiple of 8 elements"),
        ("sm_80", (1 << 20, 8), "cannot be cut into rows"),
        ("sm_90a", (64, 8), "fix the swizzles"),
    ],
)
def test_an_illegal_swizzle_is_refused(force, target, widths, message):
    force(lambda configs: dataclasses.replace(configs[0], shuffles=(widths, widths)))
    with pytest.raises(tilewright.Error, match=message):
        tilewright.compile("gemmbfp16 -m 64 -n 64 -k 64", target=target, device="sim")


@pytest.mark.parametrize(
    ("capability", "shared_kibibytes", "expected"),
    [
        ((7, 5), 64, None),
        ((8, 0), 164, "sm_80"),
        ((8, 6), 100, "sm_86"),
        ((8, 7), 164, "sm_80"),
        ((8, 9), 100, "sm_89"),
        ((9, 0), 228, "sm_90a"),
        ((10, 0), 228, "sm_80"),
        ((12, 0), 100, "sm_89"),
    ],
)
def test_each_card_gets_a_target_that_it_can_run(capability, shared_kibibytes, expected):
    usable = (x.name for x in NVIDIA_GPUS if not card_problem(x, capability, shared_kibibytes << 10))
    assert next(usable, None) == expected


def test_a_hopper_runs_older_code():
    assert card_problem(TARGETS["sm_80"], (9, 0), 228 << 10) is None
