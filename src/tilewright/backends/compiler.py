"""Runs LLVM in worker processes, behind a disk cache keyed by content."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import llvmlite

from tilewright.errors import Error
from tilewright.targets import Target

_WORKER = Path(__file__).with_name("worker.py")
_MOST_WORKERS = 8
_DIGEST_BYTES = 32


class Job(NamedTuple):
    text: str
    triple: str
    processor: str
    features: str
    level: int
    assembly: bool

    @staticmethod
    def of(text: str, target: Target, level: int = 2) -> Job:
        return Job(text, target.triple, target.processor, target.features, level, assembly=not target.is_cpu)


class _Worker:
    def __init__(self) -> None:
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        environment = {**os.environ, "PYTHONPATH": str(Path(llvmlite.__file__).parent.parent)}
        self.process = subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=environment,
        )

    def compile(self, job: Job) -> bytes:
        assert self.process.stdin
        assert self.process.stdout
        try:
            pickle.dump(tuple(job), self.process.stdin)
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


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilewright")
    return Path(os.environ.get("TILEWRIGHT_CACHE") or default).expanduser()


@functools.cache
def _worker_source() -> bytes:
    return _WORKER.read_bytes()


def compile_job(job: Job) -> bytes:
    """An entry is its own checksum and the code. One that is damaged, or cannot be written, is simply compiled."""
    key = hashlib.sha256(repr((job, llvmlite.__version__)).encode() + _worker_source())
    path = cache_folder() / key.hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return entry[_DIGEST_BYTES:]
    worker = _take_worker()
    code = worker.compile(job)
    _idle.put(worker)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, "entry")).write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    return code


class CompileQueue:
    """Compiles in the background while the caller generates the next kernel."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(min(_MOST_WORKERS, len(os.sched_getaffinity(0))))
        self._submitted: dict[Job, Future[bytes]] = {}

    def submit(self, job: Job) -> Future[bytes]:
        if job not in self._submitted:
            self._submitted[job] = self._threads.submit(compile_job, job)
        return self._submitted[job]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
