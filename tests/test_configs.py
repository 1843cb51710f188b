"""Configs that users give, in Python or in the tuning file, and the keys that they go by."""

import dataclasses
import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from driver_lines import check_product
from random_configs import SOURCES, check_seed
from support import Builder, check, model_of, normal

import tilewright
from tilewright.config.alternatives import config_problem
from tilewright.config.lowering import LoweringConfig
from tilewright.dispatch.ir import Bundle
from tilewright.tuning.file import Entry, Measured, write_entry

FIXTURE = Path(__file__).parent / "fixtures" / "tuning-format-1.toml"
PRODUCT = "gemmbfp16 -m 512 -n 512 -k 512"
LAYOUTS = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
DEPTHWISE = f"conv -n 2 -c 16 -H 6 -W 12 -k 16 -g 16 -y 3 -x 3 -p 1 -q 1 -F 1 {LAYOUTS}"
SOFTMAX = model_of(lambda b, x: b.Softmax(x), normal(4, 8), dynamic=True)
HOPPER = {"target": "sm_90a", "device": "sim"}


def first(source, **options):
    return tilewright.explain(source, **options).dispatches[0]


def test_keys_are_those_of_format_1():
    """If this fails, users' files no longer find their dispatches. Mend the keys, and not the fixture."""
    convolution = f"convbfp16 -n 8 -c 64 -H 16 -W 16 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1 {LAYOUTS}"
    tuned = first(PRODUCT, **HOPPER, tuning_file=FIXTURE)
    given = first(convolution, target="sm_80", device="sim", tuning_file=FIXTURE)
    assert (tuned.config_origin, tuned.config.stages) == ("tuned", 3)
    assert (given.config_origin, given.splits, given.swizzles) == (
        "given",
        2,
        ["xor_shuffle<64, 8>", "xor_shuffle<32, 8>"],
    )
    assert given.bank_conflicts > 0
    assert (
        first("gemm -m 96 -n 128 -k 256", target="cpu-avx2", device="sim").key == "contraction_f32_96x128x256_864d2962"
    )


def test_a_key_depends_on_the_problem_and_not_on_names():
    def key(size, activation="Relu", transposed=0):
        b = Builder()
        product = b.Gemm(b.input(size * 2, [size, 32]), b.input("w", [32, 32]), transB=transposed)
        return first(b.model(b.node(activation, product, name=size * 3)), **HOPPER).key

    assert key("batch") == key("z") == key("z", "Tanh") != key("z", transposed=1)


def test_a_given_config_is_used_and_right(where):
    usual = first("gemmbfp16 -m 136 -n 72 -k 200 -v 1", **where)
    config = dataclasses.replace(usual.config, splits=3)
    model = check_product(136, 72, 200, configs={usual.key: config}, **where)
    assert len(model.program.launches) == 2
    assert first("gemmbfp16 -m 136 -n 72 -k 200 -v 1", configs={usual.key: config}, **where).config == config


def test_a_range_of_results_cuts_into_the_variants(gpu):
    options = {**gpu, "tuning_file": FIXTURE}
    check(SOFTMAX, options, [normal(3, 5)], [normal(32, 128)], [normal(17, 241)])
    origins = [
        first(SOFTMAX, at=dict(zip(tilewright.explain(SOFTMAX, **gpu).sizes, x, strict=True)), **options)
        for x in ((32, 128), (17, 241))
    ]
    assert [(x.results, x.config_origin) for x in origins] == [(4096, "given"), (4097, "heuristics")]
    assert all(sum(kernel.runs for kernel in x.kernels) == 1 for x in origins)


