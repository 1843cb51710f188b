"""Decides whether a config is faster than the one in use, on a machine whose timings are noisy.

The fastest of several equal contenders always looks like a winner. So the heats only pick a challenger, and the final,
on fresh timings, is a sign test: an equal challenger wins 18 of its 21 rounds less than once in a thousand finals.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

_HEAT_ROUNDS, _FINAL_ROUNDS, _MOST_LOSSES = 7, 21, 3
_HEAT_SECONDS = 2
_LEAST_GAIN = 1.03  # where code and data happen to lie in memory is worth about this much, in every round


class OutOfTimeError(Exception):
    pass


class Verdict(NamedTuple):
    winner: int  # 0 for the one in use
    seconds: float
    gain: float


def _rounds(timers: Sequence[Callable[[], float]], count: int, deadline: float) -> Iterator[list[float]]:
    """After one to warm up. The order alternates, as the machine's speed drifts."""
    for number in range(count + 1):
        if time.perf_counter() > deadline:
            raise OutOfTimeError
        direction = 1 if number % 2 else -1
        times = [timer() for timer in timers[::direction]][::direction]
        yield from [times] if number else []


def contest(timers_for: Callable[[list[int]], Sequence[Callable[[], float]]], count: int, deadline: float) -> Verdict:
    """`timers_for` sets up the contenders with the given numbers anew. Number 0 is the one in use."""
    heats: list[list[float]] = []
    for times in _rounds(timers_for(list(range(count))), _HEAT_ROUNDS, deadline):
        heats.append(times)
        if sum(map(sum, heats)) > _HEAT_SECONDS:  # long runs average their own noise out
            break
    gains = [statistics.median(times[0] / times[number] for times in heats) for number in range(count)]
    challenger, unbeaten = gains.index(max(gains)), Verdict(0, statistics.median(x[0] for x in heats), 1.0)
    if gains[challenger] < _LEAST_GAIN:
        return unbeaten
    final = []
    for times in _rounds(timers_for([0, challenger]), _FINAL_ROUNDS, deadline):
        final.append(times)
        if sum(new >= old for old, new in final) > _MOST_LOSSES:
            return unbeaten
    gain = statistics.median(old / new for old, new in final)
    return Verdict(challenger, statistics.median(new for _, new in final), gain) if gain >= _LEAST_GAIN else unbeaten
