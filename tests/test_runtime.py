"""Calling a model: arrays, threads, processes and the cache."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import networks
import numpy as np
import onnx
import pytest
from support import assert_all_close, assert_close, model_of, normal, reference

import tilewright

X = normal(7, 12)


def _layers(b, x):
    return b.Softmax(networks.linear(b, b.Relu(networks.linear(b, x, 12, 48)), 48, 20), name="y")


PROTO = model_of(_layers, X)
PROTO.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"


def _python(script, *arguments):
    """A fresh process, as some of these tests change theirs for good."""
    environment = {**os.environ, "PYTHONPATH": str(Path(tilewright.__file__).parents[1])}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.fixture
def path(tmp_path):
    onnx.save(PROTO, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_inputs_and_outputs_have_names(where, path):
    model = tilewright.compile(path, **where)
    outputs = model(x0=X)
    assert outputs["y"] is outputs[0]
    assert_all_close(pickle.loads(pickle.dumps(outputs)), reference(PROTO)(X))
    assert "x0: float32[rows, 12]" in repr(model)


def test_outputs_belong_to_the_caller(where):
    def function(b, x):
        return [x, b.Identity(x), b.constant(X), y := b.Neg(x), b.Identity(y)]

    model, x = tilewright.compile(model_of(function, X), **where), X.copy()
    first, second = model(x), model(x * 2)
    assert_all_close(first, [X, X, X, -X, -X])
    for number, output in enumerate(first):
        output[...] = number
    assert [output.max() for output in first] == list(range(5))
    assert_all_close([x, *second, *model(x)], [X, X * 2, X * 2, X, X * -2, X * -2, X, X, X, -X, -X])


class _OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_array_will_do(where):
    model, expected = tilewright.compile(PROTO, **where), reference(PROTO)(X)
    forms = [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.astype(X.dtype.newbyteorder()),
        np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
        np.append(np.float32(0), X)[1:].reshape(X.shape),
        _OnlyDLPack(X),
        X.tolist(),
    ]
    for form in forms:
        assert_all_close(model(form), expected)
    assert_close(model(np.broadcast_to(X[0], (3, 12)))[0], expected[0][[0, 0, 0]])


def test_later_changes_to_the_source_do_not_reach_the_model():
    proto = model_of(lambda b, x, y: b.Add(x, y), X, X, dynamic=True)
    model = tilewright.compile(proto, target="cpu")
    proto.graph.node[0].op_type = "Sub"
    assert_close(model(X, X[:1])[0], X + X[:1])


def test_calls_from_eight_threads_give_the_bits_of_a_lone_call(where):
    model = tilewright.compile(PROTO, **where)
    repeats, rows = (1, 5) if model.device == "sim" else (40, 301)
    inputs = [normal(1 + rows * number, 12) for number in range(8)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(model, inputs * repeats))
    assert_all_close([result[0] for result in results], [model(x)[0] for x in inputs] * repeats, tolerance=0)
    assert_all_close(results[-1], reference(PROTO)(inputs[-1]))


def test_compiles_from_several_threads():
    def scaled(factor):
        return tilewright.compile(model_of(lambda b, x: b.Mul(x, float(factor)), X), target="cpu")(X)[0]

    with ThreadPoolExecutor(4) as threads:
        assert_all_close(list(threads.map(scaled, range(8))), [X * factor for factor in range(8)])


_FORK = """
import os, sys, numpy as np, tilewright
model, x = tilewright.compile(sys.argv[1], target="cpu"), np.ones((5000, 12), np.float32)
before = model(x)[0]
if (child := os.fork()) == 0:
    other = tilewright.compile(sys.argv[1], target="cpu", sizes={"rows": 4999})
    sys.exit(0 if (model(x)[0] == before).all() and np.allclose(other(x[1:])[0], before[1:]) else 1)
