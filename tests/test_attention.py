"""Attention and other chains, in both directions, against float64."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import Builder, check
from torch_support import DEVICE, assert_close, backend, normal, programs, strict  # noqa: F401

import tilewright
from tilewright import pipeline
from tilewright.dtypes import DType
from tilewright.graph.ir import Input
from tilewright.graph.ops.attention import Attention
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import ONE, as_index
from tilewright.targets import TARGETS


@pytest.fixture(autouse=True)
def _on_the_gpu(monkeypatch, any_gpu):
    monkeypatch.setenv("TILEWRIGHT_TARGET", any_gpu["target"])
    monkeypatch.setenv("TILEWRIGHT_DEVICE", any_gpu["device"])


@pytest.fixture
def target(any_gpu):
    return TARGETS[any_gpu["target"]]


def _with_gradients(function, *arguments):
    result = function(*arguments)
    leaves = [x for x in arguments if x.requires_grad]
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(result)
    return [result, *(torch.autograd.grad(result, leaves, seed) if leaves else ())]


def _check(function, *arguments, compiled=None):
    actual = _with_gradients(compiled or strict(function), *arguments)
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in arguments]
    assert_close(actual, [x.to(arguments[0].dtype) for x in _with_gradients(function, *wide)])


def _operands(queries, keys, depth, batch=1, heads=2, group=1, columns=None, grad=True, dtype=torch.bfloat16):
    shapes = (heads * group, queries, depth), (heads, keys, depth), (heads, keys, columns or depth)
    return [normal(batch, *shape, grad=grad, dtype=dtype) for shape in shapes]


@pytest.fixture
def chains(monkeypatch):
    """How many products and sums each chain has that the test has compiled."""
    found, join = [], pipeline.join_chains

    def recording(*arguments):
        calls = join(*arguments)
        found.extend((len(chain.products), len(chain.sums)) for call in calls if (chain := call.dispatch.chain))
        return calls

    monkeypatch.setattr(pipeline, "join_chains", recording)
    return found


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "depth"), [(256, 256, 64), (197, 197, 64), (130, 300, 128), (300, 150, 40)]
)
def test_each_direction_keeps_the_scores_on_chip(target, chains, queries, keys, depth, causal):
    arguments = _operands(queries, keys, depth, heads=1)
    _check(lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal), *arguments)
    if target.copy_engine or (target.matrix and depth <= 64):
        assert chains == [(1, 1), (2, 1), (2, 2)]
    else:  # the gradients find less room
        assert chains[:1] == [(1, 1)] * bool(target.matrix)


@pytest.mark.parametrize("seed", range(10))
def test_random_attention(seed):
    choice = random.Random(seed).choice
    queries, keys, group = choice([1, 3, 64, 97, 130]), choice([2, 33, 128, 211]), choice([1, 1, 3])
    depth, dtype = choice([8, 20, 32, 80, 256]), choice([torch.bfloat16, torch.float16])
    arguments = _operands(queries, keys, depth, group=group, columns=choice([None, None, 24]), dtype=dtype)
    if choice([False, True]):
        arguments = [x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in arguments]
    kind, shape = (
        choice(["none", "causal", "bool", "bias"]),
        choice([(keys,), (queries, keys), (2 * group, queries, keys)]),
    )
    arguments += {"bool": [normal(*shape) > -0.5], "bias": [normal(*shape, dtype=dtype)]}.get(kind, [])
    arguments[3:] = [mask[(None,) * (4 - mask.ndim)] for mask in arguments[3:]]
    _check(lambda *x: F.scaled_dot_product_attention(*x, is_causal=kind == "causal", enable_gqa=True), *arguments)


def test_a_row_that_sees_no_key_gives_zeros():
    keep = normal(5, 300) > 0
    keep[1], keep[3, :280] = False, False
    _check(F.scaled_dot_product_attention, *_operands(5, 300, 16), keep)


def test_a_row_of_the_least_float_weighs_all_keys_alike():
    bias = torch.zeros(70, 90, dtype=torch.bfloat16, device=DEVICE)
    bias[:, 50:], bias[2] = torch.finfo(bias.dtype).min, torch.finfo(bias.dtype).min

    def written_out(query, key, value, bias):
        return (query @ key.mT / 4 + bias).softmax(-1) @ value

    _check(written_out, *_operands(70, 90, 16), bias, compiled=strict(F.scaled_dot_product_attention))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e6), (torch.float16, 1e4)])
def test_huge_scores_pick_their_best_key(dtype, size):
    query, key, value = _operands(70, 150, 32, grad=False, dtype=dtype)
    _check(F.scaled_dot_product_attention, query * size, key * size, value)


def test_the_gradients_of_huge_scores_are_refused():
    compiled, (query, key, value) = strict(F.scaled_dot_product_attention), _operands(70, 90, 32)
    with pytest.raises(tilewright.Error, match="scaled scores within 1,048,576"):
        for factor in (1e9, 1):  # on a GPU, the next call raises
            _with_gradients(compiled, query * factor, key, value)[1].cpu()
    _check(F.scaled_dot_product_attention, query * 1, key, value, compiled=compiled)


def test_a_bias_has_a_gradient():
    bias = normal(2, 40, 50, grad=True, dtype=torch.bfloat16)
    _check(F.scaled_dot_product_attention, *_operands(40, 50, 16, batch=2), bias)


def test_decoding_splits_its_keys(target, programs):  # noqa: F811
    arguments = _operands(1, 3000, 64, group=4, grad=False)
    _check(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), *arguments)
    (program,) = programs
    assert program.launches[0].kernel.workgroup_count.constant > 8
    assert len(program.launches) == 2 or not target.matrix


def test_one_compile_serves_every_length(programs):  # noqa: F811
    def function(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    compiled = strict(function)
    for length in (150, 7, 260):
        arguments = _operands(length, length, 32, heads=1)
        for x in arguments:
            torch._dynamo.mark_dynamic(x, 2)
        _check(function, *arguments, compiled=compiled)
    assert len(programs) == 2


def test_both_directions_drop_the_same_weights():
    query, key, _ = _operands(80, 64, 32, heads=1)
    identity = torch.eye(64, dtype=query.dtype, device=DEVICE)[None, None].requires_grad_()
    actual = _with_gradients(
        strict(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.25)), query, key, identity
    )
    kept = actual[0] != 0
    assert 0.7 < kept.float().mean() < 0.8

    def function(query, key, value):
        return ((query @ key.mT / math.sqrt(32)).softmax(-1) * kept / 0.75) @ value

    expected = _with_gradients(function, *(x.detach().double().requires_grad_() for x in (query, key, identity)))
    assert_close(actual, [x.to(query.dtype) for x in expected])


def test_a_narrow_perceptron_keeps_its_middle_on_chip(target, chains):
    def function(x, first, bias, second):
        return x + F.gelu(F.linear(x, first, bias)) @ second.T / 16

    shapes = (300, 96), (200, 96), (200,), (96, 200)
    _check(function, *(normal(*shape, dtype=torch.bfloat16) for shape in shapes))
    assert chains == [(1, 1)] * bool(target.matrix)


def test_a_gate_for_all_rows_is_computed_once(chains):
    def function(x, pooled, excite, weights):
        return (x * F.linear(pooled, excite).sigmoid()[:, None]) @ weights.T / 16

    shapes = (2, 130, 96), (2, 16), (96, 16), (32, 96)
    _check(function, *(normal(*shape, dtype=torch.bfloat16) for shape in shapes))
    assert not chains


@pytest.mark.parametrize("guarded", [False, True])
def test_attention_that_a_file_spells_out_is_fused(any_gpu, target, guarded):
    b = Builder()
    query, key, value = (b.input(name, [1, 2, 100, 32], np.float16) for name in "qkv")
    scores = b.Div(b.MatMul(query, b.Transpose(key, perm=[0, 1, 3, 2])), np.float16(6))
    weights = b.Softmax(b.Add(scores, b.input("mask", [100, 100], np.float16)))
    weights = b.Where(b.IsNaN(weights), np.float16(0), weights) if guarded else weights
    arrays = [normal(*shape).half().numpy(force=True) for shape in [(1, 2, 100, 32)] * 3 + [(100, 100)]]
    arrays[3][7] = -np.inf
    model = check(b.model(b.MatMul(weights, value)), any_gpu, arrays, tolerance=4e-3)
    assert (len(model.program.launches) == 1) == bool(target.matrix)


def test_long_float32_attention_keeps_its_scores_on_chip_and_its_accuracy(target, chains):
    arguments = _operands(100, 100, 12, heads=1, dtype=torch.float32)
    _check(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *arguments)
    assert chains == [(1, 1), (2, 1), (2, 2)] * bool(target.copy_engine)


def test_an_exported_program_keeps_its_attention_whole(target, chains):
    class Module(torch.nn.Module):
        def forward(self, *operands):
            return F.scaled_dot_product_attention(*operands, is_causal=True).transpose(1, 2).flatten(2)

    arguments = [x.cpu() for x in _operands(70, 70, 32, grad=False, dtype=torch.float16)]
    (result,) = tilewright.compile(torch.export.export(Module(), tuple(arguments)))(*arguments)
    assert_close(torch.from_numpy(result), Module()(*arguments))
    assert chains == [(1, 1)] * bool(target.matrix)


def test_a_graph_that_is_left_to_pytorch_can_still_run_the_operator():
    def function(*operands):
        return torch.ops.tilewright.attention(*operands, None, None, 0.0, True, 0.25)[0]

    _check(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *_operands(9, 9, 16), compiled=function)


def test_heads_that_cannot_be_shared_are_an_error():
    query, key, value = (
        Input(name, DType.FLOAT32, (as_index(n), ONE, ONE)) for name, n in zip("qkv", (3, 2, 2), strict=True)
    )
    with collect_assumptions(), pytest.raises(tilewright.Error, match="3 heads of the query cannot share 2"):
        Attention(query, key, value, 1).forward()


@pytest.mark.parametrize("is_bias", [False, True])
def test_a_shared_mask_of_any_layout_is_staged(target, programs, is_bias):  # noqa: F811
    mask = normal(37, 49, 2, dtype=torch.bfloat16).permute(2, 0, 1)
    _check(F.scaled_dot_product_attention, *_operands(37, 49, 32, batch=4, grad=False), mask if is_bias else mask > 0)
    assert len(programs[0].kernels[-1].tensor_maps) == 5 * bool(target.copy_engine)
