"""A pool of worker processes, each of which calls one function at a time."""

import atexit
import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
from pathlib import Path

import llvmlite
import ml_dtypes
import numpy as np

from tilewright.errors import Error

PACKAGE = Path(__file__).parents[1]
SCRIPT = Path(__file__).with_name("worker.py")
_MOST_WORKERS = 16


class _Worker:
    def __init__(self, *modules: str) -> None:
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        folders = (str(Path(x).parent) for x in (PACKAGE, *llvmlite.__path__, *ml_dtypes.__path__, *np.__path__))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, "-P", SCRIPT, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=environment,
        )

    def call(self, function: str, arguments: bytes) -> bytes:
        assert self.process.stdin
        assert self.process.stdout
        try:
            pickle.dump((function, arguments), self.process.stdin)
            self.process.stdin.flush()
            return bytes(pickle.load(self.process.stdout))
        except (EOFError, OSError, pickle.UnpicklingError):
            self.errors.seek(0)
            report = self.errors.read().decode(errors="replace")[-2000:]
            self.close()
            raise Error(f"a compile worker ended with status {self.process.returncode}\n{report}".strip()) from None

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self.errors.close()


_idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()


def _forget_workers() -> None:
    global _idle
    _idle = queue.SimpleQueue()


os.register_at_fork(after_in_child=_forget_workers)


@atexit.register
def _close_workers() -> None:
    while not _idle.empty():
        _idle.get().close()


def _take_worker() -> _Worker:
    with contextlib.suppress(queue.Empty):
        while (worker := _idle.get_nowait()).process.poll() is not None:
            worker.close()
        return worker
    return _Worker()


def most_workers() -> int:
    return min(_MOST_WORKERS, len(os.sched_getaffinity(0)))


def start_workers(count: int, module: str) -> None:
    """Have workers ready, with `module` imported, by the time that they are needed."""
    for _ in range(min(count, most_workers()) - _idle.qsize()):
        _idle.put(_Worker(module))


def call_in_worker(function: str, arguments: bytes) -> bytes:
    """`function` is "module:name". The arguments and the result are pickles."""
    worker = _take_worker()
    result = worker.call(function, arguments)
    _idle.put(worker)
    return result
