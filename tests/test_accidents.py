"""What goes wrong in calls, through every interface and on every kind of device. Each test ends with a good call."""

import functools
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import networks
import numpy as np
import onnx
import pytest
import torch
from jax_support import export
from onnx_support import parse
from support import assert_all_close, assert_close, integers, model_of, normal
from torch_support import backend, programs, strict  # noqa: F401

import tilewright
from tilewright import onnx_backend
from tilewright.commands.main import main
from tilewright.runtime.gpu import torch_inputs
from tilewright.torch_backend.partition import Partition

WORDS, PLACES = normal(10, 4), normal(6, 4, seed=1)
EMBEDDER = """g (int32[2, n] ids, float[2, n] mask, int32[2, n] divisor) => (y) {
    shape = Shape(ids)  length = Gather(shape, one)  positions = Range(zero, length, one)
    share = Div(ids, divisor)  word = Gather(words, share)  place = Gather(places, positions)
    both = Add(word, place)  column = Unsqueeze(mask, last)  y = Mul(both, column)
}"""
PROTO = parse(EMBEDDER, words=WORDS, places=PLACES, zero=0, one=1, last=[-1])


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = (torch.nn.Embedding.from_pretrained(torch.tensor(x)) for x in (WORDS, PLACES))

    def forward(self, ids, mask, divisor):
        positions = torch.arange(ids.shape[1], device=ids.device)
        return (self.words(ids // divisor) + self.places(positions)) * mask[..., None]


def _embed(ids, mask, divisor):
    return (jnp.asarray(WORDS)[ids // divisor] + jnp.asarray(PLACES)[: ids.shape[1]]) * mask[..., None]


def _inputs(length):
    return [integers(0, 10, 2, length, dtype=np.int32), normal(2, length), np.ones((2, length), np.int32)]


def _assert_works(model, length=5, form=np.asarray):
    ids, mask, _ = inputs = _inputs(length)
    assert_close(np.asarray(model(*map(form, inputs))), (WORDS[ids] + PLACES[:length]) * mask[..., None])


@pytest.fixture(params=["cpu", "gpu", "vulkan"])
def place(request, gpu, monkeypatch):
    place = gpu if request.param == "gpu" else {"target": request.param, "device": request.param}
    for name, value in place.items():
        monkeypatch.setenv(f"TILEWRIGHT_{name.upper()}", value)
    return place


@functools.cache
def _program():
    length = torch.export.Dim("n", max=6)
    return torch.export.export(Embedder(), tuple(map(torch.tensor, _inputs(4))), dynamic_shapes=[{1: length}] * 3)


def _through(interface, place, folder):
    """The embedder, as a function of arrays."""
    if interface == "torch.compile":
        device = "cuda" if place["device"] == "cuda" else "cpu"
        compiled = strict(Embedder().to(device), dynamic=True)

        def call(*arrays):
            tensors = [torch.as_tensor(x, device=device) for x in arrays]
            for _ in range(1 + (device == "cuda")):  # a queued call's fault is raised by the next
                result = compiled(*tensors).cpu()
            return result

        return call
    if interface == "jit":
        return tilewright.jit(_embed)
    if interface == "onnx_backend":
        prepared = onnx_backend.prepare(PROTO, target=place["target"])
        return lambda *arrays: prepared.run(arrays)[0]
    if interface == "pt2":
        torch.export.save(_program(), source := folder / "model.pt2")
    elif interface == "stablehlo":
        shape = jax.export.symbolic_shape("2, n", constraints=["n <= 6"])
        source = jax.export.export(jax.jit(_embed))(*(jax.ShapeDtypeStruct(shape, x.dtype) for x in _inputs(1)))
    else:
        source = PROTO
    model = tilewright.compile(source)
    return lambda *arrays: model(*arrays)[0]


def _assert_refused(model, pattern, *inputs):
    with pytest.raises(tilewright.Error, match=pattern):
        model(*inputs)
    _assert_works(model)


@pytest.mark.parametrize("interface", ["onnx", "onnx_backend", "pt2", "torch.compile"])
def test_wrong_values_and_lengths_name_the_input_and_the_limit(interface, place, tmp_path):
    model, (ids, mask, ones) = _through(interface, place, tmp_path), _inputs(5)
    for token in (10, -11, 2**31 - 1):
        _assert_refused(model, "index from 'ids' and 'divisor' is out of range; use .* to 9 ", ones * token, mask, ones)
    _assert_refused(model, "division by zero from 'divisor'", ids, mask, ones - np.eye(2, 5, dtype=np.int32))
    if interface == "torch.compile":  # PyTorch itself refuses shapes that disagree
        _assert_refused(model, "use 0 to 5 .axis 0 of 'places_weight'", *_inputs(7))
    else:
        _assert_refused(model, r"= 7 \(input 'ids'\); use \w+ <= 6", *_inputs(7))
        _assert_refused(model, "input 'mask' .* use 5, which is the .* of input 'ids'", ids, mask[:, :4], ones)
    _assert_works(model, length=0)


@pytest.mark.parametrize("interface", ["stablehlo", "jit"])
def test_stablehlo_defines_what_wrong_values_give(interface, place, tmp_path):
    model, (ids, mask, ones) = _through(interface, place, tmp_path), _inputs(5)
    for inputs in (ones * 99, mask, ones), (ones * -(2**31), mask, -ones), (ids, mask, ones * 0):
        assert_close(np.asarray(model(*inputs)), jax.jit(_embed)(*inputs))
    if interface == "stablehlo":
        _assert_refused(model, r"n = 7 \(input 'arg0'\); use n <= 6", *_inputs(7))


def _unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


_FORMS = [
    np.asfortranarray,
    lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    lambda x: np.append(x.flat[:1], x)[1:].reshape(x.shape),
    lambda x: x[::-1].copy()[::-1],
    lambda x: x.astype(x.dtype.newbyteorder()),
    _unaligned,
]


@pytest.mark.parametrize("interface", ["onnx", "onnx_backend", "pt2", "stablehlo", "jit", "torch.compile"])
def test_arrays_may_lie_in_any_way(interface, place, tmp_path):
    model = _through(interface, place, tmp_path)
    for form in _FORMS[: 3 if interface == "torch.compile" else None]:  # a tensor cannot have the others
        _assert_works(model, form=form)
    if interface != "jit":
        _assert_works(model, form=lambda x: torch.tensor(-x)._neg_view())


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64])
def test_so_may_those_of_other_types(dtype):
    x = normal(3, 4).astype(dtype)
    source = (
        export(jnp.transpose, "3, 4", dtype=dtype)
        if dtype is np.complex64
        else model_of(lambda b, x: b.Transpose(x), x)
    )
    model = tilewright.compile(source, target="cpu")
    for form in _FORMS:
        assert model(form(x))[0].tobytes() == x.T.tobytes()


def test_the_run_command_says_the_same(place, tmp_path, monkeypatch, capsys):
    def run(ids, mask, divisor):
        np.savez("inputs.npz", ids=ids, mask=mask, divisor=divisor)
        if main(["run", "model.onnx", "--input", "inputs.npz", "--output", "outputs.npz"]):
            raise tilewright.Error(capsys.readouterr().err)
        return np.load("outputs.npz")["y"]

    monkeypatch.chdir(tmp_path)
    onnx.save(PROTO, "model.onnx")
    ids, mask, ones = _inputs(5)
    _assert_refused(run, "^tilewright: an index from 'ids'", ids + 10, mask, ones)
    _assert_refused(run, "^tilewright: .* use n <= 6", *_inputs(7))
    _assert_works(run, form=lambda x: np.asfortranarray(x.astype(x.dtype.newbyteorder())))


def test_the_positions_of_a_decoder_count_its_cache():
    model = tilewright.compile(networks.decoder(layers=1), target="cpu")
    cache = normal(1, networks.HEADS, networks.POSITIONS - 2, networks.HEAD)
    with pytest.raises(tilewright.Error, match=r"'input_ids'.* use length <= 2 or past <= 37"):
        model(integers(0, 9, 1, 3), cache, cache)
    _, *full = model(integers(0, 9, 1, 2), cache, cache)
    with pytest.raises(tilewright.Error, match=r"past = 40 .* use past <= 39"):
        model(integers(0, 9, 1, 1), *full)


def test_a_length_that_is_too_short_gets_the_least_that_works():
    proto = parse("g (float[1, 1, samples] x) => (y) { y = Conv(x, w) }", w=normal(1, 1, 400))
    with pytest.raises(tilewright.Error, match=r"samples = 30 \(input 'x'\); use samples >= 400"):
        tilewright.compile(proto, target="cpu")(normal(1, 1, 30))


def test_a_deleted_array_is_refused():
    (x := jnp.ones(3)).delete()
    for model in (
        tilewright.jit(jnp.negative, target="cpu"),
        tilewright.compile(export(jnp.negative, "3"), target="cpu"),
    ):
        with pytest.raises(tilewright.Error, match=r"deleted|not an array"):
            model(x)


def _in_eight_threads(function, repeats):
    start = threading.Barrier(8)

    def work(number):
        start.wait()
        for turn in range(repeats):
            function(number + turn)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


@pytest.mark.parametrize("interface", ["onnx", "pt2", "jit", "torch.compile"])
def test_the_first_calls_may_come_from_eight_threads(interface, place, tmp_path, programs):  # noqa: F811
    model = _through(interface, place, tmp_path)
    if interface == "torch.compile":  # PyTorch cannot trace while another thread calls
        _assert_works(model, 3)
    # In PyTorch 2.11, threads would leave these settings changed.
    with torch._dynamo.config.patch(assume_static_by_default=True, automatic_dynamic_shapes=True):
        _in_eight_threads(lambda number: _assert_works(model, 4 + number % 2), 2 if place["device"] == "sim" else 20)
    assert len(programs) == (2 if interface == "jit" else 1)


def test_a_fault_reaches_only_its_own_thread(place, tmp_path):
    model, (ids, mask, ones) = _through("onnx", place, tmp_path), _inputs(5)

    def call(number):
        _assert_works(model) if number % 2 else _assert_refused(model, "out of range", ids + 10, mask, ones)

    _in_eight_threads(call, 2 if place["device"] == "sim" else 50)


def test_threads_share_each_new_compile(place, programs):  # noqa: F811
    """A size of 1 that broadcasts breaks an assumption, whatever the other sizes are. So does a new axis."""
    model = tilewright.compile(
        parse("g (float[n, k] x, float[m, k] y, int64[1] axes) => (z) { s = Add(x, y)  z = ReduceMax(s, axes) }")
    )

    def call(number):
        x, axis = normal(2 + number, 3), number // 2 % 2
        y = x[: 1 if number % 2 else None]
        assert_close(model(x, y, [axis])[0], (x + y).max(axis, keepdims=True))

    _in_eight_threads(call, 4)
    assert len(programs) == 4


def test_threads_may_push_each_others_compiles_out(monkeypatch, programs):  # noqa: F811
    monkeypatch.setattr("tilewright.deferral._MOST_MODELS", 1)
    model = tilewright.compile(parse("g (float[n] x) => (y) { y = SplitToSequence(x) }"), target="cpu")
    lengths = itertools.cycle(range(1, 4))

    def call(_):
        assert_all_close(model(x := normal(next(lengths)))[0], x[:, None])

    _in_eight_threads(call, 4)
    assert len(programs) > 3


_OUTER = "g (float[n] x) => (y) { c = Unsqueeze(x, last)  y = Mul(c, x) }"
_RUNNING = "g (float[n] x) => (y) { c = Unsqueeze(x, last)  p = Mul(c, x)  s = CumSum(p, zero)  y = Gather(s, one) }"
_FILLED = "g (int64[2] x) => (y) { y = ConstantOfShape(x) }"


@pytest.mark.parametrize("text", [_OUTER, _RUNNING, _FILLED], ids=["results", "workspace", "read back"])
def test_a_call_may_need_more_memory_than_there_is(place, text):
    """256 TiB, which no allocation can give."""
    model = tilewright.compile(parse(text, last=[-1], zero=0, one=1))
    expected = model(x := [2, 3])
    with pytest.raises(tilewright.Error, match=r"memory|too many bytes"):
        model([1 << 23] * 2 if text is _FILLED else np.ones(1 << 23, np.float32))
    assert_all_close(model(x), expected)


def test_pytorchs_handlers_still_see_that_memory_ran_out():
    compiled, device = strict(lambda x: x[:, None] * x, dynamic=True), "cuda" if torch.cuda.is_available() else "cpu"
    with pytest.raises(tilewright.Error, match="not enough memory") as caught:
        compiled(torch.ones(1 << 23, device=device))
    assert isinstance(caught.value, torch.OutOfMemoryError if device == "cuda" else RuntimeError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert compiled(torch.ones(3, device=device)).sum() == 9


def test_an_array_that_is_too_large_to_copy_is_refused():
    model = tilewright.compile(parse("g (float[n] x) => (y) { y = ReduceSum(x) }"), target="cpu")
    with pytest.raises(tilewright.Error, match=r"input 'x' .* allocate"):
        model(np.broadcast_to(np.float32(1), 1 << 47))


def test_tensors_on_another_gpu_are_never_run_on_the_first(monkeypatch):
    monkeypatch.setattr("torch._subclasses.fake_tensor.init_gpu_context", lambda _: None)
    with torch._subclasses.FakeTensorMode():
        first, second = (torch.empty(3, device=f"cuda:{number}") for number in range(2))
        graph = torch.fx.experimental.proxy_tensor.make_fx(torch.neg)(second)
    assert "cuda:1 is not supported" in Partition(graph, is_backward=False).refusals["aten.neg.default"]
    signatures = tilewright.compile(parse("g (float[3] x, float[3] z) => (y) { y = Add(x, z) }"), target="cpu").inputs
    with pytest.raises(tilewright.Error, match="input 'x' is not on cuda:0"):
        torch_inputs([second, first], signatures)
