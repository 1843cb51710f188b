"""MiniLM and ResNet-50 on a Vulkan adapter, beside IREE's Vulkan target on the same one.

    pip install iree-base-compiler iree-base-runtime
    python -m benchmarks.vulkan --iree-target ampere

Both get the same file, with fixed sizes and folded constants. Our time is that of a call from Python, from host arrays
to host arrays. IREE's is from its own benchmark tool, whose inputs and results stay on the adapter, at the better of
two optimisation levels. With several adapters, name one driver in VK_DRIVER_FILES.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

import tilewright
from benchmarks import networks
from benchmarks.tables import markdown, microseconds, row
from tilewright.dtypes import Array
from tilewright.measurement.peers import onnxruntime_peers
from tilewright.measurement.timing import time_model
from tilewright.runtime.vulkan_adapter import open_adapter

_CASES = "MiniLM 1x128", "MiniLM 16x128", "ResNet-50, batch 1", "ResNet-50, batch 16"
_TOLERANCE = 1e-4
_LEAST_OPSET = 17  # that IREE imports


def _cases(random_weights: bool) -> Iterator[tuple[str, onnx.ModelProto, list[Array]]]:
    for network in networks.minilm(random_weights), networks.resnet(random_weights, (1, 16)):
        for name in filter(network.cases.__contains__, _CASES):
            inputs = [tensor.numpy() for tensor in network.cases[name]]
            yield name, _with_fixed_sizes(network.proto, inputs), inputs


def _with_fixed_sizes(source: onnx.ModelProto, inputs: Sequence[Array]) -> onnx.ModelProto:
    proto = onnx.load_from_string(source.SerializeToString())
    for declared, array in zip(proto.graph.input, inputs, strict=True):
        make_input_shape_fixed(proto.graph, declared.name, array.shape)
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # standard ops only
        options.optimized_model_filepath = f"{folder}/model.onnx"
        onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)


def _output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _compile_with_iree(proto: onnx.ModelProto, target: str, level: str, folder: Path) -> None:
    """To `model.vmfb`, with the weights in `weights.irpa`."""
    source, imported = folder / "model.onnx", folder / "model.mlir"
    onnx.save(proto, source)
    weights = "--externalize-params", f"--save-params-to={folder}/weights.irpa"
    _output_of("iree-import-onnx", source, f"--opset-version={_LEAST_OPSET}", *weights, "-o", imported)
    flags = "--iree-hal-target-device=vulkan", f"--iree-vulkan-target={target}", f"--iree-opt-level={level}"
    _output_of("iree-compile", imported, *flags, "-o", folder / "model.vmfb")


def _run_with_iree(folder: Path, function: str, inputs: Sequence[Array]) -> tuple[Array, float]:
    """The result, and the least of some mean times in seconds."""
    flags = ["--device=vulkan", f"--module={folder}/model.vmfb", f"--parameters=model={folder}/weights.irpa"]
    flags.append(f"--function={function}")
    for number, array in enumerate(inputs):
        np.save(path := folder / f"input{number}.npy", array)
        flags.append(f"--input=@{path}")
    _output_of("iree-run-module", *flags, f"--output=@{folder}/output.npy")
    flags += "--benchmark_min_time=0.1s", "--benchmark_repetitions=3", "--benchmark_format=json", "--time_unit=us"
    runs = json.loads(_output_of("iree-benchmark-module", *flags))["benchmarks"]
    return np.load(folder / "output.npy"), min(x["real_time"] for x in runs if x["run_type"] == "iteration") / 1e6


def _cells(name: str, proto: onnx.ModelProto, inputs: Sequence[Array], iree_target: str) -> Sequence[str]:
    (reference,) = onnxruntime_peers(proto, [x.name for x in proto.graph.input], "cpu").values()
    (expected,), model = reference(*inputs), tilewright.compile(proto, target="vulkan")

    def error(found: Array) -> float:
        return float(np.abs(found - expected).max() / np.abs(expected).max())

    def with_iree(level: str) -> tuple[Array, float]:
        with tempfile.TemporaryDirectory() as folder:
            _compile_with_iree(proto, iree_target, level, Path(folder))
            return _run_with_iree(Path(folder), proto.graph.name, inputs)

    if not (our_error := error(model(*inputs)[0])) <= _TOLERANCE:
        raise tilewright.Error(f"{name} differs from ONNX Runtime by {our_error:.1e}")
    (ours,), (result, theirs) = time_model(model, inputs), min(map(with_iree, ("O0", "O3")), key=lambda run: run[1])
    return row(name, microseconds(ours), f"{our_error:.0e}", microseconds(theirs), f"{error(result):.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iree-target", required=True, help="its name for the adapter, such as ampere or rdna3")
    parser.add_argument("--random-weights", action="store_true", help="build the models without downloading them")
    arguments = parser.parse_args()
    rows = [_cells(*case, arguments.iree_target) for case in _cases(arguments.random_weights)]
    print(markdown(["Model", "Tilewright", "Its error", "IREE", "Its error"], rows))
    print(f"\nIn microseconds, on {open_adapter().name}.")


if __name__ == "__main__":
    main()
