"""Times the CPU's thread pool among bad neighbours, and writes a table of docs/cpu-operators.md."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch

import tilewright
from benchmarks.tables import machine, markdown, microseconds, replace_table, row
from tilewright.measurement.peers import onnxruntime_peers
from tilewright.runtime.pool import thread_count

_PAGE = Path(__file__).parent.parent / "docs" / "cpu-operators.md"
_LAYERS, _ROWS, _WIDTH = 100, 16, 256  # each kernel takes a few microseconds, so the pool's costs show
_SECONDS, _PAUSE_SECONDS = 0.6, 0.1


def _network() -> onnx.ModelProto:
    layers = "\n".join(f"y{n} = MatMul(x{n}, w) x{n + 1} = Softmax(y{n})" for n in range(_LAYERS))
    kind = f"float[{_ROWS}, {_WIDTH}]"
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> layers ({kind} x0) => ({kind} x{_LAYERS}) {{ {layers} }}'
    )
    weights = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return proto


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _mean_seconds(call: Callable[[], Any], between: Callable[[], Any]) -> float:
    time.sleep(_PAUSE_SECONDS)
    times, end = [], time.perf_counter() + _SECONDS
    while time.perf_counter() < end:
        between()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sum(times) / len(times)


def _seconds_spun(call: Callable[[], Any]) -> float:
    """The least of a few, as other libraries' threads wake now and then."""
    times = []
    for _ in range(3):
        call()
        start = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        times.append(time.process_time() - start)
    return min(times)


def table() -> str:
    proto, x, threads = _network(), np.ones((_ROWS, _WIDTH), np.float32), thread_count()
    models = []
    for count in (1, threads):
        with mock.patch.dict(os.environ, TILEWRIGHT_THREADS=str(count)):
            models.append(functools.partial(tilewright.compile(proto, target="cpu"), x))
            models[-1]()
    calls = [*models, functools.partial(onnxruntime_peers(proto, ["x0"], "cpu")["onnxruntime"], x)]
    torch.set_num_threads(threads)
    square = torch.ones(256, 256)

    def cells(name: str, neighbours: int = 0, between: Callable[[], Any] = lambda: None) -> Any:
        with _busy_processes(neighbours):
            return row(name, *(microseconds(_mean_seconds(call, between)) for call in calls))

    rows = [
        cells("Alone"),
        cells("After 2 ms of idleness", between=lambda: time.sleep(0.002)),
        cells("After a product on PyTorch's threads", between=lambda: square @ square),
        cells("Half of the cores taken by busy processes", threads // 2),
        cells("All taken", threads),
        cells("All taken twice", 2 * threads),
        row("CPU time used after the last call", *(microseconds(_seconds_spun(call)) for call in calls)),
    ]
    return f"{markdown(['Call', 'One thread', 'The pool', 'ONNX Runtime'], rows)}\n\n{machine('cpu')}"


if __name__ == "__main__":
    print(text := table())
    replace_table(_PAGE, "pool", text)
