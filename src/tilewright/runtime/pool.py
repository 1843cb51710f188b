"""The process's CPU threads. They spin in native code while there is work, and sleep in Python when there is none."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import os
import threading
from collections.abc import Iterator

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.arrays import aligned_bytes

LINE_WORDS = 16  # two cache lines, as neighbours are fetched together
SCRATCH_BYTES = 512 << 10


class Word(enum.IntEnum):
    """The layout of a pool's state, in 64-bit words. `NEXT` and `END` repeat on a line for each thread."""

    EPOCH = 0  # odd while a launch is open
    KERNEL = 1
    ARGUMENTS = 2
    THREADS = 3
    SCRATCH = 4
    BUSY = 5
    ACTIVE = LINE_WORDS
    NEXT = 2 * LINE_WORDS
    END = NEXT + 1


def thread_count() -> int:
    if not (setting := os.environ.get("TILEWRIGHT_THREADS", "").strip()):
        return len(os.sched_getaffinity(0))
    if not setting.isdecimal() or int(setting) < 1:
        raise Error(f"TILEWRIGHT_THREADS is {setting!r}; set it to a positive whole number")
    return int(setting)


class Pool:
    def __init__(self, threads: int, work_address: int = 0, owner: object = None) -> None:
        """`owner` holds the workers' code, and so must live as long as they do."""
        self._owner = owner
        self._scratch = aligned_bytes(threads * SCRATCH_BYTES)
        self.state = aligned_bytes(8 * (Word.NEXT + threads * LINE_WORDS)).view(np.int64)
        self.state[:] = 0
        self.state[[Word.THREADS, Word.SCRATCH]] = threads, self._scratch.ctypes.data
        self.address: int = self.state.ctypes.data
        self.in_use = threading.Lock()
        self._alarms = [threading.Lock() for _ in range(threads - 1)]
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(work_address)

        def serve(number: int, alarm: threading.Lock) -> None:
            while alarm.acquire():
                work(self.address, number)

        for number, alarm in enumerate(self._alarms, start=1):
            alarm.acquire()
            threading.Thread(target=serve, args=(number, alarm), name=f"tilewright-{number}", daemon=True).start()

    def wake(self) -> None:
        for alarm in self._alarms:
            if alarm.locked():
                alarm.release()


_pools: dict[int, Pool] = {}
_creating = threading.Lock()


def _forget_pools() -> None:
    global _creating
    _creating = threading.Lock()
    _pools.clear()  # a child process has none of the threads


os.register_at_fork(after_in_child=_forget_pools)


@contextlib.contextmanager
def borrow_pool(threads: int, work_address: int, owner: object) -> Iterator[int]:
    """The address of a pool's state. A call that finds the shared pool taken runs on its own thread alone."""
    if threads not in _pools:
        with _creating:
            if threads not in _pools:
                _pools[threads] = Pool(threads, work_address, owner)
    pool = _pools[threads]
    if not pool.in_use.acquire(blocking=False):
        pool = Pool(1)
        pool.in_use.acquire()
    try:
        pool.state[Word.BUSY] = 1
        pool.wake()
        yield pool.address
    finally:
        pool.state[Word.BUSY] = 0
        pool.in_use.release()
