"""What the GPU runtime needs of a driver. HIP's API follows CUDA's almost call for call, so most of it is a table."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error
from tilewright.program import Kernel, Launch
from tilewright.runtime.binding import Binding
from tilewright.runtime.overlap import Overlap

Entry = Callable[..., Any]  # of a driver's bindings, to be used with `call`


def call(function: Entry, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise Error(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


class Step(abc.ABC):
    """One launch at given sizes, with the arguments that it was last given."""

    def __init__(self, function: Any, launch: Launch, binding: Binding, overlap: Overlap, previous: Any) -> None:
        """`function` is what its driver loaded, and `previous` is the step before it, if any."""
        self.kernel, self.binding, self.overlap = launch.kernel, binding, overlap
        self.workgroups = binding(launch.kernel.workgroup_count)
        # In the program's table: of its buffers, and last of the one that it fetches ahead.
        self.positions = *launch.arguments, launch.arguments[0] if overlap.fetched is None else overlap.fetched
        self.addresses: list[int] = []
        self.arguments = 0  # the address of an array of pointers, one to each

    def bind(self, table: Sequence[int]) -> None:
        addresses = [table[position] for position in self.positions]
        if addresses == self.addresses:
            return
        (*buffers, fetched), overlap = addresses, self.overlap
        words = *buffers, *map(self.binding, self.kernel.sizes), overlap.is_independent, fetched, overlap.share_bytes
        fields = [*self.tensor_maps(addresses), *(struct.pack("Q", word) for word in words)]
        self.addresses, self._fields = addresses, list(map(ctypes.create_string_buffer, fields))
        self._pointers = (ctypes.c_void_p * len(fields))(*map(ctypes.addressof, self._fields))
        self.arguments = ctypes.addressof(self._pointers)

    def tensor_maps(self, addresses: Sequence[int]) -> list[bytes]:
        return []

    @abc.abstractmethod
    def launch(self, stream: Any) -> None: ...

    @abc.abstractmethod
    def node_parameters(self) -> Any:
        """The same launch, as `Driver.rebind_node` takes it."""


@dataclass(frozen=True)
class Driver:
    """For the first GPU. A stream is one of the driver's own objects, or its handle as an integer."""

    current: Callable[[], contextlib.AbstractContextManager[None]]  # directs this thread's calls to that GPU
    relaxed_capture: Callable[[], contextlib.AbstractContextManager[None]]  # allows allocation in a caller's capture
    load: Callable[[Kernel], Any]
    step: type[Step]
    captured_node: Callable[[Any], Any]  # of the last launch on a stream that is being captured
    shares_arrays: bool  # those that other libraries have on a GPU are in its memory
    allocate: Entry
    free: Entry
    allocate_host: Entry
    mapped: int  # its flag for memory that kernels can write
    device_address: Entry
    free_host: Entry
    upload: Entry
    download: Entry
    copy: Entry
    create_stream: Entry
    non_blocking: int  # its flag
    wait: Entry
    destroy_stream: Entry
    is_capturing: Entry
    begin_capture: Entry
    relaxed: Any  # its mode
    end_capture: Entry
    destroy_graph: Entry
    instantiate: Entry
    rebind_node: Entry
    launch_graph: Entry
    destroy_instance: Entry

    def release_with(self, owner: object, release: Entry, handle: Any) -> None:
        """The collector may run on any thread, in a forked child, or during somebody's stream capture."""
        process = os.getpid()

        def finalize() -> None:
            if os.getpid() == process:
                with contextlib.suppress(Error), self.current(), self.relaxed_capture():
                    release(handle)

        weakref.finalize(owner, finalize).atexit = False
