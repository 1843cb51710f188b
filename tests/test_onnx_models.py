"""ONNX beyond single ops: functions, subgraphs, open inputs, narrow types, random numbers and the backend API."""

import contextlib
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx_support import parse
from support import assert_close, check, code_of, normal

import tilewright

CPU = {"target": "cpu"}
SUITES = Path(__file__).parent.parent / "suites"


@pytest.fixture(scope="module")
def nodes():
    return runpy.run_path(SUITES / "onnx_nodes.py")


def test_a_sample_of_the_node_tests(where, nodes):
    names = sorted(nodes["cases"]())[:: 29 if where == CPU else 67]
    results = {name: nodes["run_case"](name, **where) for name in names}
    assert {name: reason for name, (verdict, reason) in results.items() if verdict == "wrong"} == {}
    assert sum(verdict == "right" for verdict, _ in results.values()) >= 0.85 * len(names)


def test_functions_take_attributes_and_call_each_other():
    functions = """
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <first> (x) => (y) { t = local.Leak <slope: float = @first> (x)  y = local.Leak(t) }
    """
    graph = "g (float[n] x) => (y, z) { y = local.Twice <first = 0.25> (x)  z = local.Twice(x) }"
    assert [y.tolist() for y in tilewright.compile(parse(graph + functions), **CPU)([-8, 3])] == [[-1, 3], [-2, 3]]


def test_a_function_that_calls_itself_is_refused():
    text = """g (float[2] x) => (y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local": 1]> Again (x) => (y) { y = local.Again(x) }"""
    with pytest.raises(tilewright.Error, match="Again' calls itself"):
        tilewright.compile(parse(text), **CPU)


def test_unsupported_ops_are_found_in_subgraphs_and_functions():
    text = """g (bool c, float[2] x) => (y) {
        y = If(c) <then_branch = a () => (p) { p = Shine(x) }, else_branch = b () => (q) { q = local.Inner(x) }> }
        <domain: "local", opset_import: ["": 21]> Inner (x) => (y) { y = Wave(x) }"""
    with pytest.raises(tilewright.Error, match=r"Shine: node 'p' \(Shine\)\n  Wave: node 'y'"):
        tilewright.compile(parse(text), **CPU)
    assert not tilewright.onnx_backend.is_compatible(parse(text))


def test_greedy_decoding_in_a_loop_with_a_growing_state(where):
    text = """g (int64[n] prompt, int64 most) => (tokens, scores) {
        tokens, scores = Loop(most, yes, prompt) <body = b (int64 i, bool c, int64[?] seen) => (more, longer, best) {
            rows = Gather(table, seen)
            logits = ReduceSum <keepdims = 0> (rows, first)
            next = ArgMax(logits)
            best = ReduceMax <keepdims = 0> (logits)
            longer = Concat <axis = 0> (seen, next)
            is_end = Equal(next, first)
            more = Not(is_end) }> }"""
    proto = parse(text, table=normal(9, 9) - 3 * np.eye(9, dtype=np.float32), first=[0], yes=True)
    check(proto, where, *([np.int64(prompt), np.array(most)] for prompt, most in [([3], 12), ([1, 2, 5], 3), ([4], 1)]))


def test_a_loop_updates_its_state_in_place(where):
    text = """g (float[n, 3] x, int64 count) => (y) {
        y = Loop(count, "", x) <body = step (int64 i, bool going, float[?, 3] old) => (going, new) {
            at = Reshape(i, point)
            sum = ReduceSum(old, first)
            new = ScatterND(old, at, sum) }> }"""
    check(parse(text, point=[1, 1], first=[0]), where, [normal(5, 3), np.array(4)], [normal(2, 3), np.array(0)])


