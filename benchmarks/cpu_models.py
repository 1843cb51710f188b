"""Times whole ONNX models on the CPU, in turn with ONNX Runtime, and prints a table of docs/cpu.md.

Each model is compiled once with its sizes dynamic, and its results are checked first. Models are downloaded or exported
into the folder, where later runs find them. TILEWRIGHT_THREADS sets the threads of both contenders.
"""

import argparse
import functools
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.quantization import quantize_dynamic

import tilewright
from benchmarks import networks
from benchmarks.tables import machine, markdown, row
from suites import onnx_models
from tilewright.measurement.peers import Peer, onnxruntime_peers
from tilewright.measurement.timing import time_model

Cases = dict[str, list[Any]]
FOLDER = Path(tempfile.gettempdir(), "tilewright-onnx-models")
# Of the error's norm, against that of ONNX Runtime's output. One scale for a whole tensor magnifies every rounding, so
# on a quantised file its own results differ by 0.15 from one level of optimisation to another.
_TOLERANCES = {"f32": 1e-4, "bf16": 0.05, "int8": 0.1, "quantised": 0.3}


def _saved(folder: Path, name: str, build: Callable[[], networks.Network], *wanted: str) -> tuple[Path, Cases]:
    path, inputs = folder / f"{name}.onnx", folder / f"{name}.inputs"
    if not inputs.exists():
        with torch.no_grad():
            network = build()
        onnx.save(network.proto, path)
        inputs.write_bytes(pickle.dumps({case: [x.numpy() for x in xs] for case, xs in network.cases.items()}))
    cases = pickle.loads(inputs.read_bytes())
    return path, {case: cases[case] for case in wanted or cases}


def _stock(folder: Path, name: str, cases: Cases) -> tuple[Path, Cases]:
    return Path(onnx_models.MODELS[name][0](folder)[0]), cases


_IMAGE, _MELS = onnx_models.normal(1, 3, 224, 224), onnx_models.normal(1, 80, 3000)
_PHONEMES = [onnx_models.tokens(1, 50, limit=60), np.array([50]), np.float32([0, 1, 0])]
MODELS: dict[str, Callable[[Path], tuple[Path, Cases]]] = {
    "minilm": lambda folder: _saved(
        folder, "minilm", lambda: networks.minilm(False), "MiniLM 1x16", "MiniLM 1x128", "MiniLM 16x128"
    ),
    "resnet": lambda folder: _saved(folder, "resnet", lambda: networks.resnet(False, (1,))),
    "gpt2": lambda folder: _saved(folder, "gpt2", lambda: networks.gpt2(False), "GPT-2, 1 token after 128"),
    "vit": lambda folder: _stock(folder, "vit", {"ViT-B/16, batch 1": [_IMAGE]}),
    "whisper": lambda folder: _stock(folder, "whisper", {"Whisper-tiny, 30 s": [_MELS, onnx_models.tokens(1, 16)]}),
    "piper": lambda folder: _stock(folder, "piper", {"Piper, 50 phonemes": _PHONEMES}),
    "mobilenet": lambda folder: _saved(folder, "mobilenet", networks.mobilenet),
}


def quantized(path: Path, folder: Path, name: str) -> Path:
    """As ONNX Runtime's dynamic quantisation leaves it."""
    if not (result := folder / f"{name}-int8.onnx").exists():
        proto = onnx.load(path)
        del proto.graph.value_info[:]  # the quantiser transposes some weights, and then trips over their old shapes
        quantize_dynamic(proto, result)
    return result


def _rows(name: str, folder: Path, target: str, precisions: Sequence[str]) -> Iterator[Sequence[str]]:
    path, cases = MODELS[name](folder)

    @functools.cache
    def peer(source: Path) -> Peer:
        return onnxruntime_peers(source, [x.name for x in model.inputs], "cpu")["onnxruntime"]

    for precision in precisions:
        theirs = quantized(path, folder, name) if precision in ("int8", "quantised") else path
        source, option = (theirs, "f32") if precision == "quantised" else (path, precision)
        model = tilewright.compile(source, target=target, precision=option)
        for case, inputs in cases.items():
            error = onnx_models.error_of(model(*inputs)[0], peer(source)(*inputs)[0])
            if not error <= _TOLERANCES[precision]:
                raise tilewright.Error(f"{case} in {precision} differs from ONNX Runtime by {error:.1e}")
            times = time_model(model, inputs, [peer(theirs)])
            yield row(
                case, precision, f"{error:.0e}", *(f"{x * 1e3:.2f}" for x in times), f"{times[1] / times[0]:.2f}x"
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_models", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument(
        "--precisions",
        nargs="+",
        default=["f32"],
        choices=_TOLERANCES,
        help="int8 is timed against ONNX Runtime's dynamic quantisation, and with 'quantised' both run that file",
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = [
        x for name in options.names or MODELS for x in _rows(name, options.folder, options.target, options.precisions)
    ]
    print(markdown(("Model", "Precision", "Error", "Tilewright, ms", "ONNX Runtime, ms", "Speed-up"), rows))
    print(f"\n{machine('cpu')}")


if __name__ == "__main__":
    main()
