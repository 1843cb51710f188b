"""Dispatches with several results, reductions that read their input once, and outputs that overwrite inputs."""

import dataclasses
import random

import numpy as np
import pytest
from graphs import check, compiled, graph_of
from ml_dtypes import bfloat16
from support import assert_all_close, integers, normal

from tilewright.api import build_model
from tilewright.config import sweep
from tilewright.dtypes import DType
from tilewright.graph.interpreter import interpret
from tilewright.graph.ir import Graph, Input, compute
from tilewright.graph.ops import contractions, convolutions, reductions, scans, scatters, views
from tilewright.graph.ops.elementwise import arithmetic, cast, relu, sigmoid
from tilewright.graph.ops.windows import Window
from tilewright.graph.scalar import Scalar, apply, index_value, literal, select
from tilewright.indexing.expression import ONE, ZERO, as_index
from tilewright.pipeline import Options
from tilewright.runtime.arrays import aligned_copy
from tilewright.targets import SM_90A
from tilewright.thread import ir as thread

SIMULATOR = {"target": "sm_90a", "device": "sim"}


def add(x, y):
    return arithmetic(Scalar.__add__, x, y)


def multiply(x, y):
    return arithmetic(Scalar.__mul__, x, y)


def total(x, *axes):
    return reductions.reduce("add", x, axes, keep_axes=True)


def _residual_norm(x, r, w):
    return [y := add(x, r), *reductions.layer_norm(y, [1], w, None, 1e-5)]


def _gradient_sums(x, r, w):
    return [y := arithmetic(relu, add(x, r)), multiply(total(multiply(y, x), 0), w), total(y, 0)]


def _product_and_activation(x, r, w):
    return [y := contractions.matmul(x, views.transpose(r, [1, 0])), arithmetic(sigmoid, y)]


def _view_of_a_shared_value(x, r, w):
    return [views.transpose(y := arithmetic(sigmoid, views.transpose(x, [1, 0])), [1, 0]), total(y, 0)]


def _unrelated_tiny_ops(x, r, w):
    return [multiply(x, x), arithmetic(sigmoid, r)]


@pytest.mark.parametrize(
    "function", [_residual_norm, _gradient_sums, _product_and_activation, _view_of_a_shared_value, _unrelated_tiny_ops]
)
def test_one_launch_stores_them_all(where, function):
    model = check(where, function, normal(40, 64), normal(40, 64, seed=1), normal(64), split="off")
    assert len(model.program.launches) == 1


def test_the_parts_of_a_concatenation_are_stored_in_place(where):
    def function(x, w):
        return views.concatenate(
            [contractions.matmul(x, w), reductions.softmax(x, [1]), arithmetic(relu, contractions.matmul(w, w))], 1
        )

    assert not check(where, function, normal(72, 72), normal(72, 72, seed=1), split="off").program.slot_bytes


def test_several_reductions_and_their_operand_split_together(where):
    model = check(where, _gradient_sums, normal(700, 24), normal(700, 24, seed=1), normal(24), split=3)
    assert len(model.program.launches) == 2


def test_a_cheap_value_with_several_readers_is_not_stored(where):
    def function(x):
        return [total(wide := cast(x, DType.FLOAT32), 0), total(wide, 1)]

    assert not check(where, function, normal(300, 256, dtype=bfloat16), split="off").program.slot_bytes


@pytest.mark.parametrize("function", [_residual_norm, lambda x, r, w: reductions.softmax(add(x, r), [1])])
@pytest.mark.parametrize("rows", [3, 140])
def test_a_row_that_fits_is_loaded_once(function, rows):
    model = check(SIMULATOR, function, normal(rows, 768), normal(rows, 768, seed=1), normal(768))
    (kernel,) = (x.code for x in model.program.kernels)
    operations = list(thread.operations(kernel.body))
    loads = [(x.buffer, x.offset) for x in operations if isinstance(x, thread.Load) and x.buffer in kernel.parameters]
    assert len(loads) == len(set(loads))
    assert not any(isinstance(x, thread.For) for x in operations)


