"""Where the kernels for the tensors of a PyTorch device run, and the scratch memory that they get there."""

import itertools
import os
import threading
from typing import NamedTuple

import torch

from tilewright import devices
from tilewright.errors import Error
from tilewright.runtime.binding import Binding
from tilewright.targets import Target

_VARIABLES = "TILEWRIGHT_TARGET", "TILEWRIGHT_DEVICE"
_MOST_KEPT_BYTES = 32 << 20  # of GPU memory; beyond this, other tensors need it between calls


class Placement(NamedTuple):
    target: Target
    runner: str  # the name of one of our devices
    memory: torch.device


def placement_for(device: torch.device) -> Placement:
    """Kernels run where the tensors are, unless the environment says otherwise."""
    if device.type not in ("cpu", "cuda") or device.index:
        raise Error(f"device {device} is not supported; use cpu or cuda:0")
    is_chosen = any(os.environ.get(name, "") not in ("", "auto") for name in _VARIABLES)
    target, runner = devices.resolve(None if is_chosen else device.type, None)
    return Placement(target, runner, torch.device("cuda:0" if runner == "cuda" else "cpu"))


def is_row_major(tensor: torch.Tensor, memory: torch.device) -> bool:
    """Whether kernels can use the tensor where it lies."""
    return bool(tensor.device == memory and tensor.is_contiguous() and not tensor.is_neg())


class _Workspaces(threading.local):
    """A thread's calls on one stream run in turn, so they can share.

    A workspace that stays where it is needs no page faults on a CPU, and lets a GPU replay its launches unchanged.
    """

    def __init__(self) -> None:
        self.by_stream: dict[int | None, torch.Tensor] = {}


_workspaces = _Workspaces()


def scratch_for(binding: Binding, memory: torch.device, stream: int | None) -> tuple[object, list[int]]:
    """What holds the memory of the program's slots, and their addresses. `stream` is None on the CPU."""
    kept, offsets = _workspaces.by_stream, binding.slot_offsets
    if stream is not None and (offsets[-1] > _MOST_KEPT_BYTES or torch.cuda.is_current_stream_capturing()):
        # Each is as large as a tensor, so it can take the place of one that has been freed.
        slots = [
            torch.empty(end - start, dtype=torch.uint8, device=memory) for start, end in itertools.pairwise(offsets)
        ]
        return slots, [slot.data_ptr() for slot in slots]
    if stream not in kept or kept[stream].nbytes < offsets[-1]:
        kept[stream] = torch.empty(offsets[-1], dtype=torch.uint8, device=memory)
    return kept[stream], binding.slot_addresses(kept[stream].data_ptr())
