"""Configs that take the place of the heuristics' choice: those that users give, and those that tuning has found."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.config.alternatives import config_problem, legal_neighbour
from tilewright.config.keys import key_of
from tilewright.config.lowering import LoweringConfig, format_fields
from tilewright.config.selection import Origin, Variant
from tilewright.dispatch.ir import Bundle, Dispatch
from tilewright.errors import Error
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target


@dataclass(frozen=True)
class Override:
    variant: Variant
    place: str  # where it was written, for messages


Overrides: TypeAlias = Mapping[str, Sequence[Override]]  # by key; where ranges overlap, the last wins


def overridden(variants: list[Variant], dispatch: Dispatch, target: Target, overrides: Overrides) -> list[Variant]:
    if not overrides or isinstance(dispatch, Bundle):
        return variants
    usual, results = variants[0].config, trip_count(dispatch.loops).constant
    for override in overrides.get(key_of(dispatch), ()):
        variant = override.variant
        if results is not None and not variant.serves(results):
            continue
        if problem := config_problem(dispatch, target, variant.config, usual):
            _refuse(override, problem, dispatch, target, usual)
        elif results is None:
            variants = [variant, *(rest for other in variants for rest in _outside(other, variant))]
        else:
            variants = [Variant(variant.config, origin=variant.origin)]
    return variants


def _refuse(override: Override, problem: str, dispatch: Dispatch, target: Target, usual: LoweringConfig) -> None:
    """A tuned config is not the user's mistake: it may be from another release, or for a like dispatch."""
    config = override.variant.config
    message = f"{override.place}: the config for {key_of(dispatch)} cannot be used on {target.name}: {problem}"
    if override.variant.origin is Origin.TUNED:
        warnings.warn(f"{message}. The heuristics choose; delete the entry to tune it again", stacklevel=1)
        return
    changes = format_fields(legal_neighbour(dispatch, target, config, usual).fields_unlike(config))
    raise Error(f"{message}. A legal neighbour has {changes}")


def _outside(variant: Variant, cut: Variant) -> list[Variant]:
    """What is left of its range, below and above that of `cut`."""
    parts = [dataclasses.replace(variant, limit=cut.least if variant.limit is None else min(variant.limit, cut.least))]
    if cut.limit is not None:
        parts.append(dataclasses.replace(variant, least=max(variant.least, cut.limit)))
    return [part for part in parts if part.serves(part.least)]
