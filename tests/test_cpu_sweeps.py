"""What CPUs do in their own way outside contractions, against NumPy."""

import ctypes
import math
import mmap

import numpy as np
import pytest
from support import assert_all_close, check, code_of, model_of, normal, run

import tilewright
from tilewright import devices
from tilewright.targets import TARGETS


@pytest.fixture(params=["cpu", "cpu-avx2"])
def cpu(request):
    is_foreign = request.param != "cpu" and devices.hardware_problem(TARGETS[request.param])
    return {"target": request.param, "device": "sim" if is_foreign else "cpu"}


@pytest.mark.parametrize(("op", "exact"), [("Erf", np.vectorize(math.erf)), ("Tanh", np.tanh)])
@pytest.mark.parametrize("divisor", [1, 2**0.5, -3, 100])
def test_the_gate_of_a_gelu_is_accurate_and_saturates(cpu, op, exact, divisor):
    far = np.geomspace(50, 3e36, 300)
    x = np.float32([0, np.nan, np.inf, -np.inf, *far, *-far, *np.linspace(-12, 12, 1 << 15)]) * np.float32(divisor)
    (gate,) = run(cpu, lambda b, x: b.Add(b.node(op, b.Div(x, float(divisor))), 1.0), x)
    expected = exact(x.astype(np.float64) / np.float32(divisor)) + 1
    np.testing.assert_allclose(gate, expected, rtol=0, atol=3e-7)
    np.testing.assert_array_equal(gate[:604], expected[:604])


@pytest.mark.parametrize("shape", [(4, 1), (1, 5), (4, 5)])
def test_softmax_of_a_broadcast(cpu, shape):
    x = normal(*shape)
    check(model_of(lambda b, x: [b.Softmax(b.Expand(x, [4, 5]), axis=axis) for axis in (0, 1)], x), cpu, [x])


def _shuffles(b, x):
    def stepped(start, stop, step):
        return b.Slice(x, [start], [stop], [3], [step])

    pads = [0, 0, 1, 3, 0, 0, 2, 5]
    return [
        *(stepped(*x) for x in [(0, 999, 2), (1, 999, 3), (-1, -999, -1), (-2, 0, -2)]),
        *(b.Pad(x, pads, mode=mode) for mode in ("constant", "edge", "reflect", "wrap")),
        b.Resize(x, "", np.float32([1, 1, 2, 2]), mode="nearest"),
        b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        b.AveragePool(x, kernel_shape=[2, 4], strides=[1, 3], pads=[1, 2, 0, 1]),
        b.MaxPool(x, kernel_shape=[5, 6], pads=[2, 3, 2, 2]),
        b.AveragePool(x, kernel_shape=[5, 5], strides=[2, 1], pads=[2] * 4, ceil_mode=1),
        b.Resize(x, "", np.float32([1, 1, 1, 3]), mode="nearest"),
        b.Conv(b.Slice(x, [0], [1], [1]), b.weight(1, 1, 5, 5), strides=[2, 2], pads=[2] * 4),
    ]


@pytest.mark.parametrize("width", [7, 65, 200])
def test_strides_flips_and_edges(cpu, width):
    x = normal(2, 3, 5, width)
    check(model_of(_shuffles, x), cpu, [x])


def test_strides_flips_and_edges_of_any_size(cpu):
    proto = model_of(_shuffles, normal(2, 3, 5, 7), dynamic=True)
    check(proto, cpu, *([normal(2, 3, 5, width)] for width in (7, 32, 65)))


@pytest.mark.parametrize(
    ("shape", "dtype", "dynamic"),
    [((2, 37, 50), np.float32, False), ((3, 5, 33), np.float64, False), ((2, 19, 70), np.int8, True)],
)
def test_transposed_operands(cpu, shape, dtype, dynamic):
    def function(b, x, y):
        x, y = (b.Transpose(z, perm=[0, 2, 1]) for z in (x, y))
        return [b.Add(x, y), b.Pad(x, [0, 1, 2, 0, 3, 4])]

    x = (normal(*shape) * 20).astype(dtype)
    turned = x.swapaxes(1, 2)
    expected = [turned + turned[::-1], np.pad(turned, [(0, 0), (1, 3), (2, 4)])]
    assert_all_close(run(cpu, function, x, x[::-1], dynamic=dynamic), expected, tolerance=0)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_padding_that_masks_whole_registers(cpu, dtype):
    x, margins = normal(2, 3, 16, dtype=dtype) + 9, [(1, 15), (9, 7), (30, 18)]
    found = run(cpu, lambda b, x: [b.Pad(x, [0, 2, before, 0, 2, after]) for before, after in margins], x)
    assert_all_close(found, [np.pad(x, [(0, 0), (2, 2), margin]) for margin in margins], tolerance=0)


