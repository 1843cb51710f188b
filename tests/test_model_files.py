"""Files that are damaged, incomplete, or past a limit, in every format."""

import os
import subprocess
import sys
import zipfile

import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import torch
from jax_support import export
from onnx_support import parse
from support import assert_close, model_of, normal, run

import tilewright
from tilewright.commands.main import main

CPU, X = {"target": "cpu"}, normal(32, 40)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"


class _Shift(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.tensor(X))

    def forward(self, x):
        return x + self.shift


def _write(path):
    """A model that adds X."""
    if path.suffix == ".onnx":
        onnx.save(model_of(lambda b, x: b.Add(x, X), X), path)
    elif path.suffix == ".pt2":
        torch.export.save(torch.export.export(_Shift(), (torch.tensor(X),)), path)
    else:
        exported = export(lambda x: jnp.add(x, X), "32, 40")
        path.write_bytes(exported.mlir_module().encode() if path.suffix == ".mlir" else exported.mlir_module_serialized)
    return path


def _assert_refused(source, pattern):
    with pytest.raises(tilewright.Error, match=pattern):
        tilewright.compile(source, **CPU)


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2", "model.mlir", "model.mlirbc"])
def test_a_file_that_is_not_all_there(tmp_path, name, capsys):
    _assert_refused(path := tmp_path / name, f"{name}.*No such file")
    assert_close(tilewright.compile(_write(path), **CPU)(X)[0], X * 2)
    whole = path.read_bytes()
    for length in [1, 4, *range(30, len(whole) - 40, len(whole) // 9), len(whole) - 3]:
        path.write_bytes(whole[:length])
        _assert_refused(path, name)
    path.write_bytes(POINTER)
    _assert_refused(path, f"{name}' is a Git LFS pointer.*git lfs pull")
    assert main(["compile", str(path), "--target", "cpu"])
    assert "git lfs pull" in capsys.readouterr().err


def test_names_need_not_be_text(tmp_path):
    """Protobuf gives bytes for those that are not UTF-8."""
    proto = parse("g (float[rows, 40] x) => (y) { inner = Neg(x)  y = Neg(inner) }")
    content = proto.SerializeToString().replace(b"inner", b"inn\xe9r").replace(b"rows", b"r\xf6ws")
    (tmp_path / "model.onnx").write_bytes(content)
    assert_close(tilewright.compile(tmp_path / "model.onnx", **CPU)(X)[0], X)


def test_an_exported_program_is_checked_for_damage(tmp_path):
    whole = _write(path := tmp_path / "model.pt2").read_bytes()
    path.write_bytes(whole.replace(X.tobytes()[:16], bytes(16)))
    _assert_refused(path, "is damaged")
    with zipfile.ZipFile(_write(tmp_path / "whole.pt2")) as archive, zipfile.ZipFile(path, "w") as partial:
        for name in (name for name in archive.namelist() if "weights_config" not in name):
            partial.writestr(name, archive.read(name))
    _assert_refused(path, "model.pt2.*weights_config")


@pytest.fixture(params=["initializer", "attribute"])
def with_data_in(request, tmp_path):
    """Writes a model whose data is said to be at some location. It is in `data`, and outside in `../secret`."""
    (folder := tmp_path / "model").mkdir()
    for path in folder / "data", tmp_path / "secret":
        path.write_bytes(X.tobytes())

    def write(location, **entries):
        tensor = onnx.numpy_helper.from_array(X, "shift")
        onnx.external_data_helper.set_external_data(tensor, str(location), **entries)
        tensor.ClearField("raw_data")
        proto = parse("g (float[32, 40] x) => (y) { y = Add(x, shift) }")
        if request.param == "initializer":
            proto.graph.initializer.append(tensor)
        else:
            proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["shift"], value=tensor))
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        return folder / "model.onnx"

    return write


def test_data_beside_the_model_may_be_linked(with_data_in, tmp_path):
    (tmp_path / "model/soft").symlink_to("data")
    (tmp_path / "model/hard").hardlink_to(tmp_path / "model/data")
    for location in ("data", "soft", "hard"):
        assert_close(tilewright.compile(with_data_in(location), **CPU)(X)[0], X * 2)
    (snapshot := tmp_path / "snapshot").mkdir()  # as in Hugging Face's cache
    (snapshot / "model.onnx").symlink_to(with_data_in("weights"))
    (snapshot / "weights").symlink_to("../model/data")
    assert_close(tilewright.compile(snapshot / "model.onnx", **CPU)(X)[0], X * 2)


def test_data_outside_the_models_folder_is_not_read(with_data_in, tmp_path):
    (tmp_path / "model/link").symlink_to("../secret")
    (tmp_path / "model/up").symlink_to("..")
    for location in ("../secret", tmp_path / "secret", "link", "up/secret"):
        _assert_refused(with_data_in(location), "'shift'.* outside the model's folder")


def test_data_that_is_not_all_there(with_data_in, tmp_path):
    os.mkfifo(tmp_path / "model/pipe")
    for location in ("missing", "pipe", "."):
        _assert_refused(with_data_in(location), f"no file '{location}'")
    _assert_refused(with_data_in("data", offset=4, length=X.nbytes), f"which has only {X.nbytes}")
    _assert_refused(with_data_in("data", length=1 << 60), "which has only")
    _assert_refused(with_data_in("data", length=8), "shift")
    _assert_refused(onnx.load(with_data_in("data"), load_external_data=False), "pass the model's path")
    (tmp_path / "model/data").write_bytes(POINTER.ljust(X.nbytes))
    _assert_refused(with_data_in("data"), "data' is a Git LFS pointer")


