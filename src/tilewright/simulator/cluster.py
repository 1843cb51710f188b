"""What the subgroups of one cluster share: staged memory, barriers, and the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tilewright.dtypes import Array
from tilewright.simulator.memory import Clock, SimulationError, StagedMemory

# A subgroup's coroutine yields what it waits for, and a test of whether that has come.
Waits = Iterator[tuple[str, Callable[[], bool]]]

MOST_BARRIERS = 128


@dataclass
class Barrier:
    """A phase ends when `count` arrivals and all the expected bytes are in."""

    agent: int
    count: int
    times: Array
    phase: int = 0
    arrivals: int = 0
    expected_bytes: int = 0
    copies: list[tuple[int, Callable[[], None]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.completed = self.times.copy()

    def arrive(self, clock: Clock, count: int) -> None:
        self.settle()
        self.arrivals += count
        if self.arrivals > self.count:
            raise SimulationError(f"a barrier of {self.count} gets {self.arrivals} arrivals in one phase")
        np.maximum(self.times, clock.publish(), out=self.times)

    def settle(self) -> None:
        """End the phase if it can end. Copies land only now, when somebody looks."""
        if self.arrivals == self.count and sum(size for size, _ in self.copies) == self.expected_bytes:
            for _, land in self.copies:
                land()
            self.phase, self.arrivals, self.expected_bytes, self.copies = self.phase + 1, 0, 0, []
            self.times[self.agent] = self.phase
            self.completed = self.times.copy()

    def has_passed(self, parity: int) -> bool:
        self.settle()
        return self.phase % 2 != parity


class Rendezvous:
    """A barrier that all its subgroups stop at."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._waiting: list[Clock] = []

    def meet(self, clock: Clock, name: str) -> Waits:
        waiting = self._waiting
        waiting.append(clock)
        if len(waiting) == self.count:
            times = np.max([member.publish() for member in waiting], axis=0)
            for member in waiting:
                member.acquire(times)
            self._waiting = []
        yield name, lambda: len(waiting) == self.count


class Cluster:
    def __init__(self, workgroups: int, subgroups: int, staged_bytes: int) -> None:
        self.subgroups = workgroups * subgroups
        self.agents = self.subgroups + MOST_BARRIERS
        self.memories = [StagedMemory(staged_bytes, self.subgroups) for _ in range(workgroups)]
        self.workgroup_barriers = [Rendezvous(subgroups) for _ in range(workgroups)]
        self.cluster_barrier = Rendezvous(self.subgroups)
        self.running = [subgroups] * workgroups
        self._barriers: dict[tuple[int, int], tuple[Barrier, int, int]] = {}

    def create_barrier(self, rank: int, address: int, count: int, clock: Clock) -> None:
        barrier = Barrier(self.subgroups + len(self._barriers), count, np.zeros(self.agents, np.int64))
        self._barriers[rank, address] = barrier, clock.agent, clock.times[clock.agent]

    def barrier(self, rank: int, address: int, clock: Clock) -> Barrier:
        barrier, creator, time = self._barriers.get((rank, address), (None, 0, 0))
        if barrier is None or clock.times[creator] < time:
            raise SimulationError("race: a barrier is used before it is known to be initialised")
        if not self.running[rank]:
            raise SimulationError("a barrier is used after its workgroup has ended")
        return barrier

    def run(self, coroutines: list[Waits]) -> None:
        """Each subgroup runs as far as it can, which is the order most likely to expose a missing barrier."""
        waits: dict[Waits, tuple[str, Callable[[], bool]]] = dict.fromkeys(coroutines, ("", lambda: True))
        while waits:
            ready = next((coroutine for coroutine, (_, has_come) in waits.items() if has_come()), None)
            if ready is None:
                raise SimulationError(
                    f"deadlock: subgroups wait for {', '.join(sorted({name for name, _ in waits.values()}))}"
                )
            if (wait := next(ready, None)) is None:
                del waits[ready]
            else:
                waits[ready] = wait
