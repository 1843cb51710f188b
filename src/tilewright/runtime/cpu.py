"""Runs a program on the CPU: one native call, with the interpreter's lock released."""

import array
import ctypes
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import llvmlite.binding as llvm

from tilewright.program import Program
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.runtime.pool import on_pool

_LIBRARIES_PER_LINKER = 32
_library_numbers = itertools.count()


@functools.lru_cache(1)
def _linker(_generation: int) -> Any:
    """It keeps some 30 KB of each library that is gone, so it is replaced in time, and goes with its last one."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts if they land more than 2 GB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(objects: Iterable[bytes], *exports: str) -> Any:
    builder = llvm.JITLibraryBuilder().add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for code in dict.fromkeys(objects):
        builder.add_object_img(code)
    number = next(_library_numbers)
    return builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"program{number}")


class _Workspace:
    def __init__(self) -> None:
        self._memory = arrays.aligned_bytes(0)
        self.binding: Binding | None = None
        self.slots: list[int] = []

    def lay_out(self, binding: Binding) -> None:
        if self._memory.size < binding.slot_offsets[-1]:
            self._memory = arrays.aligned_bytes(binding.slot_offsets[-1])
        self.binding, self.slots = binding, binding.slot_addresses(arrays.address_of(self._memory))


class CpuExecutable:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._library = link([*program.host_code, *(kernel.code for kernel in program.kernels)], "plan", "pool_work")
        self.plan_address: int = self._library["plan"]
        self._plan = on_pool(self._library, "plan")
        self.constants = list(map(arrays.address_of, program.constants))
        self._workspaces: list[_Workspace] = []  # not in use; concurrent calls each take their own

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        inputs, outputs = list(map(arrays.to_host, inputs)), binding.empty_outputs()
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = _Workspace()
        if workspace.binding is not binding:
            workspace.lay_out(binding)
        self.run_at(binding, [*map(arrays.address_of, inputs + outputs), *self.constants, *workspace.slots])
        self._workspaces.append(workspace)
        return outputs

    def run_at(self, binding: Binding, addresses: list[int], stream: int = 0) -> None:
        """Run on the caller's memory, unchecked. `addresses` are the program's table, up to the status word."""
        status = ctypes.c_uint32()
        table = array.array("q", [*binding.sizes, *addresses, ctypes.addressof(status)])
        self._plan(table.buffer_info()[0])
        self.program.raise_fault(status.value)
