"""Times the first call of BERT-base and ResNet-50 under `torch.compile`, beside Inductor.

Each figure comes from a fresh process with empty caches. What `aot_eager` takes is tracing, which every backend pays.
"""

import argparse
import multiprocessing
import os
import pkgutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

_BACKEND = "tilewright.torch_backend.backend:compile_module"
_CACHES = "TILEWRIGHT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"


def _bert(device: str, dtype: torch.dtype) -> tuple[Any, torch.Tensor]:
    model = transformers.BertModel(transformers.BertConfig())
    return model.to(device, dtype), torch.randint(30000, (1, 128), device=device)


def _resnet(device: str, dtype: torch.dtype) -> tuple[Any, torch.Tensor]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    image = torch.randn(1, 3, 224, 224)
    return tuple(x.to(device, dtype, memory_format=torch.channels_last) for x in (model, image))


_MODELS = {"BERT-base": _bert, "ResNet-50": _resnet}


def _first_call(name: str, backend: str, device: str, freeze: bool) -> float:
    model, x = _MODELS[name](device, torch.bfloat16 if device == "cuda" else torch.float32)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ.update({variable: f"{folder}/{variable}" for variable in _CACHES})
        expected = model.eval()(x)[0].cpu()
        started = time.perf_counter()
        if backend == "tilewright":
            ours = pkgutil.resolve_name(_BACKEND)
            compiled = torch.compile(model, backend=ours, options={"strict": True, "freeze": freeze})
        else:
            options = {"freezing": freeze} if backend == "inductor" else None
            compiled = torch.compile(model, backend=backend, options=options)
        found = compiled(x)[0].cpu()
        seconds = time.perf_counter() - started
    assert (found - expected).norm() <= 0.1 * expected.norm(), f"{backend} gives a wrong result for {name}"
    return seconds


def _in_a_fresh_process(*arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_call, *arguments).result()


def main() -> None:
    from benchmarks.tables import markdown, row  # it imports Tilewright, which a timed process must do on the clock

    pkgutil.resolve_name(_BACKEND)  # leaves the bytecode that an installed package has
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="float32 on the CPU, else bfloat16")
    parser.add_argument("--freeze", action="store_true", help="make the weights constants, in Inductor too")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many processes")
    arguments = parser.parse_args()

    rows = []
    for name in _MODELS:
        tracing, inductor, ours = (
            statistics.median(
                _in_a_fresh_process(name, backend, arguments.device, arguments.freeze) for _ in range(arguments.repeats)
            )
            for backend in ("aot_eager", "inductor", "tilewright")
        )
        share = (ours - tracing) / (inductor - tracing)
        rows.append(row(name, *(f"{seconds:.1f} s" for seconds in (tracing, inductor, ours)), f"{share:.2f}"))
    print(markdown(("Model", "`aot_eager`", "Inductor", "Tilewright", "Share of Inductor's, beyond tracing"), rows))


if __name__ == "__main__":
    main()
