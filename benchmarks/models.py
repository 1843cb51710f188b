"""Whole models on the GPU, beside eager PyTorch. Each is compiled once."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

import tilewright
from benchmarks import networks
from benchmarks.tables import machine, markdown, microseconds, row
from tilewright.measurement.peers import Peer, onnxruntime_peers
from tilewright.measurement.timing import time_model

# Of the largest difference from ONNX Runtime, over the largest magnitude of an output if that is more than 1.
_TOLERANCES = {"f32": 1e-4, "bf16": 5e-2}


def table(random_weights: bool) -> str:
    builders = (
        lambda: networks.minilm(random_weights),
        lambda: networks.resnet(random_weights, (1, 64)),
        lambda: networks.gpt2(random_weights),
    )
    with torch.no_grad():
        rows = [cells for build in builders for cells in _rows(build())]
    header = "Model", "Precision", "Largest difference", "Tilewright", "PyTorch eager", "Speed-up"
    return f"{markdown(header, rows)}\n\n{'Random' if random_weights else 'Trained'} weights. {machine('cuda')}"


def _rows(network: networks.Network) -> Iterator[Sequence[str]]:
    (reference,) = onnxruntime_peers(network.proto, [x.name for x in network.proto.graph.input], "cpu").values()
    cases = {name: [tensor.numpy() for tensor in tensors] for name, tensors in network.cases.items()}
    expected = {name: reference(*inputs) for name, inputs in cases.items()}
    for precision in ("f32", "bf16"):
        model = tilewright.compile(network.proto, target="cuda", precision=precision)
        peers = [_eager(network.vision, precision)] if network.vision else []
        for name, inputs in cases.items():
            difference = _checked_difference(name, model(*inputs), expected[name], _TOLERANCES[precision])
            ours, *theirs = time_model(model, inputs, peers)
            comparison = (microseconds(theirs[0]), f"{theirs[0] / ours:.2f}x") if theirs else ("", "")
            yield row(name, precision, f"{difference:.0e}", microseconds(ours), *comparison)


def _checked_difference(name: str, found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> float:
    differences = [np.abs(x - y).max() for x, y in zip(found, expected, strict=True)]
    if not all(x <= tolerance * max(1, np.abs(y).max()) for x, y in zip(differences, expected, strict=True)):
        raise tilewright.Error(f"{name} differs from ONNX Runtime by {max(differences):.1e}")
    return float(max(differences))


def _eager(module: torch.nn.Module, precision: str) -> Peer:
    """The peer gets its image in the type and layout that it likes best, converted outside the time."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    layout = torch.channels_last if precision == "bf16" else torch.contiguous_format
    module = copy.deepcopy(module).to("cuda", dtype, memory_format=layout)
    converted: dict[torch.Size, torch.Tensor] = {}

    def call(image: torch.Tensor) -> Any:
        if image.shape not in converted:
            converted[image.shape] = image.to(dtype, memory_format=layout)
        return module(converted[image.shape])

    return call