@pytest.mark.parametrize(("shape", "axes"), [((3000, 8), [0]), ((2, 3000), [1]), ((2, 1100, 4, 3), [1, 3])])
@pytest.mark.parametrize("split", ["off", 3])
def test_one_pass_keeps_a_small_spread_beside_a_large_mean(where, shape, axes, split):
    x = normal(*shape) + np.float32(1e4)
    x.reshape(-1)[0] += 50
    expected = [f(x, tuple(axes), np.float64, keepdims=True).astype(np.float32) for f in (np.var, np.mean)]
    model = check(
        where, lambda x: reductions.variance_and_mean(x, axes, 0), x, expected=expected, split=split, tolerance=2e-4
    )
    assert len(model.program.launches) == (1 if split == "off" else 2)


def test_one_pass_puts_infinities_where_two_would(where):
    x = normal(3, 2000)
    x[0, 0] = x[1, 777] = np.inf
    with np.errstate(invalid="ignore"):
        expected = [x.var(1, keepdims=True), x.mean(1, keepdims=True)]
    check(where, lambda x: reductions.variance_and_mean(x, [1], 0), x, expected=expected)


@pytest.mark.parametrize("logarithm", [False, True])
def test_a_long_softmax_takes_extremes(where, logarithm):
    x = normal(5, 16_500) * 4
    x[1, :9000], x[2], x[3, 5], x[4, 77] = -np.inf, -np.inf, np.inf, 45
    with np.errstate(all="ignore"):
        shifted = x.astype(np.float64) - x.max(1, keepdims=True)
        logs = shifted - np.log1p(np.where(shifted == 0, 0, np.exp(shifted)).sum(1, keepdims=True))
    expected = (logs if logarithm else np.exp(logs)).astype(np.float32)
    model = check(where, lambda x: reductions.softmax(x, [1], logarithm), x, expected=[expected])
    assert model(x)[0][4, 77] == pytest.approx(expected[4, 77], rel=1e-4, abs=0)


def test_a_loss_stores_neither_its_logarithms_nor_its_one_hot_gradient(where):
    def function(x, targets):
        loss = views.take_along(reductions.softmax(x, [1], logarithm=True), targets, 1, "take")
        zeros = views.full(x.shape, literal(0, x.dtype))
        return loss, add(scatters.put_along(None, zeros, targets, loss, 1, "put"), x)

    program = check(where, function, normal(16, 5000), integers(0, 5000, 16, 1)).program
    assert sum(size.constant for size in program.slot_bytes) < 1000


def test_a_spelled_out_sum_of_exponentials_takes_one_pass(where):
    def function(x):
        top = reductions.reduce("maximum", x, [1], keep_axes=True)
        return [top, total(arithmetic(lambda value, top: apply("exp", value - top), x, top), 1)]

    x = normal(3, 270_000 if where["target"] == "cpu" else 17_000)
    x[1], x[2, :9000] = -np.inf, -np.inf
    assert len(check(where, function, x, split=2).program.launches) == 2


def test_a_long_row_is_stashed_up_to_its_last_whole_turn(monkeypatch):
    monkeypatch.setattr(sweep, "_CACHED_BYTES", 0)
    model = check(SIMULATOR, lambda x: reductions.softmax(x, [1]), normal(2, 40_003, dtype=bfloat16))
    assert model.program.kernels[0].staged_bytes >= 2 * 32_768


