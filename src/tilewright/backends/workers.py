"""A pool of worker processes, each of which calls one function at a time."""

import atexit
import contextlib
import os
import pickle
import queue
import selectors
import signal
import sys
import threading
from concurrent.futures import CancelledError
from contextvars import ContextVar
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired

import llvmlite
import ml_dtypes
import numpy as np

from tilewright.errors import Error
from tilewright.files import PACKAGE

SCRIPT = Path(__file__).with_name("worker.py")
_MOST_WORKERS = 16
_REPORT_BYTES = 2000
_POLL_SECONDS, _EXIT_SECONDS = 0.1, 2
_cancelled: ContextVar[threading.Event] = ContextVar("cancelled")


class _KilledError(Error):
    """From outside, so the call itself may be sound."""


class _Worker:
    def __init__(self, *modules: str) -> None:
        folders = (str(Path(x).parent) for x in (PACKAGE, *llvmlite.__path__, *ml_dtypes.__path__, *np.__path__))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "OPENBLAS_NUM_THREADS": "1"}
        try:
            self.process = Popen(
                [sys.executable, "-P", SCRIPT, *modules], stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment
            )
        except OSError as error:
            raise Error(f"cannot start a compile worker: {error}") from None
        self._report = b""

    def call(self, function: str, arguments: bytes) -> bytes:
        """Whatever goes wrong, an interrupt included, ends the worker."""
        assert self.process.stdin
        try:
            pickle.dump((function, arguments), self.process.stdin)
            self.process.stdin.flush()
            return self._await_result()
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(TimeoutExpired):  # it closes its pipes just before it has a status
                self.process.wait(_EXIT_SECONDS)
            self.close()
            if -(status := self.process.returncode) in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
                name = signal.Signals(-status).name
                raise _KilledError(f"a compile worker was killed by {name}; the machine may lack memory") from None
            report = self._report[-_REPORT_BYTES:].decode(errors="replace")
            raise Error(f"a compile worker ended with status {status}\n{report}".strip()) from None
        except BaseException:
            self.close()
            raise

    def _await_result(self) -> bytes:
        assert self.process.stdout
        assert self.process.stderr
        with selectors.PollSelector() as selector:
            result = selector.register(self.process.stdout, selectors.EVENT_READ)
            selector.register(self.process.stderr, selectors.EVENT_READ)
            while not (cancelled := _cancelled.get(None)) or not cancelled.is_set():
                for ready, _ in selector.select(_POLL_SECONDS):
                    if ready is result:
                        return bytes(pickle.load(self.process.stdout))
                    self._report = self._report[-_REPORT_BYTES:] + os.read(ready.fd, _REPORT_BYTES)
        raise CancelledError

    def close(self) -> None:
        self.process.kill()
        self._report += self.process.communicate()[1]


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


def cancel_calls_on(event: threading.Event) -> None:
    """From now on, the calls of this thread end as soon as `event` is set."""
    _cancelled.set(event)


def call_in_worker(function: str, arguments: bytes) -> bytes:
    """`function` is "module:name". The arguments and the result are pickles."""
    try:
        result = (worker := _take_worker()).call(function, arguments)
    except _KilledError:
        result = (worker := _Worker()).call(function, arguments)
    _idle.put(worker)
    return result
