"""Spends a budget of time on the dispatches of compiled programs.

The next few configs always go to the dispatch that has the most time for each config tried so far. Every outcome is
in the file before the next starts, so a search may stop anywhere, and a later one goes on from there.
"""

import itertools
import random
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

from tilewright import devices
from tilewright.config.alternatives import alternatives
from tilewright.config.cost import Sizes
from tilewright.config.keys import key_of
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.selection import Origin, Split, select_variants, usual_sizes
from tilewright.dispatch.ir import Call, Dispatch
from tilewright.errors import Error
from tilewright.indexing.expression import Symbol
from tilewright.indexing.maps import trip_count
from tilewright.linking import Linked
from tilewright.measurement.inputs import binding_at, refuse_misspelt_sizes
from tilewright.measurement.prediction import predicted_seconds
from tilewright.measurement.profile import refuse_untimed
from tilewright.model import Model
from tilewright.targets import Target
from tilewright.tuning.contest import OutOfTimeError, Timer, contest
from tilewright.tuning.file import Entry, Measured, read_entries, write_entry
from tilewright.tuning.settings import Tuning
from tilewright.tuning.trial import Contender, Trial, can_run_alone

_USUAL_SIZES = 64, 1  # every dynamic size is each of these in turn, unless the caller says otherwise
_MOST_CONFIGS, _AT_ONCE = 36, 6
_LEAST_SHARE = 0.002  # of a program's time; dispatches with less are not worth a search


@dataclass(eq=False)
class Job:
    """One key, at one count of results."""

    call: Call
    whole: Dispatch
    target: Target
    sizes: Sizes
    seconds: float  # of one call; a prediction at first
    total_seconds: float  # predicted, of the program that it is in
    calls: int = 0
    entry: Entry | None = None
    problems: list[str] = field(default_factory=list)

    @cached_property
    def results(self) -> int:
        return int(trip_count(self.whole.loops).evaluate(self.sizes))

    @property
    def served(self) -> Pair | None:
        """With dynamic sizes, a winner serves the counts of results between two powers of two."""
        least = 1 << self.results.bit_length() - 1
        return None if trip_count(self.whole.loops).constant else (least, 2 * least - 1)

    @property
    def measured(self) -> Measured | None:
        return self.entry.measured if self.entry else None

    @property
    def winner(self) -> LoweringConfig | None:
        return self.entry.config if self.entry else None

    @property
    def tried(self) -> int:
        return self.measured.tried if self.measured else 0

    @property
    def urgency(self) -> float:
        return self.seconds * self.calls / self.total_seconds / (1 + self.tried)

    @cached_property
    def usual(self) -> LoweringConfig:
        return next(x.config for x in select_variants(self.whole, self.target, "auto") if x.serves(self.results))

    @cached_property
    def configs(self) -> list[LoweringConfig]:
        configs = alternatives(self.whole, self.target, self.sizes, self.usual)
        if share := self.call.dispatch.split:  # the next sweep adds the shares, so their count is settled
            configs = (x for x in configs if x.splits == share.extent.offset and not x.head)
        return list(itertools.islice(configs, _MOST_CONFIGS))

    def __str__(self) -> str:
        subject = key_of(self.whole) + "".join(f" {symbol.name!r}={size}" for symbol, size in self.sizes.items())
        if not (x := self.measured):
            return f"{subject}: not timed"
        outcome = f" -> {x.microseconds:g} us ({x.gain:.2f}x)" if self.winner else ", unbeaten"
        return f"{subject}: {x.heuristic_microseconds:g} us{outcome}; {x.tried} of {x.tried + x.untried} configs tried"


def refuse_untunable(tuning: Tuning, target: Target, device: str, split: Split) -> None:
    """Before any time is spent. It also starts the file."""
    refuse_untimed(device)
    if problem := devices.hardware_problem(target):
        raise Error(f"cannot tune {target.name} code here: {problem}")
    if split != "auto":
        raise Error(f"tuning chooses the splits itself; leave out split={split!r}")
    write_entry(tuning.path, None)