@pytest.mark.parametrize("shape", [(2, 72, 40), (3, 33, 35)])
def test_a_transposition_by_rectangles(where, shape):
    check(where, lambda x, y: add(views.transpose(x, [0, 2, 1]), y), normal(*shape), normal(shape[2], 1))


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2)])
def test_a_depthwise_filter_by_rectangles(taps, stride):
    def function(x, weights):
        window = Window(ONE * taps, stride, 1, ONE * (taps // 2), ONE * (taps // 2))
        result = convolutions.convolution(views.transpose(x, [0, 3, 1, 2]), weights, None, [window] * 2, 16)
        return views.transpose(result, [0, 2, 3, 1])

    arrays = normal(12, 12 * stride, 8 * stride, 16, dtype=bfloat16), normal(16, 1, taps, taps, dtype=bfloat16)
    graph, small = graph_of(function, *arrays), dataclasses.replace(SM_90A, units=1)
    model = build_model(lambda _: graph, Options(small, simulated=True), "sim")
    assert model.program.kernels[-1].threads == 128
    assert_all_close(model(*arrays), interpret(graph, arrays))


@pytest.mark.parametrize("shape", [(2, 1500, 72), (1, 1100, 168), (1, 2100, 64)])
def test_long_columns_of_16_bit_rows(gpu, shape):
    check(gpu, lambda x: [y := arithmetic(relu, x), total(cast(y, DType.FLOAT32), 1)], normal(*shape, dtype=bfloat16))


def test_a_sum_over_a_one_hot_row_is_a_gather(where):
    def function(x, labels):
        def picked(at):
            return select(index_value(at[1]).equals(labels.read(at[:1])), x.read(at) * 2, 0)

        return total(compute(x.shape, picked), 1)

    model = check(where, function, normal(5, 100_000), np.array([0, 99_999, -1, 100_000, 7]), split=3)
    assert len(model.program.launches) == 1


def test_a_row_may_end_within_a_vector(where):
    """The product's rows are padded on a GPU, and those of the input and the output are not."""

    def function(x, y, z):
        weights = reductions.softmax(add(contractions.matmul(x, y), z), [0])
        return [contractions.matmul(multiply(weights, z), views.transpose(y, [1, 0])), total(weights, 1)]

    check(where, function, normal(80, 16), normal(16, 301), normal(80, 301), tolerance=1e-4)


def _overwriting(where, function, arrays, pairs, **options):
    """The program, after checking what it returns and what it leaves in its inputs."""
    graph = graph_of(function, *arrays)
    expected = dict(zip(graph.outputs, interpret(graph, arrays), strict=True))
    graph.overwrites = {f"y{output}": graph.inputs[position] for output, position in pairs.items()}
    model, after, wanted = compiled(where, graph, **options), list(map(aligned_copy, arrays)), list(arrays)
    for output, position in pairs.items():
        wanted[position] = expected.pop(f"y{output}")
    assert_all_close([*model(*after), *after], [*expected.values(), *wanted], 1e-4)
    return model.program


@pytest.fixture(params=[{"target": "cpu"}, SIMULATOR], ids=["cpu", "gpu"])
def host(request):
    """Where NumPy arrays are used without a copy."""
    return request.param


def test_a_cache_write_touches_only_its_rows(host):
    def function(cache, rows, new):
        return [written := scatters.put_coordinates(None, cache, {0: rows}, new, "put"), total(written, 0)]

    program = _overwriting(host, function, [normal(50, 16), np.array([7]), normal(1, 16)], {0: 0})
    assert (len(program.launches), program.slot_bytes) == (2, ())


def test_a_rotation_and_a_cache_write_cost_a_reduction_no_launch(host):
    def function(cache, rows, weights, x, angles):
        key = views.reshape(total(multiply(weights, x), 1), [ONE, ONE * 3, ONE * 16])
        low, high = (views.strided_slice(key, 2, ONE * start, ONE * 8) for start in (0, 8))
        turned = multiply(views.concatenate([arithmetic(Scalar.__neg__, high), low], 2), angles)
        return scatters.put_coordinates(None, cache, {0: rows}, add(key, turned), "put")

    arrays = [normal(9, 3, 16), np.array([7]), normal(48, 100), normal(100), normal(16)]
    assert len(_overwriting(host, function, arrays, {0: 0}).launches) == 1


def test_replacing_an_input_keeps_attention_fused():
    def function(x):
        scores = contractions.matmul(x, views.transpose(x, [1, 0]))
        return contractions.matmul(cast(reductions.softmax(views.reshape(scores, scores.shape), [1]), x.dtype), x)

    graph = graph_of(function, x := normal(128, 64, dtype=bfloat16))
    other = Input("other", DType.BFLOAT16, graph.inputs[0].shape)
    model = compiled(SIMULATOR, Graph((other,), graph.outputs).replace({graph.inputs[0]: other}), "off")
    assert len(model.program.launches) == 1
    assert_all_close(model(x), interpret(graph, [x]), 2e-2)


def test_an_optimiser_step_needs_no_memory(host):
    def function(weight, momentum, gradient):
        return [add(weight, new := add(momentum, gradient)), new, multiply(total(weight, 0), total(momentum, 1))]

    arrays = [normal(90, 70, seed=seed) for seed in range(3)]
    program = _overwriting(host, function, arrays, {0: 0, 1: 1}, split="off")
    assert sum(size.constant for size in program.slot_bytes) < 1000


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: [y, x],
        lambda x, y: [views.transpose(x, [1, 0]), contractions.matmul(y, x)],
        lambda x, y: [z := arithmetic(sigmoid, x), add(views.flip(z, [0]), x)],
        lambda x, y: [views.replace_slice(x, views.strided_slice(y, 0, ZERO, ONE * 3), 0, ONE, 2), y],
    ],
)
def test_an_input_is_overwritten_only_after_its_last_reading(host, function):
    _overwriting(host, function, [normal(70, 70), normal(70, 70, seed=1)], {0: 0, 1: 1})