def test_nothing_is_read_outside_an_input():
    """It lies between pages that cannot be read."""
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.float32).reshape(3, 1, 1, 8, -1)
    x, protect = memory[1], ctypes.CDLL(None).mprotect
    x[...] = normal(*x.shape)
    for guard in memory[::2]:
        assert protect(ctypes.c_void_p(guard.ctypes.data), mmap.PAGESIZE, 0) == 0
    for dynamic in (False, True):
        check(model_of(_shuffles, x, dynamic=dynamic), {"target": "cpu"}, [x])


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_casts_to_integers_saturate(cpu, source):
    types = [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64]
    edges = 2.0 ** np.array([7, 8, 31, 32, 63, 64, 100], source)
    x = np.concatenate([edges, np.nextafter(edges, 0), edges - 1, [0.9, 1.5]], dtype=source)
    x = np.concatenate([x, -x, [np.inf, -np.inf, np.nan]], dtype=source)
    for found, dtype in zip(run(cpu, lambda b, x: [b.Cast(x, to=code_of(y)) for y in types], x), types, strict=True):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        assert found.tolist() == [*(min(max(int(y), low), high) for y in x[:-3]), high, low, 0]


def _ties(dtype, *shape):
    x = (normal(*shape) * 9).round()
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        values = [limits.min, limits.max, limits.max // 2, limits.max // 2 + 1, limits.max >> 32, 0, 1, limits.min // 9]
        return np.array(values, dtype)[abs(x).astype(int) % len(values)]
    return np.select([x > 15, x > 12, x < -15, x < -12], [np.nan, np.inf, -np.nan, -np.inf], x).astype(dtype)


def _check_top(model, x, count, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if largest else ranks, axis=1, kind="stable")[:, :count]
    assert_all_close(model(x), [np.take_along_axis(x, order, 1), order], tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "shape", "count"),
    [
        (np.float32, (3, 2), 2),
        (np.float32, (2, 65, 3), 65),
        (np.float32, (2, 20000), 7),
        (np.float16, (1, 700), 700),
        (np.float64, (2, 70), 70),
        (np.int64, (1, 90), 90),
        (np.uint64, (1, 9), 9),
        (np.int8, (2, 130), 100),
        (np.int32, (1, 257), 257),
        (np.uint32, (2, 3000), 9),
    ],
)
@pytest.mark.parametrize("largest", [0, 1])
def test_sorts_are_stable_and_put_nan_last(dtype, shape, count, largest):
    x = _ties(dtype, *shape)
    proto = model_of(lambda b, x: b.TopK(x, [count], axis=1, largest=largest, outputs=2), x)
    _check_top(tilewright.compile(proto, target="cpu"), x, count, largest)


def test_the_top_of_a_row_of_any_length(single_compile):
    proto = model_of(lambda b, x: b.TopK(x, [5], largest=0, outputs=2), normal(2, 5), dynamic=True)
    model = tilewright.compile(proto, target="cpu")
    for x in (*(_ties(np.float32, 2, length) for length in (5, 130, 9000)), np.full((2, 70), np.nan, np.float32)):
        _check_top(model, x, 5, largest=False)


def test_one_sort_serves_any_length(single_compile):
    proto = model_of(lambda b, x: b.TopK(x, b.Shape(x, start=1), outputs=2), normal(2, 3), dynamic=True)
    model = tilewright.compile(proto, target="cpu")
    for length in (2, 64, 65, 1000, 600_000):
        _check_top(model, _ties(np.float32, 2, length), length, largest=True)
