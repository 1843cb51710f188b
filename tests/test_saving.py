"""`Model.save` and `tilewright.load`."""

import itertools
import json
import os
import resource
import subprocess
import sys
import warnings
import zipfile
from io import BytesIO

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from google.protobuf.message import DecodeError
from jax_support import export
from onnx_support import parse
from saved_models import FOLDER, SOURCES, WEIGHT, expected
from support import assert_all_close, assert_close, model_of, normal

import tilewright
from tilewright import api, devices
from tilewright.commands.main import main
from tilewright.frontends.onnx.wire import parse_model
from tilewright.saved import container, contents
from tilewright.saved.weights import Weight, shared_with

X = normal(3, 24)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tw"


def _saved(source, path, **options):
    model = tilewright.compile(source, **{"target": "cpu", **options})
    model.save(path)
    return model


def _without_compiling(path, *inputs, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(api, "compile")
        return tilewright.load(path, **options)(*inputs)


def _check(model, language):
    if language == "miopen":
        assert_close(model(X, WEIGHT)[0], X @ WEIGHT)
    else:
        assert_close(model(X)[0], expected(X))


@pytest.mark.parametrize("language", SOURCES)
def test_every_source_loads_as_it_was_and_compiles_for_another_device(language, path, gpu):
    inputs = (X, WEIGHT) if language == "miopen" else (X,)
    model = _saved(SOURCES[language](), path)
    assert_all_close(_without_compiling(path, *inputs), model(*inputs), 0)
    moved = tilewright.load(path, **gpu)
    assert (moved.target, moved.inputs, moved.outputs) == (gpu["target"], model.inputs, model.outputs)
    _check(moved, language)
    moved.save(path)  # over the file that it has mapped
    _check(tilewright.load(path, target="cpu"), language)


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
@pytest.mark.parametrize("language", SOURCES)
def test_the_files_of_every_release_still_load(language, version):
    _check(tilewright.load(FOLDER / f"{language}-{version}.tw"), language)


def test_loading_imports_neither_the_compiler_nor_a_framework(path):
    _saved(SOURCES["torch"](), path)
    script = "import sys, tilewright; tilewright.load(sys.argv[1])([[0.0] * 24]); print(*sys.modules)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    modules = set(subprocess.check_output([sys.executable, "-c", script, path], env=environment, text=True).split())
    assert "tilewright.runtime" in modules
    assert not modules & {"onnx", "torch", "jax", "ml_dtypes", "tilewright.graph", "tilewright.backends"}


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "vulkan"])
def test_a_program_for_a_gpu_is_stored_exactly(target, path):
    model = _saved(SOURCES["onnx"](), path, target=target, precision="bf16")
    program = contents.read(path).program
    assert repr(program) == repr(model.program)
    assert [x.tobytes() for x in program.constants] == [x.tobytes() for x in model.program.constants]
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaded = tilewright.load(path)
    assert loaded.target == target or devices.hardware_problem(devices.TARGETS[target])
    assert any("will run elsewhere" in str(x.message) for x in caught) == (loaded.device != model.device)
    assert_close(loaded(X)[0], expected(X), 1e-2)


def test_code_for_a_feature_that_this_cpu_lacks_never_runs(path):
    saved = tilewright.compile(SOURCES["onnx"](), target="cpu").contents()
    contents.write(path, saved._replace(features=saved.features + ",+amx-imagined"))
    with pytest.raises(AttributeError, match="compile"):
        _without_compiling(path, X)
    _check(tilewright.load(path), "onnx")


@pytest.mark.parametrize("change", [{"release": "an earlier one"}, {"target": "one that is gone"}])
def test_another_release_compiles_again_with_the_same_settings(change, path):
    model = tilewright.compile(SOURCES["onnx"](), target="cpu", precision="bf16", sizes={"n": 3})
    contents.write(path, model.contents()._replace(**change))
    with pytest.raises(AttributeError, match="compile"):
        _without_compiling(path, X)
    loaded = tilewright.load(path, target="cpu")
    assert loaded.inputs == model.inputs
    assert_close(loaded(X)[0], model(X)[0], 0)


def test_control_flow_and_computed_sizes(path):
    text = """g (float[n] x, float[3] b, int64 count) => (y, z) {
        y = Loop(count, "", b) <body = step (int64 i, bool going, float[3] old) => (going, new) { new = Add(old, b) }>
        found = NonZero(x)  at = Cast <to = 1> (found)  z = Add(at, b) }"""
    _saved(parse(text), path)
    y, z = _without_compiling(path, [1, 0, 1, 1], [1, 2, 3], 4)
    assert (y.tolist(), z.tolist()) == ([5, 10, 15], [[1, 4, 6]])
    assert tilewright.load(path)([0, 1], [1, 2, 3], 0)[1].tolist() == [[2, 3, 4]]  # a computed size of 1 broadcasts