def test_a_branch_on_a_size_may_change_the_rank(where):
    text = """g (float[n, 3] x) => (y) {
        rows = Shape <end = 1> (x)
        is_single = Equal(rows, one)
        y = If(is_single) <then_branch = a () => (p) { p = Squeeze(x, first) },
                           else_branch = b () => (q) { q = Neg(x) }> }"""
    model = check(parse(text, one=[1], first=[0]), where, [normal(4, 3)], [normal(1, 3)], [normal(0, 3)])
    assert model.program.segments == (model.program,)


def test_axes_that_are_inputs_are_specialised_once_each(monkeypatch):
    model, x = (
        tilewright.compile(
            parse("g (float[n, 3] x, int64[?] axes) => (y) { y = ReduceSum <keepdims = 0> (x, axes) }"), **CPU
        ),
        normal(4, 3),
    )
    for axes in [0], [1], [0, 1]:
        assert_close(model(x, axes)[0], x.sum(tuple(axes)))
    with pytest.raises(tilewright.Error, match="axis 2 is out of range"):
        model(x, [2])
    monkeypatch.delattr(tilewright.api, "compile_graph")
    assert_close(model(axes=[1], x=x[:2])["y"], x[:2].sum(1))


def test_a_loop_over_a_sequence_is_written_out_for_each_length():
    """As PyTorch exports `repeat_interleave`."""
    text = """g (float[n] x, int64[n] repeats) => (y) {
        values = SplitToSequence(x)  counts = SplitToSequence(repeats)  count = Size(x)  none = SequenceEmpty()
        all = Loop(count, "", none) <body = b (int64 i, bool c, seq(float[]) before) => (c, after) {
            value = SequenceAt(values, i)  times = SequenceAt(counts, i)
            run = Expand(value, times)
            after = SequenceInsert(before, run) }>
        y = ConcatFromSequence <axis = 0> (all) }"""
    model = tilewright.compile(parse(text), **CPU)
    for repeats in [2, 0, 3], [1, 4, 1], [2]:
        assert_close(model(x := normal(len(repeats)), repeats)[0], x.repeat(repeats))


def test_sequences_optionals_and_open_ranks():
    text = """g (seq(float[]) s, float[] x, optional(float[2]) o) => (t, has, same) {
        t = SequenceInsert(s, x)  has = OptionalHasElement(o)  same = Identity(o) }"""
    model, pair = tilewright.compile(parse(text), **CPU), normal(2)
    outputs = model([normal(3), pair], normal(2, 2), None)
    assert [y.shape for y in outputs["t"]] == [(3,), (2,), (2, 2)]
    assert (outputs["has"], outputs["same"]) == (False, None)
    tensors, has, same = model([], 1.5, pair)
    assert (tensors, has, same.tolist()) == ([1.5], True, pair.tolist())
    for inputs, problem in [((pair, pair, None), "pass a list"), (([], None, None), "'x': it is not optional")]:
        with pytest.raises(tilewright.Error, match=problem):
            model(*inputs)


