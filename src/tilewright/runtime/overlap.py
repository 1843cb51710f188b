"""What each launch of a GPU program may do beside the others."""

from typing import NamedTuple

from tilewright.program import Launch
from tilewright.runtime.binding import Binding

FETCHING_WORKGROUPS = 128  # the first of a launch share what it fetches
_GRAIN_BYTES, _LEAST_BYTES, _MOST_SHARE_BYTES = 16, 64 << 10, 256 << 10
_LIGHT_BYTES = 8 << 20  # a launch that moves more keeps the memory busy by itself


class Overlap(NamedTuple):
    is_independent: bool  # of the launches since the last that had to wait
    fetched: int | None = None  # the table position of weights that it brings into the cache for a later launch
    share_bytes: int = 0  # how much of them each of its first workgroups fetches


def plan_overlap(binding: Binding) -> list[Overlap]:
    launches = binding.launches
    plan = list(map(Overlap, _independent(launches)))
    written = frozenset().union(*(launch.written for launch in launches))
    sizes = [{position: binding(size) for position, size in launch.streamed} for launch in launches]
    for number, own in enumerate(sizes):
        size, weights = max(((size, x) for x, size in own.items() if x not in written), default=(0, 0))
        for earlier in _fetchers(launches, number) if _LEAST_BYTES <= size <= _LIGHT_BYTES else []:
            if plan[earlier].fetched is None and sum(sizes[earlier].values()) <= _LIGHT_BYTES:
                workgroups = min(binding(launches[earlier].kernel.workgroup_count), FETCHING_WORKGROUPS)
                share = min(size // workgroups, _MOST_SHARE_BYTES) // _GRAIN_BYTES * _GRAIN_BYTES
                plan[earlier] = plan[earlier]._replace(fetched=weights, share_bytes=share)
                break
    return plan


def _fetchers(launches: list[Launch], number: int) -> list[int]:
    """The launches that might fetch this one's weights, best first.

    A kernel with a copy engine starts on its weights a launch early. It is also the better fetcher, as it fetches once
    its own copies are under way, where another would hold up its neighbours'.
    """
    if not launches[number].kernel.tensor_maps:
        return [n for n in (number - 1, number - 2) if n >= 0]
    early = sorted(range(number - 2, max(number - 5, -1), -1), key=lambda n: not launches[n].kernel.tensor_maps)
    return early + [number - 1] * (number > 0)


def _independent(launches: list[Launch]) -> list[bool]:
    """Two that write one buffer do not conflict: they write different pieces, or a read lies between them."""
    read: set[int] = set()
    written: set[int] = set()
    flags: list[bool] = []
    for launch in launches:
        reads = set(launch.arguments) - launch.written
        flags.append(bool(flags) and reads.isdisjoint(written) and read.isdisjoint(launch.written))
        read, written = (read | reads, written | launch.written) if flags[-1] else (reads, set(launch.written))
    return flags