class Search:
    def __init__(self, model: Model, programs: Sequence[Linked], tuning: Tuning) -> None:
        self._device, self._tuning, self._started = model.device, tuning, time.perf_counter()
        self.jobs = _jobs(programs, model.program.sizes, tuning)

    def run(self) -> bool:
        """Whether there are new winners."""
        winners = [job.winner for job in self.jobs]
        waiting = [job for job in self.jobs if not job.measured or job.measured.untried]
        if waiting:
            self._say(f"tuning into {str(self._tuning.path)!r}; dispatches: {len(waiting)}")
        deadline = self._started + self._tuning.seconds
        while waiting and time.perf_counter() < deadline:
            job = max(waiting, key=lambda job: job.urgency)
            try:
                entry = self._advance(job, deadline)
            except OutOfTimeError:
                break
            except Error as error:  # such as a fault that random inputs cause
                self._note(job, f"it cannot run alone: {error}")
                waiting.remove(job)
                continue
            write_entry(self._tuning.path, entry)
            job.entry = entry
            self._say(str(job))
            waiting = [x for x in waiting if not x.measured or x.measured.untried]
        if waiting:
            self._say(f"out of time; another run goes on from here. Dispatches with configs left: {len(waiting)}")
        return winners != [job.winner for job in self.jobs]

    def _advance(self, job: Job, deadline: float) -> Entry:
        """Tries the next few configs against the best so far."""
        trial = Trial(job.call, job.target, self._device, job.sizes, job.seconds)
        best, batch = job.winner, job.configs[job.tried :][:_AT_ONCE]
        with ThreadPoolExecutor() as threads:  # they wait for LLVM side by side
            compiled = {x: threads.submit(trial.contender, x) for x in dict.fromkeys([job.usual, best, *batch]) if x}
        reference = compiled[job.usual].result()
        reference.run(trial.inputs())
        contenders: list[Contender] = [compiled[best or job.usual].result()]
        for config in batch:
            if time.perf_counter() > deadline:
                raise OutOfTimeError
            try:
                trial.check(compiled[config].result(), reference)
                contenders.append(compiled[config].result())
            except Error as error:
                self._note(job, f"{config} is left out: {error}")

        def timers(numbers: list[int]) -> list[Timer]:
            return trial.timers([contenders[number] for number in numbers])

        verdict = contest(timers, len(contenders), deadline, random.Random())
        gain = verdict.gain * (job.measured.gain if job.measured else 1)
        job.seconds, tried = verdict.seconds, job.tried + len(batch)
        now, before = (float(f"{1e6 * verdict.seconds * x:.4g}") for x in (1, gain))
        measured = Measured(job.target.units, now, before, tried, max(0, len(job.configs) - tried))
        best = contenders[verdict.winner].config if verdict.winner else best
        return Entry(key_of(job.whole), job.target.name, best, job.served, repr(job.call.name)[1:-1], measured)

    def _note(self, job: Job, problem: str) -> None:
        job.problems.append(problem)
        self._say(f"{key_of(job.whole)}: {problem}")

    def _say(self, text: str) -> None:
        spent = time.perf_counter() - self._started
        print(f"[{spent:3.0f} of {self._tuning.seconds:g} s] {text}", file=sys.stderr, flush=True)


def _jobs(programs: Sequence[Linked], sizes: Sequence[Symbol], tuning: Tuning) -> list[Job]:
    """`sizes` are those of the model's inputs. No value can be made up for one that comes from data."""
    jobs: dict[tuple[object, ...], Job] = {}
    entries = {entry.subject: entry for entry in read_entries(tuning.path)}
    for point in tuning.points or [{symbol.name: size for symbol in sizes} for size in _USUAL_SIZES[: 1 + bool(sizes)]]:
        refuse_misspelt_sizes(sizes, point)
        bindings = [(linked, binding_at(linked.program, point)) for linked in programs]
        calls = [(linked, binding, call) for linked, binding in bindings if binding.applies for call in linked.calls]
        predictions = [predicted_seconds(linked, call.dispatch, binding) for linked, binding, call in calls]
        for (linked, binding, call), seconds in zip(calls, predictions, strict=True):
            lowering = next((part.lowering for part in linked.running(call.dispatch, binding)), None)
            used = {symbol: binding.values[symbol] for symbol in sorted(usual_sizes(call.dispatch), key=str)}
            if not lowering or lowering.variant.origin is Origin.GIVEN:
                continue
            if can_run_alone(call.dispatch) and used.keys() <= set(sizes):
                job = Job(call, lowering.whole, linked.target, used, seconds, sum(predictions))
                subject = key_of(job.whole), job.target.name, job.served, job.target.units
                job.entry = entries.get(subject)
                jobs.setdefault(subject, job).calls += 1
    worthwhile = (job for job in jobs.values() if job.seconds * job.calls >= _LEAST_SHARE * job.total_seconds)
    return sorted(worthwhile, key=lambda job: -job.seconds * job.calls)
