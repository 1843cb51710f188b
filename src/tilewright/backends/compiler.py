"""Runs LLVM and the ranking of configs in worker processes, behind the disk cache."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from tilewright.backends.amd import AmdEmitter, link_code_object
from tilewright.backends.cache import cached_call
from tilewright.backends.cpu import CpuEmitter
from tilewright.backends.emitter import Emitter
from tilewright.backends.nvidia import NvidiaEmitter
from tilewright.backends.spirv.emitter import SpirvEmitter
from tilewright.backends.workers import SCRIPT, cancel_calls_on, most_workers, start_workers
from tilewright.config.selection import Split, Variant, select_variants
from tilewright.dispatch.ir import Dispatch
from tilewright.files import PACKAGE
from tilewright.targets import Target
from tilewright.thread.ir import Kernel

_FEW_CONTRACTIONS = 8  # so few are ranked sooner than a worker imports the compiler
_EMITTERS: dict[str, type[Emitter]] = {"cpu": CpuEmitter, "cuda": NvidiaEmitter, "hip": AmdEmitter}
_are_prepared = threading.Event()


class Job(NamedTuple):
    text: str
    triple: str
    processor: str
    features: str
    level: int
    assembly: bool
    is_linked: bool = False  # after LLVM, to a code object

    @staticmethod
    def of(text: str, target: Target, level: int = 2) -> Job:
        forms = target.device == "cuda", target.device == "hip"
        return Job(text, target.triple, target.processor, target.features, level, *forms)


def compile_job(job: Job) -> bytes:
    code = bytes(cached_call("__main__:compile_module", pickle.dumps(job[:-1]), SCRIPT))
    return link_code_object(code) if job.is_linked else code


def prepare_workers(count: int) -> None:
    """For a front end that has long work of its own to do first."""
    if count:
        start_workers(count, select_variants.__module__)
        _are_prepared.set()


class CompileQueue:
    """Works in the background while the caller generates the next kernel."""

    def __init__(self) -> None:
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(most_workers(), initializer=cancel_calls_on, initargs=(self._closed,))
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
            x: self._threads.submit(cached_call, function, pickle.dumps((x, target, split)), PACKAGE)
            for x in contractions
        }

    def compile(self, kernel: Kernel, target: Target, watch: Callable[[str], str]) -> tuple[str, Future[bytes]]:
        """The kernel's name and its code. `watch` sees the LLVM IR, if there is any."""
        if target.device == "vulkan":
            name, code = SpirvEmitter(kernel, target).module()
            return name, self._threads.submit(bytes, code)
        name, text = _EMITTERS[target.device](kernel, target).module()
        return name, self.submit(Job.of(watch(text), target))

    def submit(self, job: Job) -> Future[bytes]:
        if job not in self._submitted:
            self._submitted[job] = self._threads.submit(compile_job, job)
        return self._submitted[job]

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
