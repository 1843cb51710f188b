"""A bounded cache for what is too costly for eight threads to build eight times."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def remembered(build: Callable[..., T], most: int) -> Callable[..., T]:
    """Like `lru_cache`, but a thread waits for another that is building the same. No other waits."""
    cell_of = functools.lru_cache(most)(lambda *_: {})

    def get(*key: Any) -> T:
        cell: dict[object, Any] = cell_of(*key)
        if build not in cell:
            with cell.setdefault(os.getpid(), threading.Lock()):  # a forked child must not wait for its parent's thread
                if build not in cell:
                    cell[build] = build(*key)
        result: T = cell[build]
        return result

    return get
