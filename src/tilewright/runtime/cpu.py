"""Runs a program on the CPU: one native call, with the interpreter's lock released."""

import array
import ctypes
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import llvmlite.binding as llvm

from tilewright.dtypes import Array
from tilewright.program import Program
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.runtime.pool import on_pool

_library_numbers = itertools.count()


@functools.cache
def _linker() -> Any:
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
    return builder.link(_linker(), f"program{next(_library_numbers)}")


class CpuExecutable:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._library = link([*program.host_code, *(kernel.code for kernel in program.kernels)], "plan", "pool_work")
        self.plan_address: int = self._library["plan"]
        self._plan = on_pool(self._library, "plan")
        self.constants = list(map(arrays.address_of, program.constants))
        self._workspaces: list[tuple[Array, int]] = []  # not in use; concurrent calls each take their own

    def _take_workspace(self, size: int) -> tuple[Array, int]:
        try:
            workspace, address = self._workspaces.pop()
            if workspace.size >= size:
                return workspace, address
        except IndexError:
            pass
        workspace = arrays.aligned_bytes(size)
        return workspace, arrays.address_of(workspace)

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        inputs = list(map(arrays.to_host, inputs))
        outputs = binding.empty_outputs()
        workspace, base = self._take_workspace(binding.slot_offsets[-1])
        self.run_at(
            binding, [*map(arrays.address_of, inputs + outputs), *self.constants, *binding.slot_addresses(base)]
        )
        self._workspaces.append((workspace, base))
        return outputs

    def run_at(self, binding: Binding, addresses: list[int], stream: int = 0) -> None:
        """Run on the caller's memory, unchecked. `addresses` are the program's table, up to the status word."""
        status = ctypes.c_uint32()
        table = array.array("q", [*binding.sizes, *addresses, ctypes.addressof(status)])
        self._plan(table.buffer_info()[0])
        self.program.raise_fault(status.value)
