"""Compiles a source while watching, and gathers the facts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilewright import api
from tilewright.errors import Error
from tilewright.explanation.facts import DispatchFacts, dispatch_facts
from tilewright.measurement.inputs import binding_at, random_inputs, refuse_misspelt_sizes
from tilewright.measurement.profile import launch_seconds
from tilewright.sources import Source
from tilewright.trace import Recording
from tilewright.tuning.settings import checked_sizes


@dataclass(frozen=True)
class Explanation:
    target: str
    sizes: dict[str, int]  # that the counts and the times are for
    inputs: list[str]
    outputs: list[str]
    dispatches: list[DispatchFacts]
    recording: Recording = field(repr=False)

    @property
    def is_measured(self) -> bool:
        return any(x.measured_seconds is not None for x in self.dispatches)

    @property
    def seconds(self) -> float:
        return sum(x.seconds for x in self.dispatches)

    @property
    def floor_seconds(self) -> float:
        return sum(x.floor_seconds for x in self.dispatches)


def explain(
    source: Source, *, at: Mapping[str, int] | None = None, measure: bool = False, **options: Any
) -> Explanation:
    """Describe each dispatch that `tilewright.compile(source, **options)` makes.

    Args:
        at: The values of dynamic sizes that counts and times are for. The others are 1.
        measure: Run the model on random inputs, and time every launch.
    """
    at, recording = checked_sizes(at or {}), Recording(options.pop("dump", None))
    model = api.compile(source, dump=recording, **options)
    programs = api.programs_in(recording)
    refuse_misspelt_sizes(model.program.sizes, at)
    binding = binding_at(model.program, at)
    if not binding.applies:
        broken = next(x for x in model.program.assumptions if binding(x) < 0)
        raise Error(f"this code needs {broken} >= 0, and so does not serve {binding.values}; choose other sizes")
    seconds = (
        launch_seconds(binding, model.device, random_inputs(model.program.inputs, binding.values)) if measure else []
    )
    dispatches: list[DispatchFacts] = []
    for linked in programs:
        dispatches += dispatch_facts(linked, binding_at(linked.program, at), seconds, len(dispatches))
    sizes = {symbol.name: size for symbol, size in binding.values.items()}
    inputs, outputs = (list(map(str, signatures)) for signatures in (model.inputs, model.outputs))
    return Explanation(model.target, sizes, inputs, outputs, dispatches, recording)
