"""The process's CPU threads. They enter native code once, and spin, sleep and wake there (see `backends.cpu_host`)."""

import collections
import contextlib
import ctypes
import enum
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.arrays import address_of, aligned_bytes

LINE_WORDS = 16  # two cache lines, as neighbours are fetched together
SCRATCH_BYTES = 512 << 10

_MEMBERSHIPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files that give a quota and its period, by controller. Version 2 of control groups names none.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


class Word(enum.IntEnum):
    """The layout of a pool's state, in 64-bit words. Those from `NEXT` on repeat on a line for each thread."""

    THREADS = 0
    SCRATCH = 1
    WORKERS_SLEEP = 2
    CALLER_SLEEPS = 3
    CORE = 4  # where the caller was last seen
    EPOCH = LINE_WORDS  # odd while a launch is open
    ACTIVE = EPOCH + 1  # workers that have joined it
    KERNEL = EPOCH + 2
    ARGUMENTS = EPOCH + 3
    NEXT = 2 * LINE_WORDS
    END = NEXT + 1
    THREAD_ID = NEXT + 2


def _quotas() -> Iterator[float]:
    """In cores, of the process's control group and of those above it. A container may see only some of their files."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = PurePath(path.lstrip("/"))
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            for folder in (_CONTROL_GROUPS / controller / x for x in (group, *group.parents)):
                with contextlib.suppress(OSError):
                    quota, period = " ".join((folder / name).read_text() for name in _QUOTA_FILES[controller]).split()
                    if quota.isdecimal():
                        yield int(quota) / int(period)


def thread_count() -> int:
    if not (setting := os.environ.get("TILEWRIGHT_THREADS", "").strip()):
        return math.ceil(min([len(os.sched_getaffinity(0)), *_quotas()]))
    if not setting.isdecimal() or int(setting) < 1:
        raise Error(f"TILEWRIGHT_THREADS is {setting!r}; set it to a positive whole number")
    return int(setting)


class _Pool:
    def __init__(self, threads: int, library: Any) -> None:
        self._library = library  # it holds the workers' code
        self._scratch = aligned_bytes(threads * SCRATCH_BYTES)
        self._state = aligned_bytes(8 * (Word.NEXT + threads * LINE_WORDS)).view(np.int64)
        self._state[:] = 0
        self._state[[Word.THREADS, Word.SCRATCH, Word.CORE]] = 1, address_of(self._scratch), -1
        self.address, self.is_shared = address_of(self._state), threads > 1
        with contextlib.suppress(RuntimeError):  # the system allows no more threads
            for number in range(1, threads):
                worker = threading.Thread(target=self._work, args=(number,), name=f"tilewright-{number}", daemon=True)
                worker.start()
                self._state[Word.THREAD_ID + number * LINE_WORDS] = worker.native_id or -1
                self._state[Word.THREADS] = number + 1

    def _work(self, number: int) -> None:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._library["pool_work"])(self.address, number)


_idle_pools: dict[int, collections.deque[_Pool]] = {}  # by thread count; the shared one comes last
os.register_at_fork(after_in_child=_idle_pools.clear)  # a child process has none of the threads


def on_pool(library: Any, name: str) -> Callable[[int], None]:
    """The library's `name(table, pool)`. A call that finds the workers taken runs on its own thread alone."""
    function, threads = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library[name]), thread_count()

    def call(table: int) -> None:
        try:
            pool = (idle := _idle_pools[threads]).pop()
        except LookupError:
            idle = _idle_pools.setdefault(threads, first := collections.deque[_Pool]())
            pool = _Pool(threads if idle is first else 1, library)
        try:
            function(table, pool.address)
        finally:
            (idle.append if pool.is_shared else idle.appendleft)(pool)

    return call