def test_a_call_that_breaks_an_assumption_compiles_again(path):
    _saved(parse("g (float[n, 24] x, float[m, 50] b) => (y) { p = MatMul(x, w)  y = Add(p, b) }", w=WEIGHT), path)
    model, b = tilewright.load(path), normal(1, 50)
    path.unlink()
    assert_close(model(X, b)[0], X @ WEIGHT + b)
    with pytest.raises(tilewright.Error, match="does not work with"):
        model(X, normal(2, 50))


def test_a_saved_torch_program_keeps_its_range(path):
    _saved(SOURCES["torch"](), path)
    with pytest.raises(tilewright.Error, match="was exported for the range"):
        tilewright.load(path)(normal(100, 24))


def test_a_model_that_only_a_call_can_compile(path):
    _saved(parse("g (float[2, 3] x, int64[1] axes) => (y) { y = ReduceSum <keepdims = 0> (x, axes) }"), path)
    for axis in range(2):
        assert_close(tilewright.load(path)(normal(2, 3), [axis])[0], normal(2, 3).sum(axis))


def test_a_torch_program_needs_no_pickle_and_none_of_its_classes(path):
    class Result(tuple):
        pass

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.unused = torch.nn.BatchNorm1d(4).eval(), torch.nn.Linear(2, 2)
            self.register_buffer("shift", torch.tensor(2.0, dtype=torch.bfloat16), persistent=False)

        def forward(self, x, power, *, scale):
            with torch.no_grad():
                y = self.norm(x) ** power + torch.tensor([1.0, 2, 3, 4])
            return Result([y * scale + self.shift, x.sum(0)])

    torch.utils._pytree.register_pytree_node(Result, lambda x: (list(x), None), lambda x, _: Result(x))
    network, x, scale = Network(), torch.from_numpy(normal(5, 4)), torch.tensor(3.0)
    model = tilewright.compile(torch.export.export(network, (x, 2), {"scale": scale}), target="cpu")
    wanted = [y.numpy() for y in network(x, 2, scale=scale)]
    network.shift.add_(1)
    model.save(path)
    assert_all_close(tilewright.compile(path, target="cpu")(x, scale=scale), wanted)
    with zipfile.ZipFile(BytesIO(contents.read(path).source.graph)) as archive:
        assert not any(archive.read(name).startswith((b"PK", b"\x80")) for name in archive.namelist())


def test_stablehlo_text_becomes_bytecode(path, tmp_path):
    function = lambda x: jax.scipy.special.erf(x @ WEIGHT) * 1j  # noqa: E731
    (text := tmp_path / "model.mlir").write_text(jax.jit(function).lower(X).as_text())
    _saved(text, path)
    text.unlink()
    assert contents.read(path).source.graph.startswith(b"ML\xefR")
    assert_close(tilewright.compile(path, target="cpu")(X)[0].imag, function(X).imag)


def _large_source(language):
    if language == "stablehlo":
        return export(lambda x: x @ normal(300, 500) @ normal(500, 300), "n, 300")
    if language == "torch":
        module = torch.nn.Sequential(torch.nn.Conv2d(50, 100, (3, 5)), torch.nn.Linear(450, 500))
        return torch.export.export(module, (torch.zeros(1, 50, 4, 454),))
    return model_of(_projections, normal(40, 200))


def _projections(b, x):
    """Three of them are stacked."""
    queries, keys, values, last = (b.weight(200, 384) for _ in range(4))
    scores = b.MatMul(b.MatMul(x, queries), b.Transpose(b.MatMul(x, keys)))
    return b.MatMul(b.MatMul(b.Softmax(scores), b.MatMul(x, values)), b.Transpose(last))


@pytest.mark.parametrize("language", ["onnx", "torch", "stablehlo"])
def test_weights_are_stored_once_and_mapped(language, path):
    model = _saved(_large_source(language), path)
    assert path.stat().st_size < 1.25 * 4 * 300_000
    again = tilewright.compile(path, target="cpu")
    assert [x.tobytes() for x in again.program.constants] == [x.tobytes() for x in model.program.constants]
    assert not any(x.flags.writeable or x.ctypes.data % 64 for x in tilewright.load(path).program.constants)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, ml_dtypes.bfloat16])
