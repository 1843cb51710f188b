"""Whole PyTorch models on the GPU: eager mode, Inductor and Tilewright, in graph replay and in plain calls.

A workload file defines `MODELS`, which maps names to functions. Each returns a function, its inputs and its module, in
bfloat16. A module in training mode is timed with its gradients. The file may list names in `UNFROZEN`, whose weights
stay variable. `MODES` may give a model more peers: Inductor's "max-autotune" and "reduce-overhead" modes.

Each contender has a process of its own. Those of several models compile at once, and then take the GPU in turn.
"""

import multiprocessing
import runpy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from torch.utils._pytree import tree_leaves

from benchmarks.tables import machine, markdown, microseconds, row, summary
from tilewright.measurement.gpu_timing import median_seconds
from tilewright.runtime.cuda import driver
from tilewright.torch_backend.backend import compile_module

_MODES = {"inductor": None, "max-autotune": "max-autotune-no-cudagraphs", "reduce-overhead": "reduce-overhead"}
_CALLS = 20
_MODELS_AT_ONCE = 7
_SAMPLE = 1 << 20  # of a result's elements, evenly spaced


class Measured(NamedTuple):
    result: torch.Tensor
    replay: float
    call: float
    memory: int
    reference: torch.Tensor | None  # in float32, from the eager process


def _compiled(function: Callable[..., Any], contender: str, freeze: bool) -> Callable[..., Any]:
    if contender == "eager":
        return function
    if contender == "tilewright":
        options = {"strict": True, "freeze": freeze}
        return torch.compile(function, backend=compile_module, options=options, dynamic=False, fullgraph=True)
    torch._inductor.config.freezing = freeze
    return torch.compile(function, mode=_MODES[contender], dynamic=False, fullgraph=True)


def _sampled(results: Any) -> torch.Tensor:
    flat = torch.cat([x.detach().flatten().float() for x in tree_leaves(results)])
    return flat[:: flat.numel() // _SAMPLE | 1].cpu()


def _measure(path: Path, name: str, contender: str, all_compiled: Any, turn: Any) -> Measured:
    def step(function: Callable[..., Any], inputs: list[torch.Tensor]) -> Any:
        with torch.set_grad_enabled(module.training):
            result = function(*inputs)
            return torch.autograd.grad(result, list(module.parameters())) if module.training else result

    def seconds_a_call() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            step(compiled, inputs)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / _CALLS

    try:
        workloads, reference = runpy.run_path(str(path)), None
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        torch.manual_seed(0)
        function, inputs, module = workloads["MODELS"][name]()
        compiled = _compiled(function, contender, not module.training and name not in workloads.get("UNFROZEN", ()))
        # cuDNN keeps its choices apart by the TF32 switch, so its search waits until the GPU is free.
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            if contender == "eager":
                with turn:
                    module.float()
                    reference = _sampled(step(function, [x.float() if x.is_floating_point() else x for x in inputs]))
                    module.bfloat16()
                    torch.cuda.empty_cache()
            elif contender != "reduce-overhead":  # that would capture its graph during cuDNN's search
                step(compiled, inputs)
        torch.cuda.empty_cache()
    finally:
        all_compiled.wait()
    with turn, torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        result = _sampled(step(compiled, inputs))
        for _ in range(3):
            step(compiled, inputs)
        torch.cuda.empty_cache()
        call, replay, memory = seconds_a_call(), 0.0, torch.cuda.memory_reserved()
        if contender != "reduce-overhead":  # it replays a graph of its own
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step(compiled, inputs)
            (replay,) = median_seconds([graph.replay], driver.CUstream(stream.cuda_stream))
            del graph
        torch.cuda.empty_cache()
    return Measured(result, replay, call, memory, reference)


def _measure_all(path: Path, peers: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, dict[str, Measured]]]:
    context, names = multiprocessing.get_context("spawn"), list(peers)
    for start in range(0, len(names), _MODELS_AT_ONCE):
        batch = {name: ("tilewright", *peers[name]) for name in names[start : start + _MODELS_AT_ONCE]}
        count = sum(map(len, batch.values()))
        with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
            shared = manager.Barrier(count), manager.Lock()
            futures = {name: {x: pool.submit(_measure, path, name, x, *shared) for x in batch[name]} for name in batch}
            for name, own in futures.items():
                yield name, {contender: future.result() for contender, future in own.items()}


def table(path: Path) -> str:
    workloads = runpy.run_path(str(path))
    peers = {name: ("eager", "inductor", *workloads.get("MODES", {}).get(name, ())) for name in workloads["MODELS"]}
    rows, speedups = [], []
    for name, own in _measure_all(path, peers):
        ours, eager, inductor, plain = own["tilewright"], own["eager"], own["inductor"], own.get("reduce-overhead")
        best = min(own[contender].replay for contender in ("inductor", "max-autotune") if contender in own)
        speedups.append(min(best, eager.replay) / ours.replay)
        errors = [(x.result - eager.reference).norm() for x in (ours, eager)]
        error = f"{errors[0] / errors[1]:.2f}" if any(errors) else "both exact"
        calls = (
            f"{ours.call * 1e6:,.0f} against {plain.call * 1e6:,.0f}, {plain.call / ours.call:.2f}x" if plain else ""
        )
        times = map(microseconds, (ours.replay, eager.replay, best))
        ratios = f"{speedups[-1]:.2f}x", error, f"{ours.memory / inductor.memory:.2f}"
        rows.append(row(name, *times, *ratios, calls))
    header = [
        "Model",
        "Tilewright",
        "Eager",
        "Inductor",
        "Speed-up",
        "Error / eager's",
        "Memory / Inductor's",
        "Plain call",
    ]
    return f"{markdown(header, rows)}\n\n{summary(speedups)} {machine('cuda')}"