@pytest.mark.parametrize(
    "name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
)
def test_every_half_converts_to_a_narrow_float_and_back(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    text = f"""g (float16[n] x) => (y, z) {{
        y = Cast <to = {code_of(dtype)}, saturate = 0> (x)  t = Transpose(y)  z = Cast <to = 1> (t) }}"""
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    y, z = tilewright.compile(parse(text, 24), **CPU)(x)
    assert y.dtype == dtype
    with np.errstate(all="ignore"):
        for found in y.astype(np.float32), z:
            np.testing.assert_array_equal(found, x.astype(np.float32).astype(dtype).astype(np.float32))


def test_random_numbers_differ_by_call_node_and_iteration_and_repeat_by_seed(where):
    text = """g (float[n] x) => (seeded, first, second, rows, kept) {
        seeded = RandomNormalLike <seed = 3.0, mean = 2.0, scale = 0.5> (x)
        first = RandomUniformLike <low = -1.0> (x)
        second = RandomUniformLike <low = -1.0> (x)
        rows = Loop(two, "") <body = b (int64 i, bool c) => (c, row) { row = RandomUniform <shape = [9]> () }>
        kept = Dropout(x, ratio, yes) }"""
    proto, x = parse(text, two=2, ratio=np.float32(0.75), yes=True), np.ones(4000, np.float32)
    model = tilewright.compile(proto, **where)
    (seeded, first, second, rows, kept), later, again = model(x), model(x), tilewright.compile(proto, **where)(x)
    np.testing.assert_allclose([seeded.mean(), seeded.std(), first.mean(), first.min()], [2, 0.5, 0, -1], atol=0.07)
    assert set(kept) == {0, 4}
    assert abs(np.mean(kept == 0) - 0.75) < 0.05
    assert np.array_equal(seeded, again[0])
    for pair in (seeded, later[0]), (first, second), (first, again[1]), rows:
        assert np.mean(np.equal(*pair)) < 0.5


def test_a_call_that_starts_again_draws_the_same_numbers():
    text = """g (float[3] x) => (drawn, sum) {
        drawn = Bernoulli <seed = 1.0> (x)  places = NonZero(drawn)  sum = Add(places, three) }"""
    model, counts = tilewright.compile(parse(text, three=[0, 0, 0]), **CPU), set()
    for _ in range(40):
        with contextlib.suppress(tilewright.Error):  # two places do not broadcast
            drawn, places = model([1, 0.5, 0.5])
            assert places.tolist() == [np.resize(np.flatnonzero(drawn), 3).tolist()]
            counts.add(drawn.sum())
    assert counts == {1, 3}


def test_multinomial_follows_the_probabilities():
    text = "g (float[1, 3] x) => (y) { y = Multinomial <sample_size = 9000, seed = 1.0> (x) }"
    (draws,) = tilewright.compile(parse(text), **CPU)([[0, -np.inf, np.log(3)]])
    np.testing.assert_allclose(np.bincount(draws[0]) / 9000, [0.25, 0, 0.75], atol=0.02)


def test_an_option_of_a_fused_op_is_never_ignored():
    text = "g (float[2, 2, 2] x) => (y) { y = com.microsoft.FusedMatMul <transBatchA = 1> (x, x) }"
    with pytest.raises(tilewright.Error, match="attribute 'transBatchA' is not supported"):
        tilewright.compile(parse(text), **CPU)


def test_the_backend_interface():
    backend, x = tilewright.onnx_backend, normal(3)
    proto = parse("g (float[n] x) => (y) { y = Neg(x) }")
    assert (backend.supports_device("CPU"), backend.supports_device("TPU"), backend.is_compatible(proto)) == (1, 0, 1)
    prepared = backend.prepare(proto, "CPU", rtol=1e-3)
    for outputs in prepared.run([x]), prepared.run({"x": x}), prepared.run(x), backend.run_model(proto, [x]):
        assert_close(outputs["y"], -x)
    assert_close(backend.run_node(helper.make_node("Clip", ["x", "", "top"], ["y"]), [x, x[0]])[0], x.clip(max=x[0]))
    with pytest.raises(tilewright.Error, match="CPU or CUDA"):
        backend.prepare(proto, "TPU")


@pytest.mark.parametrize("name", ["gqa_causal_nonpad_decode_fp16", "causal_padded_kv_bf16"])
def test_fused_attention_with_as_many_keys_as_depth_or_a_row_without_keys(gpu, nodes, name):
    assert nodes["run_case"](f"test_attention_4d_{name}", **gpu) == ("right", "")


def test_attention_stores_no_scores_after_a_cut(gpu):
    text = """g (float16[1, 2, n, 32] x, int64[1] length) => (y) {
        doubled = Add(x, x)
        kept = Slice(doubled, zero, length, two)
        y = Attention(kept, kept, kept) }"""
    model = check(
        parse(text, 23, zero=[0], two=[2]), gpu, [normal(1, 2, 9, 32, dtype=np.float16), np.int64([7])], tolerance=4e-3
    )
    assert all(len(monomial) <= 1 for x in model.program.segments[-1].slot_bytes for monomial, _ in x.terms)