print(os.waitpid(child, 0)[1], (model(x)[0] == before).all())
"""


def test_a_forked_child_runs_and_compiles(path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    assert _python(_FORK, path) == ["0", "True"]


_SCATTER_PAGES = """
import ctypes, mmap, sys, numpy as np, tilewright
x = np.ones((5, 12), np.float32)
first, second = (tilewright.compile(sys.argv[1], target="cpu") for _ in range(2))
expected, libc = first(x)[0], ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
def reserve(size):
    return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))
floor = reserve(1 << 38)
for shift in range(30, 11, -1):  # fill every hole, and then open single pages far apart
    while reserve(1 << shift) > floor:
        pass
for number in range(1, 64):
    libc.munmap(ctypes.c_size_t(floor + (number << 32)), ctypes.c_size_t(mmap.PAGESIZE))
print(np.array_equal(second(x)[0], expected))
"""


def test_code_loads_into_a_fragmented_address_space(path):
    assert _python(_SCATTER_PAGES, path) == ["True"]


_COUNT_THREADS = """
import sys, threading, numpy as np, tilewright
total = tilewright.compile(sys.argv[1], target="cpu")(np.ones((5000, 12), np.float32))[0].sum(dtype=float)
print(1 + sum(thread.name.startswith("tilewright-") for thread in threading.enumerate()), round(total))
"""


@pytest.mark.parametrize("threads", ["1", "5"])
def test_the_thread_count_is_a_setting(path, monkeypatch, threads):
    monkeypatch.setenv("TILEWRIGHT_THREADS", threads)
    assert _python(_COUNT_THREADS, path) == [threads, "5000"]


@pytest.mark.parametrize("setting", ["0", "-2", "many"])
def test_a_wrong_thread_count_is_refused(monkeypatch, setting):
    monkeypatch.setenv("TILEWRIGHT_THREADS", setting)
    with pytest.raises(tilewright.Error, match=r"TILEWRIGHT_THREADS .* positive whole number"):
        tilewright.compile(PROTO, target="cpu")


def test_the_environment_gives_the_default_target(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_90a")
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "sim")
    model = tilewright.compile(PROTO)
    assert (model.target, model.device) == ("sm_90a", "sim")


def test_importing_the_package_does_not_import_the_compiler():
    assert _python("import sys, tilewright; print('tilewright.pipeline' in sys.modules)") == ["False"]


def _compile_and_check():
    assert_close(tilewright.compile(model_of(lambda b, x: b.Neg(x), X), target="cpu")(X)[0], -X)


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-9], lambda entry: entry[:99] + bytes([entry[99] ^ 1]) + entry[100:]],
    ids=["empty", "cut", "flipped"],
)
def test_a_damaged_cache_entry_is_replaced(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    _compile_and_check()
    entries = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert entries
    for path, entry in entries.items():
        path.write_bytes(damage(entry))
    _compile_and_check()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == entries


def test_a_second_compile_comes_from_the_cache(tmp_path, monkeypatch, path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(cache := tmp_path / "cache"))
    tilewright.compile(path, target="cpu")
    entries = {entry: entry.stat().st_ino for entry in cache.iterdir()}
    _python("import sys, tilewright; tilewright.compile(sys.argv[1], target='cpu')", path)
    assert entries
    assert {entry: entry.stat().st_ino for entry in cache.iterdir()} == entries


def test_a_full_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch, path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(folder := tmp_path / "cache"))
    tilewright.compile(path, target="cpu")
    needed = set(folder.iterdir())
    for file in (stale := folder / ("0" * 64), foreign := folder / "notes.txt"):
        file.write_bytes(bytes(1 << 20))
    for file in needed | {foreign}:
        os.utime(file, (0, 0))
    os.utime(stale, (1, 1))
    tilewright.compile(path, target="cpu")
    monkeypatch.setattr("tilewright.backends.cache._MOST_BYTES", 1 << 20)
    monkeypatch.setattr("tilewright.backends.cache._BYTES_PER_TRIM", 1)
    tilewright.compile(model_of(lambda b, x: b.Neg(x), normal(3)), target="cpu")
    assert needed | {foreign} < set(folder.iterdir())
    assert not stale.exists()


def test_a_cache_that_cannot_be_written_is_done_without(path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(path / "cache"))
    _compile_and_check()