def _functions(count, body):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    bodies = [*(body.replace("next", f"local.f{n + 1}") for n in range(count)), "y = Neg(x)"]
    functions = (f"{header} f{n} (x) => (y) {{ {text} }}" for n, text in enumerate(bodies))
    return "\n".join(["g (float[2] x) => (y) { y = local.f0(x) }", *functions])


def _loops(depth):
    text = "y0 = Concat <axis = 0> (x0, x0)"
    for n in range(depth):
        body = f"b (int64 i{n}, bool c{n}, float[] x{n}) => (c{n}, y{n}) {{ {text} }}"
        text = f'y{n + 1} = Loop(count, "", x{n + 1}) <body = {body}>'
    return f"g (int64 count, float[2] x{depth}) => (y{depth}) {{ {text} }}"


def _negation(kind, name="main"):
    return f"func.func @{name}(%x: {kind}) -> {kind} {{ %y = stablehlo.negate %x : {kind} return %y : {kind} }}"


def _calls(count):
    kind = "tensor<f32>"
    call = f": ({kind}) -> {kind}"
    functions = (
        f"func.func @{f'f{n}' if n else 'main'}(%x: {kind}) -> {kind} "
        f"{{ %t = call @f{n + 1}(%x) {call} %y = call @f{n + 1}(%t) {call} return %y : {kind} }}"
        for n in range(count)
    )
    return "\n".join([*functions, _negation(kind, f"f{count}")])


_HUGE = "huge = Constant <value_ints = [1000000, 1000000]> ()  wide = Expand(w, huge)"
_PAST_A_LIMIT = {
    f"g (float[{'1, ' * 64}1] x) => (y) {{ y = Relu(x) }}": "65 axes; the limit is 64",
    "g (float[4294967296, 4294967296] x) => (y) { y = Relu(x) }": "elements; the limit",
    "g (float[1] x) => (y) { ones = Expand(one, billion)  y = Reshape(x, ones) }": "entries; the limit is 10,000",
    "g (float[1000000000] x) => (y) { y = SplitToSequence(x) }": "entries; the limit is 10,000",
    "g (float[2, 100000000] x) => (y) { y = Unique <axis = 0> (x) }": "entries; the limit is 10,000",
    "g (float[1, 1000000007, 2] x) => (y) { y = DFT(x) }": "points; the limit",
    _functions(100, "y = next(x)"): "levels of calls and regions; the limit is 64",
    _functions(40, "t = next(x)  y = next(t)"): "the limit is 1,000,000",
    _loops(25): "levels of loops; the limit is 8",
    # These are folded only if that is cheap.
    f"g (float[1] x) => (y) {{ {_HUGE}  most = ReduceMax(wide)  y = Add(x, most) }}": "<Model",
    f"g (float[1, 1000000] x) => (y) {{ {_HUGE}  y = MatMul(x, wide) }}": "<Model",
    "g (float[1] x) => (y) { p = Pad(w, far)  s = Slice(p, zero, two)  n = Neg(s)  y = Add(x, n) }": "<Model",
    _negation(f"tensor<{'1x' * 65}f32>"): "65 axes",
    _negation("tensor<4294967296x4294967296xf32>"): "elements; the limit",
    _calls(40): "the limit is 1,000,000",
    _calls(100): "levels of calls and regions",
    f"func.func @main() attributes {{a = {'[' * 100_000}{']' * 100_000}}} {{ return }}": "levels of brackets",
}
_COMPILE_EACH = """
import resource, sys, tilewright
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sys.argv[1:]:
    try:
        print(tilewright.compile(path, target="cpu"))
    except tilewright.Error as error:
        print(error)
"""


def test_what_is_past_a_limit_is_refused_quickly_and_in_little_memory(tmp_path):
    constants = {"one": [1], "zero": [0], "two": [2], "billion": [10**9], "far": [10**12, 0], "w": normal(10**6)}
    paths = [tmp_path / f"{n}.{'mlir' if text.startswith('func') else 'onnx'}" for n, text in enumerate(_PAST_A_LIMIT)]
    for path, text in zip(paths, _PAST_A_LIMIT, strict=True):
        used = {name: x for name, x in constants.items() if name != "w" or "(w," in text}
        path.write_bytes(text.encode() if path.suffix == ".mlir" else parse(text, **used).SerializeToString())

    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", _COMPILE_EACH, *paths]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    for line, expected in zip(result.stdout.splitlines(), _PAST_A_LIMIT.values(), strict=True):
        assert expected in line


def test_an_exported_program_has_the_same_limits():
    class Spread(torch.nn.Module):
        def forward(self, x):
            return x.expand(1 << 25, 1 << 25).sum()

    _assert_refused(torch.export.export(Spread(), (torch.ones(1),)), "elements; the limit")


def test_a_constant_may_be_too_large_to_hold():
    values, places = (onnx.numpy_helper.from_array(x, "sparse") for x in (normal(1), np.int64([0])))
    proto = parse("g (float[1] x) => (y) { y = Add(x, sparse) }")
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [1 << 23, 1 << 23]))
    _assert_refused(proto, "not enough memory")


def test_a_long_chain_of_shuffles_compiles():
    def shuffled(x, reshape, transpose):
        for _ in range(60):
            x = transpose(reshape(x, [7, 15]))
        return x

    x = normal(15, 7)
    (result,) = run(CPU, lambda b, x: shuffled(x, b.Reshape, b.Transpose), x)
    assert_close(result, shuffled(x, np.reshape, np.transpose))
