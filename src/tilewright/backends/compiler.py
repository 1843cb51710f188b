"""Runs LLVM and the ranking of configs in worker processes, behind a disk cache keyed by content."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from tilewright.backends.amd import AmdEmitter, link_code_object
from tilewright.backends.cpu import CpuEmitter
from tilewright.backends.emitter import Emitter
from tilewright.backends.nvidia import NvidiaEmitter
from tilewright.backends.spirv.emitter import SpirvEmitter
from tilewright.backends.workers import PACKAGE, SCRIPT, call_in_worker, most_workers, start_workers
from tilewright.config.selection import Split, Variant, select_variants
from tilewright.dispatch.ir import Dispatch
from tilewright.targets import SM_90A, VULKAN, Target
from tilewright.targets.amd import GFX942
from tilewright.thread.ir import Kernel

_DIGEST_BYTES = 32
_FEW_CONTRACTIONS = 8  # so few are ranked sooner than a worker imports the compiler
_GPU_EMITTERS: dict[str, type[Emitter]] = {SM_90A.triple: NvidiaEmitter, GFX942.triple: AmdEmitter}
_are_prepared = threading.Event()


class Job(NamedTuple):
    text: str
    triple: str
    processor: str
    features: str
    level: int
    assembly: bool

    @staticmethod
    def of(text: str, target: Target, level: int = 2) -> Job:
        return Job(
            text, target.triple, target.processor, target.features, level, assembly=target.triple == SM_90A.triple
        )


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilewright")
    return Path(os.environ.get("TILEWRIGHT_CACHE") or default).expanduser()


@functools.cache
def _version_of(code: Path) -> bytes:
    """Of a file, or of all the modules in a folder."""
    sources = [path.read_bytes() for path in sorted(code.rglob("*.py")) or [code]]
    return hashlib.sha256(b"".join([llvmlite.__version__.encode(), *sources])).digest()


def _cached_call(function: str, arguments: bytes, code: Path) -> Any:
    """An entry is its own checksum and the result. One that is damaged, or cannot be written, is simply computed."""
    path = cache_folder() / hashlib.sha256(_version_of(code) + arguments).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
            return pickle.loads(entry[_DIGEST_BYTES:])
    result = call_in_worker(function, arguments)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, "entry")).write_bytes(hashlib.sha256(result).digest() + result)
            draft.replace(path)
    return pickle.loads(result)


def compile_job(job: Job) -> bytes:
    code = bytes(_cached_call("__main__:compile_module", pickle.dumps(tuple(job)), SCRIPT))
    return link_code_object(code) if job.triple == GFX942.triple and not job.assembly else code


def prepare_workers(count: int) -> None:
    """For a front end that has long work of its own to do first."""
    if count:
        start_workers(count, select_variants.__module__)
        _are_prepared.set()


class CompileQueue:
    """Works in the background while the caller generates the next kernel."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(most_workers())
        self._submitted: dict[Job, Future[bytes]] = {}

    def rank(
        self, dispatches: Iterable[Dispatch], target: Target, split: Split
    ) -> dict[Dispatch, Future[list[Variant]]]:
        """Start on `select_variants` for the contractions of a GPU, which have hundreds of configs each."""
        contractions = [dispatch for dispatch in dispatches if dispatch.contraction and not target.is_cpu]
        if len(contractions) <= (1 if _are_prepared.is_set() else _FEW_CONTRACTIONS):
            return {}
        function = f"{select_variants.__module__}:{select_variants.__name__}"
        return {
            x: self._threads.submit(_cached_call, function, pickle.dumps((x, target, split)), PACKAGE)
            for x in contractions
        }

    def compile(self, kernel: Kernel, target: Target, watch: Callable[[str], str]) -> tuple[str, Future[bytes]]:
        """The kernel's name and its code. `watch` sees the LLVM IR, if there is any."""
        if target.triple == VULKAN.triple:
            name, code = SpirvEmitter(kernel, target).module()
            return name, self._threads.submit(bytes, code)
        name, text = (CpuEmitter if target.is_cpu else _GPU_EMITTERS[target.triple])(kernel, target).module()
        return name, self.submit(Job.of(watch(text), target))

    def submit(self, job: Job) -> Future[bytes]:
        if job not in self._submitted:
            self._submitted[job] = self._threads.submit(compile_job, job)
        return self._submitted[job]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
