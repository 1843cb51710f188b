"""What an op may know of its target, to choose between forms that give the same results on any."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

is_for_cpu = ContextVar("is_for_cpu", default=False)


@contextlib.contextmanager
def building_for(is_cpu: bool) -> Iterator[None]:
    token = is_for_cpu.set(is_cpu)
    try:
        yield
    finally:
        is_for_cpu.reset(token)
