"""`tilewright.load`. The compiler is imported only if the saved code will not do."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any

from tilewright import devices
from tilewright.errors import Error
from tilewright.model import Model
from tilewright.saved import contents
from tilewright.saved.contents import Contents
from tilewright.targets import TARGETS


def load(path: str | os.PathLike[str], *, target: str | None = None, device: str | None = None) -> Model:
    """Load what `Model.save` wrote. The file holds native code, so trust it as you would a shared library.

    The saved code is used if this release made it and this machine can run it. Otherwise the model is compiled again.

    Args:
        target: As for `compile`. By default, the kind of device that the model was saved for, or else the best present.
        device: As for `compile`.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"cannot load a {type(path).__name__}; pass the path of a saved model")
    saved = contents.read(path)
    target, device = devices.with_defaults(target, device)
    if home := TARGETS.get(saved.target):
        is_wanted = target in ("auto", home.name, home.device) and device in (None, home.device)
        exact = dataclasses.replace(home, processor=saved.processor, features=saved.features)
        if saved.program and is_wanted and not devices.hardware_problem(exact):
            specialize = functools.partial(_specialize, saved)
            model = Model(saved.program, home.device, functools.partial(devices.load, home.device), specialize)
            model.contents = lambda: saved
            return model
        if target == "auto" and device == devices.SIMULATOR:
            target = home.name
        elif target == "auto" and device is None:
            if problem := _absence(home.device):
                warnings.warn(f"the model was saved for {home.name}, but will run elsewhere: {problem}", stacklevel=2)
            else:
                target = home.device
    return _compile(saved, target, device, {})


def _absence(device: str) -> str | None:
    """Why this machine has no such device."""
    try:
        return devices.hardware_problem(devices.resolve(device, device)[0])
    except Error as error:
        return str(error)


def _compile(saved: Contents, target: str, device: str | None, sizes: Mapping[str, int]) -> Model:
    from tilewright import api

    settings = {**saved.settings, "sizes": {**saved.settings["sizes"], **sizes}}
    source: Any = saved.source  # no source that users can name
    return api.compile(source, target=target, device=device, **settings)


def _specialize(saved: Contents, sizes: Mapping[str, int], computed: Mapping[str, int]) -> Model:
    device = TARGETS[saved.target].device
    model = _compile(saved, device, device, sizes)
    return model.specialize({}, computed) if computed else model
