"""Random operators: their distributions, and when their numbers repeat."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_support import DEVICE, assert_close, backend, normal, strict  # noqa: F401

from tilewright.dtypes import DType
from tilewright.graph.ops import random
from tilewright.graph.scalar import literal

COUNT = 20_000


def test_the_generator_gives_the_known_answer_for_philox():
    zero = literal(np.int64(0), DType.INT64)
    assert [int(word.value) for word in random.words(zero, zero)] == [0x257A3673, 0xCD26BE2A]


def test_numbers_follow_the_seed_and_differ_between_calls_and_ops():
    function, x = strict(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]), dynamic=True), normal(COUNT)
    torch.manual_seed(3)
    first, second = function(x), function(x)
    torch.manual_seed(3)
    assert torch.equal(function(x), first)
    rows = torch.cat([first, second, first.roll(1, 1)])
    assert (rows.corrcoef() - torch.eye(6, device=DEVICE)).abs().max() < 4 / math.sqrt(COUNT)


def test_distributions_are_those_of_eager_mode():
    def function(x):
        return {
            "rand": torch.rand(x.shape, device=DEVICE),
            "rand of float64": torch.rand_like(x, dtype=torch.float64),
            "randn": torch.randn_like(x),
            "randint": torch.randint(-3, 9, x.shape, device=DEVICE),
            "randint_like": torch.randint_like(x, 5),
            "randint of 64 bits": torch.randint(-(2**63), 2**63 - 1, x.shape, device=DEVICE),
            "randperm": torch.randperm(50, device=DEVICE),
            "bernoulli": torch.bernoulli(x.sigmoid() / 3),
            "multinomial": torch.multinomial(x[:9].abs(), COUNT, replacement=True),
            "multinomial without replacement": torch.multinomial(x[:9].abs().expand(COUNT, 9), 2)[:, 1].clone(),
            "uniform": x.clone().uniform_(-2, 5),
            "normal": torch.normal(x, 3.0),
            "exponential": x.clone().exponential_(2),
            "geometric": x.clone().geometric_(0.3),
            "cauchy": x.clone().cauchy_(1, 2),
            "log_normal": x.clone().log_normal_(),
            "dropout": functional.dropout(x, 0.3),
            "alpha_dropout": functional.alpha_dropout(x, 0.3, True),
            "rrelu": functional.rrelu(x, training=True),
        }

    x = normal(COUNT)
    actual, expected = strict(function)(x), function(x)
    for name, want in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (want.dtype, want.shape), name
        ranks = [torch.searchsorted(x.sort().values, want, right=True) for x in (actual[name], want)]
        assert (ranks[0] - ranks[1]).abs().max() < 3 * math.sqrt(len(want)), name  # Kolmogorov and Smirnov's test
    assert sorted(actual["randperm"].tolist()) == list(range(50)) != actual["randperm"].tolist()


def test_16_bit_numbers_stay_in_their_range_and_rare_events_happen():
    def function(x):
        return torch.rand_like(x), x.clone().uniform_(1, 2), x.clone().bernoulli_(0.999)

    unit, shifted, events = strict(function)(normal(COUNT, dtype=torch.bfloat16))
    assert 0 <= unit.min() < unit.max() < 1 <= shifted.min() < shifted.max() < 2
    assert 5 < (events == 0).sum() < 40


def test_results_keep_the_strides_of_eager_mode():
    x = normal(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for result in strict(lambda x: (torch.rand_like(x), functional.dropout(x), functional.dropout2d(x)))(x):
        assert result.stride() == x.stride()


def _dropped(x):
    return functional.dropout(functional.dropout(x * 3, 0.5), 0.2)


@pytest.mark.parametrize(
    "compiled",
    [
        lambda: strict(_dropped),
        lambda: strict(lambda x: checkpoint(_dropped, x, use_reentrant=False)),
        lambda: lambda x: checkpoint(strict(_dropped), x, use_reentrant=False),
    ],
    ids=["saved", "checkpoint inside", "checkpoint outside"],
)
def test_dropout_uses_one_mask_in_both_passes(compiled):
    x, function = normal(1000, grad=True), compiled()
    first, second = function(x), function(x)
    for y in first, second:
        assert_close(torch.autograd.grad(y.sum(), x), (y != 0) * 7.5)
        assert 340 < (y != 0).sum() < 460
    assert not torch.equal(first, second)


def test_a_draw_outside_a_kernel_gives_the_same_numbers():
    def function(seed):
        return torch.ops.tilewright.draw(seed, [3, 7], "uniform", torch.bfloat16)

    seed = torch.tensor([-(2**40) - 5], device=DEVICE)
    assert torch.equal(strict(function)(seed), function(seed))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_replayed_cuda_graph_draws_new_numbers():
    function, x, graph = strict(functional.dropout), normal(1000), torch.cuda.CUDAGraph()
    function(x)
    with torch.cuda.graph(graph):
        y = function(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y)