def _random_step(rng, x, others):
    axis, alike = rng.randrange(x.rank), rng.choice([y for y in others if y.rank == x.rank])
    fits = all(a is b or ONE in (a, b) for a, b in zip(x.shape, alike.shape, strict=True))
    axes, order = {axis, rng.randrange(x.rank)}, rng.sample(range(x.rank), x.rank)
    steps = [
        *[lambda: rng.choice([add, multiply])(x, alike if fits else x)] * 7,
        *[lambda: arithmetic(rng.choice([relu, sigmoid]), x)] * 3,
        *[lambda: reductions.reduce(rng.choice(["mean", "maximum"]), x, axes, keep_axes=True)] * 3,
        lambda: rng.choice(reductions.variance_and_mean(x, axes, 0)),
        lambda: reductions.softmax(x, [axis], rng.random() < 0.5),
        lambda: scans.scan("maximum", x, axis),
        lambda: views.transpose(x, order),
        lambda: views.reshape(x, [x.shape[n] for n in order]),
        lambda: views.flip(x, [axis]),
        lambda: views.concatenate([x, alike if alike.shape == x.shape else x], axis),
        lambda: arithmetic(sigmoid, contractions.matmul(x, views.transpose(x, [0, 2, 1]))),
    ]
    return rng.choice(steps)()


def check_random_graph(where, seed):
    rng = random.Random(seed)
    shape = rng.choice([(2, 12, 16), (3, 5, 7), (8, 8, 8), (1, 40, 33), (4, 130, 10), (2, 3, 600)])
    arrays = [normal(*shape), normal(*shape, seed=1), normal(1, 1, shape[2])]
    dynamic, split, state = rng.random() < 0.25, rng.choice(["auto", "auto", 3]), rng.getstate()

    def function(*inputs):
        rng.setstate(state)
        tensors = list(inputs)
        while len(tensors) < 16:
            result = _random_step(rng, rng.choice(tensors[-5:]), tensors)
            tensors += [result] if (result.size.constant or 0) < 20_000 else []
        return [tensors[-1], *rng.sample(tensors, rng.randrange(5))]

    if dynamic:
        check(where, function, *arrays, dynamic=True, split=split, tolerance=1e-4)
        return
    outputs = graph_of(function, *arrays).outputs.values()
    fitting = [n for n, x in enumerate(outputs) if x.shape == tuple(map(as_index, shape))]
    _overwriting(where, function, arrays, dict(zip(fitting, range(rng.randrange(3)), strict=False)), split=split)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_with_several_outputs(host, seed):
    check_random_graph(host, seed)
