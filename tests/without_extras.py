"""What a plain install can do, and what it says when it needs an extra. Run it in an empty folder.

The modules that its arguments name count as missing.
"""

import contextlib
import io
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(sys.argv[1:]))

import numpy as np  # noqa: E402
import onnx.parser  # noqa: E402

import tilewright  # noqa: E402
from tilewright.commands.main import main  # noqa: E402

FIXTURES = Path(__file__).with_name("fixtures")
PROTO = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]> g (float[n] x) => (y) { y = Neg(x) }')
X = np.float32([1, -2])


def command(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(errors):
        if main(arguments):
            raise tilewright.Error(errors.getvalue())


onnx.save(PROTO, "model.onnx")
command("targets")
command("compile", "model.onnx", "-o", "model.tw")
command("run", "model.tw")
command("explain", "model.tw", "--target", "sm_90a")
command("bench", "model.onnx", "--check-only")
assert tilewright.load("model.tw")(X)[0].tolist() == [-1, 2]
assert tilewright.load("model.tw", target="sm_90a", device="sim")(X)[0].tolist() == [-1, 2]
assert tilewright.compile(PROTO, target="sm_90a").program.kernels[0].code.startswith(b"//")

NEEDS = [
    ("tilewright[torch]", lambda: tilewright.compile("model.pt2")),
    ("tilewright[torch]", lambda: tilewright.load(FIXTURES / "torch-1.tw", device="sim")),
    ("tilewright[torch]", lambda: command("run", "model.pt2")),
    ("tilewright[jax]", lambda: tilewright.compile("model.mlir")),
    ("tilewright[jax]", lambda: tilewright.load(FIXTURES / "stablehlo-1.tw", device="sim")),
    ("tilewright[jax]", lambda: tilewright.jit(abs)),
    ("tilewright[jax]", lambda: command("explain", "model.mlir")),
    ("tilewright[cuda]", lambda: tilewright.compile(PROTO, target="cuda")),
    ("tilewright[vulkan]", lambda: tilewright.compile(PROTO, target="vulkan")(X)),
    ("tilewright[cuda]", lambda: tilewright.compile(PROTO, target="sm_90a")(X)),
    ("tilewright[cuda]", lambda: tilewright.load("model.tw", device="cuda")),
    ("tilewright[cuda]", lambda: tilewright.onnx_backend.prepare(PROTO, "CUDA")),
    ("tilewright[cuda]", lambda: command("bench", "model.onnx", "--target", "sm_90a")),
    ("tilewright[cuda]", lambda: command("tune", "model.onnx", "--target", "sm_90a")),
    ("tilewright[amd]", lambda: tilewright.compile(PROTO, target="hip")),
    ("tilewright[amd]", lambda: tilewright.compile(PROTO, target="gfx942")(X)),
    ("onnxruntime", lambda: command("bench", "model.onnx", "--against", "onnxruntime")),
    ("torch", lambda: command("bench", "gemm -m 2 -n 2 -k 2", "--against", "torch")),
]
for number, (package, attempt) in enumerate(NEEDS):
    try:
        attempt()
    except tilewright.Error as error:
        assert f"pip install {package}" in str(error).replace("'", ""), (number, error)
    else:
        raise AssertionError(f"attempt {number} worked without {package}")
print(f"{len(NEEDS)} errors give the install command")
