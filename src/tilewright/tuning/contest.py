"""Decides whether a config is faster than the one in use, on a machine whose timings are noisy.

The fastest of several equal contenders always looks like a winner. So the heats only pick a challenger, and the final,
on fresh timings, is a sign test: an equal challenger wins 18 of its 21 rounds less than once in a thousand finals.
That holds for any noise, as each round's order is drawn by lot. A fixed order can fall in step with the scheduler.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

Timer: TypeAlias = Callable[[], float]  # the seconds of one more run

_HEAT_ROUNDS, _FINAL_ROUNDS, _MOST_LOSSES = 7, 21, 3
_HEAT_SECONDS = 2  # long runs average their own noise out, and need fewer rounds
_LEAST_GAIN = 1.03  # where code and data happen to lie in memory is worth about this much, in every round
_LEAST_SAVING = 50e-9  # seconds; a few ticks of the clock


class OutOfTimeError(Exception):
    pass


class Verdict(NamedTuple):
    winner: int  # 0 for the one in use
    seconds: float  # its least, as other work on the machine only ever adds time
    gain: float


def _rounds(timers: Sequence[Timer], count: int, deadline: float, lots: random.Random) -> Iterator[list[float]]:
    """After one to warm up."""
    for number in range(count + 1):
        if time.perf_counter() > deadline:
            raise OutOfTimeError
        times = {x: timers[x]() for x in lots.sample(range(len(timers)), len(timers))}
        if number:
            yield [times[x] for x in range(len(timers))]


def contest(
    timers_for: Callable[[list[int]], Sequence[Timer]], count: int, deadline: float, lots: random.Random
) -> Verdict:
    """`timers_for` sets up the contenders with the given numbers anew. Number 0 is the one in use."""
    heats: list[list[float]] = []
    for times in _rounds(timers_for(list(range(count))), _HEAT_ROUNDS, deadline, lots):
        heats.append(times)
        if sum(map(sum, heats)) > _HEAT_SECONDS:
            break
    least = [min(times) for times in zip(*heats, strict=True)]
    challenger, unbeaten = least.index(min(least)), Verdict(0, least[0], 1.0)
    if least[0] / least[challenger] < _LEAST_GAIN or least[0] - least[challenger] < _LEAST_SAVING:
        return unbeaten

    final: list[list[float]] = []
    for times in _rounds(timers_for([0, challenger]), _FINAL_ROUNDS, deadline, lots):
        final.append(times)
        if sum(new >= old for old, new in final) > _MOST_LOSSES:
            return unbeaten
    before, after = (min(times) for times in zip(*final, strict=True))
    gain = min(before / after, statistics.median(old / new for old, new in final))
    return Verdict(challenger, after, gain) if gain >= _LEAST_GAIN else unbeaten
