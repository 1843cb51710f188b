"""Chooses the target and the device that serve the tensors of a PyTorch device."""

import os

import torch

from tilewright import devices
from tilewright.errors import Error
from tilewright.targets import Target

_VARIABLES = "TILEWRIGHT_TARGET", "TILEWRIGHT_DEVICE"


def placement_for(device: torch.device) -> tuple[Target, str]:
    """Kernels run where the tensors are, unless the environment says otherwise."""
    if device.type not in ("cpu", "cuda") or device.index:
        raise Error(f"device {device} is not supported; use cpu or cuda:0")
    is_chosen = any(os.environ.get(name, "") not in ("", "auto") for name in _VARIABLES)
    return devices.resolve(None if is_chosen else device.type, None)
