"""What a caller says about configs: which to use, which file holds more, and whether to look for better ones."""

from __future__ import annotations

import math
import numbers
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tilewright.backends.cache import cache_folder
from tilewright.config.keys import key_of
from tilewright.config.lowering import LoweringConfig
from tilewright.config.overrides import Override
from tilewright.config.selection import Origin, Variant
from tilewright.errors import Error
from tilewright.linking import Linked
from tilewright.pipeline import Options
from tilewright.tuning.file import checked_key, place_of, read_entries

USUAL_SECONDS = 60.0


@dataclass(frozen=True)
class Tuning:
    file: Path | None = None  # if the caller named one
    configs: Mapping[str, LoweringConfig] = field(default_factory=dict)
    seconds: float = 0  # to spend on timing configs
    points: Sequence[Mapping[str, int]] = ()  # the values of dynamic sizes to time them at

    @staticmethod
    def of(tune: Any = False, file: Any = None, configs: Any = None, points: Any = ()) -> Tuning:
        """From the arguments of `tilewright.compile`."""
        if not isinstance(tune, numbers.Real) or not 0 <= float(tune) < math.inf:
            raise Error(f"tune is {tune!r}; use True, or a number of seconds")
        if not isinstance(file, str | os.PathLike | None):
            raise Error(f"tuning_file is {file!r}; pass a path")
        if not isinstance(configs, Mapping | None):
            raise Error(f"configs is a {type(configs).__name__}; pass a dict from keys to LoweringConfigs")
        seconds = USUAL_SECONDS if tune is True else float(tune)
        if points and not seconds:
            raise Error("tune_at has no use without tune=True")
        return Tuning(
            Path(file).expanduser().absolute() if file else None,
            {checked_key(key): _checked_config(key, config) for key, config in (configs or {}).items()},
            seconds,
            [checked_sizes(x) for x in (points if isinstance(points, list | tuple) else [points])],
        )

    @property
    def path(self) -> Path:
        return self.file or Path(os.environ.get("TILEWRIGHT_TUNING") or cache_folder() / "tuning.toml").expanduser()

    def applied(self, options: Options) -> Options:
        """What was tuned yields to a choice of splits, then to the file's own entries, and those to `configs`."""
        if self.file and not self.file.exists():
            raise Error(f"there is no tuning file {str(self.file)!r}; `tilewright tune` writes one")
        entries = list(enumerate(read_entries(path := self.path), 1))
        latest = {x.subject: (number, x) for number, x in entries if x.measured and options.split == "auto"}
        overrides: dict[str, list[Override]] = defaultdict(list)
        for number, entry in (*latest.values(), *((number, x) for number, x in entries if not x.measured)):
            if entry.config and entry.serves(options.target):
                least, limit = (entry.results[0], entry.results[1] + 1) if entry.results else (0, None)
                variant = Variant(entry.config, least, limit, Origin.TUNED if entry.measured else Origin.GIVEN)
                overrides[entry.key].append(Override(variant, place_of(path, number)))
        for key, config in self.configs.items():
            overrides[key] = [Override(Variant(config, origin=Origin.GIVEN), "configs")]
        return replace(options, overrides=dict(overrides))

    def refuse_unused_configs(self, programs: Iterable[Linked]) -> None:
        parts = (part for linked in programs for some in linked.parts.values() for part in some)
        used = {key_of(x.lowering.whole) for x in parts if x.lowering.variant.origin is Origin.GIVEN}
        if unused := [key for key in self.configs if key not in used]:
            raise Error(
                f"configs: no dispatch has the key {unused[0]}; keys depend on the target, the precision and the "
                "fixed sizes, so call tilewright.explain with the same ones"
            )


UNTUNED = Tuning()


def _checked_config(key: str, config: object) -> LoweringConfig:
    if not isinstance(config, LoweringConfig):
        raise Error(f"configs has a {type(config).__name__} for {key}; pass a tilewright.LoweringConfig")
    try:
        return LoweringConfig.of(vars(config))
    except Error as error:
        raise Error(f"configs, {key}: {error}") from None


def checked_sizes(sizes: object) -> dict[str, int]:
    if not isinstance(sizes, Mapping):
        raise Error(f"sizes are {sizes!r}; pass a dict from their names to their values")
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or int(size) < 0:
            raise Error(f"size {name!r} is {size!r}; it must be a whole number, 0 or more")
    return {name: int(size) for name, size in sizes.items()}