def test_a_weight_is_shared_only_where_every_bit_agrees(dtype):
    weight = (normal(10, 1, 3, 70) * 9).astype(dtype)
    padded = np.pad(weight.transpose(3, 2, 0, 1), [(0, 10), (0, 0), (0, 0), (0, 0)])
    packed = padded.reshape(5, 16, 30).swapaxes(1, 2).flatten()
    swapped = packed.copy()
    swapped[[packed.argmin(), packed.argmax()]] = packed.max(), packed.min()
    for constants, home in ([swapped, packed], packed), ([swapped], weight):
        found = shared_with(constants, {"w": Weight.of(weight)})["w"]
        assert np.shares_memory(found.array, home)
        assert found.unpacked().tobytes() == weight.tobytes()


@pytest.mark.parametrize("external", [False, True])
def test_an_onnx_file_is_not_needed_once_it_is_read(external, path, tmp_path):
    (folder := tmp_path / "source").mkdir()
    text = "g (float[n, 24] x, float[m, 50] b) => (y, z) { p = MatMul(x, w)  y = Add(p, b)  z = Mul(table, b) }"
    proto = parse(text, w=WEIGHT, table=(table := normal(32, 1, 50)))
    onnx.save(proto, folder / "model.onnx", save_as_external_data=external)
    model = tilewright.compile(folder / "model.onnx", target="cpu", precision="bf16")
    for file in folder.iterdir():
        file.write_bytes(b"")
    model.save(path)
    for again, b in itertools.product([model, tilewright.compile(path, target="cpu")], [normal(3, 50), normal(1, 50)]):
        assert_all_close(again(X, b), [X @ WEIGHT + b, table * b], 1e-2)


def test_an_onnx_file_is_parsed_as_protobuf_would_parse_it():
    whole = SOURCES["onnx"]().SerializeToString()
    generator, places = np.random.default_rng(0), [*range(150), *range(len(whole) - 150, len(whole))]
    changed = (whole[:at] + generator.bytes(1) + whole[at + 1 :] for at in places)
    for data in whole, whole + whole, *changed, *(whole[:at] for at in places):
        try:
            proto, found = parse_model(memoryview(data))
        except DecodeError:
            with pytest.raises(DecodeError):
                onnx.ModelProto.FromString(data)
            continue
        for tensor, raw in zip(proto.graph.initializer, found, strict=True):
            if raw is not None:
                tensor.raw_data = raw.tobytes()
        assert proto == onnx.ModelProto.FromString(data)


def test_any_damage_is_an_error(path):
    _saved(SOURCES["onnx"](), path)
    whole = path.read_bytes()
    places = [*range(40), *range(40, len(whole), 997), len(whole) - 1]
    flipped = (whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in places)
    for damaged in (*flipped, *(whole[:at] for at in places), whole + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(tilewright.Error, match=r"is damaged or cut short|is not a saved model"):
            tilewright.load(path)


def test_errors_name_the_cause(path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", container.VERSION + 1)
        model = _saved(SOURCES["onnx"](), path)
    for call, argument, message in [
        (tilewright.load, path, "upgrade tilewright"),
        (tilewright.load, tmp_path / "missing.tw", "No such file"),
        (tilewright.load, tmp_path, "Is a directory"),
        (tilewright.load, 3, "pass the path"),
        (model.save, tmp_path, "not a regular file"),
        (model.save, tmp_path / "missing" / "model.tw", "No such file"),
        (model.save, BytesIO(), "pass a path"),
    ]:
        with pytest.raises(tilewright.Error, match=message):
            call(argument)


def test_a_save_replaces_the_file_whole_or_not_at_all(path):
    model = _saved(SOURCES["onnx"](), path)
    path.chmod(0o600)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(tilewright.Error, match="cannot write"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [x.read_bytes() for x in path.parent.iterdir()] == [before]
    model.save(path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o600)


def test_the_commands_save_and_run(path, capsys):
    assert main(["compile", SOURCES["miopen"](), "--target", "cpu", "-o", str(path)]) == 0
    capsys.readouterr()
    results = []
    for source in SOURCES["miopen"](), str(path):
        assert main(["run", source, "--target", "cpu", "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1]
    assert main(["bench", str(path), "--check-only"]) == 0
    assert main(["run", str(path), "--precision", "bf16"]) == 1
    assert "keeps its own precision" in capsys.readouterr().err