def test_python_wins_over_the_file_and_a_person_over_the_tuner(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNING", str(path := shutil.copy(FIXTURE, tmp_path)))
    tuned = first(PRODUCT, **HOPPER)
    assert first(PRODUCT, **HOPPER, split="off").config_origin == "heuristics"
    own = Entry(tuned.key, "sm_90a", dataclasses.replace(tuned.config, stages=5))
    Path(path).write_text(FIXTURE.read_text().replace("[[dispatch]]", f"{own}\n[[dispatch]]", 1))
    assert (tuned.config.stages, first(PRODUCT, **HOPPER).config.stages) == (3, 5)
    assert first(PRODUCT, **HOPPER, configs={tuned.key: dataclasses.replace(own.config, stages=6)}).config.stages == 6


def test_a_given_config_leaves_its_bundle():
    model = model_of(lambda b, x, y: [b.Softmax(x), b.ReduceSum(y, [1])], normal(64, 300), normal(64, 200))
    (bundle,) = tilewright.explain(model, **HOPPER).dispatches
    apart = tilewright.explain(model, **HOPPER, configs={bundle.key: bundle.config}).dispatches
    assert [(x.key, x.config_origin) for x in apart] == [(bundle.key, "given"), (*bundle.bundled_keys, "heuristics")]


@pytest.mark.parametrize(
    ("source", "target", "changes", "message"),
    [
        (PRODUCT, "sm_90a", {"stages": 40}, r"it stages 40 x 32768 \+ \d+ = \d+ bytes, and sm_90a has 232448"),
        (PRODUCT, "sm_90a", {"workgroup": (100, 32)}, r"a tile of \(100, 32\) cannot be cut into tiles of \(64, 32\)"),
        (PRODUCT, "sm_90a", {"head": 512}, "must be less than the 512 outermost rows"),
        (PRODUCT, "sm_80", {"thread": (2, 2)}, "fix the thread tile"),
        (PRODUCT, "cpu-avx2", {"workgroup": (48, 32), "subgroup": (12, 32)}, "needs 53 vector registers, of 16"),
        (PRODUCT, "cpu-avx2", {"halo_stages": 2}, "no use for halo_stages"),
        (DEPTHWISE, "sm_90a", {"jam": (5, 3)}, "can be jammed only by"),
        (SOFTMAX, "sm_90a", {"splits": 2}, "can be split"),
        (SOFTMAX, "sm_90a", {"stages": 0}, "at least 1"),
    ],
)
def test_an_illegal_config_is_refused_with_a_legal_neighbour(source, target, changes, message):
    usual = first(source, target=target, device="sim")
    config = dataclasses.replace(usual.config, **changes)
    with pytest.raises(tilewright.Error, match=f"{usual.key} cannot be used on {target}: .*{message}") as refusal:
        tilewright.compile(source, target=target, device="sim", configs={usual.key: config})
    advice = tomllib.loads(f"x = {{{re.search('A legal neighbour has (.*)', str(refusal.value))[1]}}}")["x"]
    assert len(advice) <= len(changes)
    neighbour = LoweringConfig.of(vars(config) | advice)
    assert first(source, target=target, device="sim", configs={usual.key: neighbour}).config == neighbour


def test_a_tuned_config_that_no_longer_fits_is_passed_over_but_an_edited_one_is_refused(tmp_path):
    usual, path = first(PRODUCT, **HOPPER), tmp_path / "tuning.toml"
    write_entry(
        path,
        Entry(usual.key, "sm_90a", dataclasses.replace(usual.config, stages=40), measured=Measured(132, 1, 2, 3, 0)),
    )
    with pytest.warns(UserWarning, match="entry 1: .* it stages 40 x"):
        assert first(PRODUCT, **HOPPER, tuning_file=path).config == usual.config
    path.write_text(path.read_text().replace("stages = 40", "stages = 41"))
    with pytest.raises(tilewright.Error, match=r"entry 1: .* it stages 41 x .* neighbour has stages = "):
        first(PRODUCT, **HOPPER, tuning_file=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": {"output": None}}, "'output' is not the key of a dispatch"),
        ({"configs": {"sweep_f32_1_00000000": {}}}, "pass a tilewright.LoweringConfig"),
        ({"configs": {"sweep_f32_1_00000000": LoweringConfig((1, 1), 1.5, (1, 1), (1, 1))}}, "reduction has 1.5"),
        ({"configs": {"sweep_f32_1_00000000": LoweringConfig([1, 1], np.int8(1), (1, 1), (1, 1))}}, "no dispatch has"),
        ({"tuning_file": "/no/such.toml"}, "there is no tuning file"),
        ({"tune": "yes"}, "use True, or a number of seconds"),
        ({"tune_at": {"n": 1}}, "no use without tune=True"),
        ({"tune": True}, "the simulator says nothing about time"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tilewright.Error, match=message):
        tilewright.compile(SOFTMAX, **HOPPER, **options)


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_the_rules_for_given_configs_allow_what_the_heuristics_choose(target):
    for source in [SOFTMAX, *SOURCES[6:]]:
        explanation = tilewright.explain(source, target=target, device="sim")
        (linked,) = explanation.recording.programs
        for parts in linked.parts.values():
            whole, usual = parts[0].lowering.whole, parts[0].lowering.variant.config
            configs = [] if isinstance(whole, Bundle) else [part.lowering.variant.config for part in parts]
            assert not any(config_problem(whole, linked.target, config, usual) for config in configs)


def test_random_configs_are_refused_or_right():
    assert sum(check_seed(seed, "cpu") for seed in range(40)) >= 5
