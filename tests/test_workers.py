"""Work that is sent to other processes must come back as if it had been done here."""

import pickle

import networks
import pytest
from support import model_of, normal

import tilewright
from tilewright.backends import cache, compiler, workers
from tilewright.indexing.expression import size, variable


def _layers(b, x):
    for widths in (160, 248), (248, 400), (400, 568):
        x = b.Relu(networks.linear(b, x, *widths))
    return x


def _kernel_names(proto):
    return [kernel.name for kernel in tilewright.compile(proto, target="sm_90a").program.kernels]


def test_an_unpickled_index_is_the_same_object():
    index = (variable("i", size("n")) * 3 + 1) // 4 % size("m")
    assert pickle.loads(pickle.dumps(index)) is index


def test_workers_rank_configs_as_the_caller_would_and_only_once(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_FEW_CONTRACTIONS", 1)
    calls = []
    monkeypatch.setattr(cache, "call_in_worker", lambda *x: calls.append(x[0]) or workers.call_in_worker(*x))
    proto = model_of(_layers, normal(50, 160))
    names = _kernel_names(proto)
    assert _kernel_names(proto) == names
    assert sum("select_variants" in function for function in calls) == 3
    monkeypatch.setattr(compiler.CompileQueue, "rank", lambda *_: {})
    assert _kernel_names(proto) == names


def test_a_worker_that_fails_says_why():
    with pytest.raises(tilewright.Error, match="ZeroDivisionError"):
        workers.call_in_worker("operator:truediv", pickle.dumps((1, 0)))
    assert pickle.loads(workers.call_in_worker("operator:truediv", pickle.dumps((1, 2)))) == 0.5
