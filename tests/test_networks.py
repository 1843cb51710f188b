"""Whole networks against ONNX Runtime, each from a single compile."""

import networks
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_all_close, assert_close, check, integers, model_of, normal, reference

import tilewright

pytestmark = pytest.mark.usefixtures("single_compile")
# bfloat16 keeps 8 bits, and a few layers add their errors up.
precisions = pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("bf16", 2e-2)], ids=["f32", "bf16"])


@precisions
def test_encoder(where, precision, tolerance):
    calls = [networks.tokens(*shape) for shape in [(1, 1), (1, 16), (3, 13), (2, networks.POSITIONS)]]
    model = check(networks.encoder(), where, *calls, tolerance=tolerance, precision=precision)
    assert [output.shape for output in model(*networks.tokens(0, 5))] == [(0, 5, networks.WIDTH), (0, networks.WIDTH)]


@precisions
def test_residual_network(where, precision, tolerance):
    calls = [[normal(batch, 3, 28, 28)] for batch in (1, 3)]
    check(networks.residual_network(), where, *calls, tolerance=tolerance, precision=precision)


@precisions
def test_decoder_feeds_its_cache_back(where, precision, tolerance):
    proto = networks.decoder()
    model, expected = tilewright.compile(proto, **where, precision=precision), reference(proto)
    cache = [np.zeros((2, networks.HEADS, 0, networks.HEAD), np.float32)] * 4
    for step, length in enumerate([5, 1, 1]):
        ids = integers(0, networks.VOCABULARY, 2, length, seed=step)
        outputs = model(ids, *cache)
        assert_all_close(outputs, expected(ids, *cache), tolerance)
        cache = outputs[1:]
    assert cache[0].shape[2] == 7


@pytest.mark.parametrize(("precision", "dtype"), [(None, np.float32), ("bf16", bfloat16)])
def test_precision_rounds_the_operands_and_nothing_else(where, precision, dtype):
    x, y, bias = normal(37, 72), normal(72, 40), normal(40)
    proto = model_of(lambda b, x: b.Add(b.MatMul(x, y), bias), x)
    exact = x.astype(dtype).astype(np.float64) @ y.astype(dtype).astype(np.float64) + bias
    assert_close(tilewright.compile(proto, **where, precision=precision)(x)[0], exact.astype(np.float32), 2e-6)
