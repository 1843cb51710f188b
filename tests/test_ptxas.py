"""NVIDIA's assembler takes our PTX without spills or lost overlap, and the hot loops have the right instructions."""

import functools
import importlib.metadata
import re
import shutil
import subprocess

import networks
import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import Builder

import tilewright


@functools.cache
def _ptxas():
    wheels = importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    paths = (file.locate() for wheel in wheels for file in wheel.files if file.name == "ptxas")
    path = next(paths, None) or shutil.which("ptxas")
    assert path, "ptxas is missing; install nvidia-cuda-nvcc"
    return path


def _model(function, *shapes, dtype=np.float32):
    b = Builder()
    return b.model(function(b, *(b.input(f"x{n}", shape, dtype) for n, shape in enumerate(shapes))))


def _matmul(rows, columns, depth, dtype):
    return _model(lambda b, x, y: b.Gemm(x, y, transB=1), [rows, depth], [columns, depth], dtype=dtype)


def _convolution(padding, dtype):
    """Channels last, so that the convolution is the only kernel."""

    def function(b, x):
        y = b.Conv(b.Transpose(x, perm=[0, 3, 1, 2]), b.weight(128, 128, 3, 3, dtype=dtype), pads=[padding] * 4)
        return b.Transpose(y, perm=[0, 2, 3, 1])

    side = 30 - 2 * padding
    return _model(function, [32, side, side, 128], dtype=dtype)


def _bottlenecks(b, x):
    return networks.bottleneck(b, networks.bottleneck(b, x, 256, 512, stride=2), 512, 512)


def _attention(b, query, key, value):
    return b.MatMul(b.Softmax(b.MatMul(query, b.Transpose(key, perm=[0, 1, 3, 2]))), value)


MODELS = {
    "bf16 4096": lambda: _matmul(4096, 4096, 4096, bfloat16),
    "f32 4096": lambda: _matmul(4096, 4096, 4096, np.float32),
    "f16 plain": lambda: _model(lambda b, x, y: b.MatMul(x, y), [2048, 2048], [2048, 2048], dtype=np.float16),
    "bf16 odd": lambda: _matmul(1009, 331, 577, bfloat16),
    "f32 odd": lambda: _matmul(1009, 331, 577, np.float32),
    "bf16 deep": lambda: _matmul(64, 64, 65536, bfloat16),
    "bf16 batched": lambda: _model(lambda b, x, y: b.MatMul(x, y), ["b", "n", 64], ["b", 64, "n"], dtype=bfloat16),
    "bf16 linear": lambda: _model(lambda b, x: b.Gelu(networks.linear(b, x, 384, 1536)), ["batch", "length", 384]),
    "bf16 bottlenecks": lambda: _model(_bottlenecks, [64, 256, 56, 56]),
    "f32 bottlenecks": lambda: _model(_bottlenecks, [8, 256, 56, 56]),
    "bf16 stem": lambda: _model(lambda b, x: networks.convolution_with_norm(b, x, 3, 64, 7, 2), [64, 3, 224, 224]),
    "bf16 attention": lambda: _model(_attention, *[[8, 12, "length", 128]] * 3),
    "f32 attention": lambda: _model(_attention, *[[8, 12, 1000, 64]] * 3),
    "bf16 perceptron": lambda: _model(
        lambda b, x: networks.linear(b, b.Gelu(networks.linear(b, x, 96, 384)), 384, 96), [50000, 96]
    ),
    "softmax": lambda: _model(lambda b, x: b.Softmax(x), ["rows", "columns"]),
    "layer norm": lambda: _model(lambda b, x: networks.spelled_out_layer_norm(b, x, 768), [4096, 768]),
    "position": lambda: _model(lambda b, x: b.ArgMax(x, axis=1), [4, 1_000_003]),
    "power": lambda: _model(lambda b, x, y: b.Pow(x, y), [1009, 331], [331], dtype=np.float16),
    "pool": lambda: _model(lambda b, x: b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), [8, 64, 112, 112]),
    "narrowing": lambda: _model(lambda b, x: b.CastLike(b.Transpose(x), np.float16(0)), [77, 91], dtype=np.float64),
}


def _ptx(proto, target="sm_90a", **options):
    code = (kernel.code.decode() for kernel in tilewright.compile(proto, target=target, **options).program.kernels)
    return list(dict.fromkeys(code))


_OLDER = [
    ("sm_80", "bf16 4096"),
    ("sm_80", "bf16 bottlenecks"),
    ("sm_80", "f32 odd"),
    ("sm_86", "bf16 odd"),
    ("sm_89", "f16 plain"),
    ("sm_89", "bf16 linear"),
    ("sm_89", "softmax"),
]


@pytest.mark.parametrize(("target", "name"), [*(("sm_90a", name) for name in MODELS), *_OLDER])
def test_it_assembles_cleanly(tmp_path, target, name):
    for ptx in _ptx(MODELS[name](), target, precision="bf16" if name.startswith("bf16") else None):
        (tmp_path / "kernel.ptx").write_text(ptx)
        command = [_ptxas(), f"--gpu-name={target}", "--verbose", "kernel.ptx", "--output-file=kernel.cubin"]
        result = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert result.returncode == 0, result.stdout
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", result.stdout)) == {"0"}, result.stdout
        assert not re.search("Potential Performance Loss|serialized", result.stdout), result.stdout


def _reduction_loop(ptx, instruction):
    """The shortest stretch from a label to a branch back to it that has `instruction`."""
    loops = (
        ptx[start : branch.end()]
        for branch in re.finditer(r"\bbra(?:\.uni)?\s+(\S+);", ptx)
        if (start := ptx.index(f"{branch[1]}:")) < branch.start()
    )
    return min((loop for loop in loops if instruction in loop), key=len)


def test_a_large_matmul_uses_the_copy_engine_and_the_matrix_unit():
    (ptx,) = _ptx(MODELS["bf16 4096"]())
    assert "cp.async.bulk.tensor" in ptx
    assert "ld.global" not in ptx
    assert "fma." not in _reduction_loop(ptx, "wgmma.mma_async")


def test_a_large_matmul_on_sm_80_keeps_copies_in_flight():
    (ptx,) = _ptx(MODELS["bf16 4096"](), "sm_80")
    loop = _reduction_loop(ptx, "mma.sync")
    assert re.search(r"cp.async.wait_group [1-9].*ldmatrix.*cp.async.cg", loop, re.DOTALL)
    assert len(re.findall(r"\bbra\b", loop)) <= 2
    assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) <= {"st.global.v4.b32", "st.global.v2.b64"}
    assert "griddepcontrol" not in ptx


def test_a_float32_matmul_stays_in_float32():
    (ptx,) = _ptx(MODELS["f32 4096"]())
    assert "fma.rn.f32" in ptx
    assert not re.search("mma|tf32", ptx)


@pytest.mark.parametrize(
    ("dtype", "instructions"),
    [(bfloat16, ["wgmma.mma_async", "cp.async.bulk.tensor.4d.shared"]), (np.float32, ["fma.rn.f32"])],
    ids=["bf16", "f32"],
)
def test_padding_adds_no_branch_to_the_reduction_loop(dtype, instructions):
    (plain,), (padded,) = (_ptx(_convolution(padding, dtype), split="off") for padding in (0, 1))
    for instruction in instructions:
        branches = [len(re.findall(r"\bbra\b", _reduction_loop(ptx, instruction))) for ptx in (padded, plain)]
        assert branches[0] <= branches[1]
