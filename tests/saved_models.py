"""One small model in each language that a saved file can hold. They compute `expected`; the line, its product.

tests/fixtures holds them as each version of the format saved them. Those files never change. For a new version, run

    python tests/saved_models.py
"""

import os
from pathlib import Path

import numpy as np
from onnx_support import parse

import tilewright
from tilewright.saved.container import VERSION

FOLDER = Path(__file__).with_name("fixtures")
WEIGHT = (np.arange(24 * 50, dtype=np.float32).reshape(24, 50) * 37 % 101 - 50) / 256
LINE = "gemm -m 3 -n 50 -k 24"


def expected(x):
    return np.tanh(x @ WEIGHT)


def _onnx():
    return parse("g (float[n, 24] x) => (y) { p = MatMul(x, w)  y = Tanh(p) }", w=WEIGHT)


def _torch():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(24, 50, bias=False), torch.nn.Tanh())
    module[0].weight.data = torch.from_numpy(WEIGHT.T.copy())
    return torch.export.export(module, (torch.zeros(3, 24),), dynamic_shapes=[{0: torch.export.Dim("n", max=99)}])


def _stablehlo():
    import jax
    from jax_support import export

    return export(lambda x: jax.numpy.tanh(x @ WEIGHT), "n, 24")


SOURCES = {"onnx": _onnx, "torch": _torch, "stablehlo": _stablehlo, "miopen": lambda: LINE}

if __name__ == "__main__":
    os.environ["JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX"] = ".*/"
    for language, source in SOURCES.items():
        if not (path := FOLDER / f"{language}-{VERSION}.tw").exists():
            tilewright.compile(source(), target="cpu-avx2").save(path)
