"""Runs small sweeps that do not depend on each other side by side, as the workgroups of one launch.

Each moves up to the earliest bundle that it can join. That also takes branches in step, where the graph's order would
finish one before it starts the next.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.config.selection import Origin, Variant, select_variants
from tilewright.config.sweep import SweepSchedule
from tilewright.config.sweep_choice import with_usual_threads
from tilewright.dispatch.ir import Bundle, Call, Dispatch
from tilewright.graph.ir import Tensor
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

_WINDOW = 24  # launches; moving further would keep results alive for long
_MOST_MEMBERS = 6
_MOST_BYTES = 12 << 20  # a few microseconds of the memory's time


@dataclass
class _Launch:
    subgroups: int | None  # None if nothing may join it
    calls: list[Call] = field(default_factory=list)
    reads: set[Tensor] = field(default_factory=set)
    writes: set[Tensor] = field(default_factory=set)


def bundle_sweeps(calls: list[Call], variants_of: Callable[[Dispatch], list[Variant]], target: Target) -> list[Call]:
    if target.is_cpu:
        return calls
    launches: list[_Launch] = []
    subgroups_of = functools.cache(functools.partial(_subgroups, variants_of=variants_of, target=target))
    for call in calls:
        subgroups, home = subgroups_of(call.dispatch), None
        for launch in reversed(launches[-_WINDOW:] if subgroups else []):
            if call.reads & launch.writes or call.writes & (launch.reads | launch.writes):
                break
            if launch.subgroups == subgroups and len(launch.calls) < _MOST_MEMBERS:
                home = launch
        if home is None:
            launches.append(home := _Launch(subgroups))
        home.calls.append(call)
        home.reads |= call.reads
        home.writes |= call.writes
    return [functools.reduce(_beside, launch.calls) for launch in launches]


def _subgroups(dispatch: Dispatch, variants_of: Callable[[Dispatch], list[Variant]], target: Target) -> int | None:
    """Of each workgroup, if it is a small sweep that takes one kernel at all sizes."""
    sizes = [(buffer.size * buffer.dtype.bytes).constant for buffer in dispatch.streamed]
    if dispatch.contraction or dispatch.chain or not trip_count(dispatch.loops).constant or None in sizes:
        return None
    if sum(filter(None, sizes)) > _MOST_BYTES:
        return None
    variant, *others = variants_of(dispatch)
    if variant.origin is Origin.TUNED:  # it was timed alone, and a launch saved is worth more
        variant, *others = select_variants(dispatch, target, "auto")
    is_plain = not others and variant.config.splits == 1 and variant.config.jam == (1, 1)
    if variant.origin is Origin.GIVEN:  # a member gets the heuristics' config, changed to suit the others
        return None
    return with_usual_threads(SweepSchedule(dispatch, target, variant.config)).subgroups if is_plain else None


def _beside(first: Call, second: Call) -> Call:
    second = second.with_buffers_of(first)
    members = first.dispatch.members if isinstance(first.dispatch, Bundle) else (first.dispatch,)
    bundle = Bundle((), first.dispatch.results + second.dispatch.results, members=(*members, second.dispatch))
    return first.merged(second, bundle)
