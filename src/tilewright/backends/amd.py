"""What is particular to AMD GPUs: buffer loads, copies straight to LDS, MFMA and WMMA, and linking."""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

from tilewright.backends.emitter import NAME, constant, memory_type
from tilewright.backends.gpu import GpuEmitter
from tilewright.backends.llvm_text import Operand, vector_type
from tilewright.buffers import Buffer, Space
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph.approximations import LOG2_E
from tilewright.graph.scalar import literal
from tilewright.indexing.expression import ZERO, Index
from tilewright.indexing.layout import element_of
from tilewright.targets.amd import BUFFER_REACH_BYTES
from tilewright.thread import ir

# For each instruction and operand type: LLVM's name, and the type and width of the vectors that it takes.
_MATRIX = {
    ("mfma.16x16x16.twice", DType.FLOAT16): ("mfma.f32.16x16x16f16", "half", 4),
    ("mfma.16x16x16.twice", DType.BFLOAT16): ("mfma.f32.16x16x16bf16.1k", "i16", 4),
    ("mfma.16x16x32", DType.FLOAT16): ("mfma.f32.16x16x32.f16", "half", 8),
    ("mfma.16x16x32", DType.BFLOAT16): ("mfma.f32.16x16x32.bf16", "bfloat", 8),
    ("wmma.rdna3", DType.FLOAT16): ("wmma.f32.16x16x16.f16", "half", 16),
    ("wmma.rdna3", DType.BFLOAT16): ("wmma.f32.16x16x16.bf16", "i16", 16),
    ("wmma.rdna4", DType.FLOAT16): ("wmma.f32.16x16x16.f16", "half", 8),
    ("wmma.rdna4", DType.BFLOAT16): ("wmma.f32.16x16x16.bf16", "i16", 8),
}
# A descriptor's last word, by the lanes of a wave: 32-bit data, and on RDNA the check of raw offsets.
_DESCRIPTOR_FLAGS = {64: 0x27000, 32: 0x31027000}
_SIMDS = 4  # in a unit
_MOST_PENDING = 63
_TANH_IS_LINEAR = 2.0**-6  # below this, to a twentieth of bfloat16's last place
# Unless it is told that they differ, LLVM waits for all copies to LDS before each read of it.
_OF_COPIES, _OF_READS = (f'!{{!{{!"{name}", !{{!"staged"}}}}}}' for name in ("copies", "reads"))


class AmdEmitter(GpuEmitter):
    device_scope, variable_space = "agent", "addrspace(5)"

    def definition(self) -> str:
        kernel, lanes = self.kernel, self.target.lanes
        self._copies_per_group = _copies_per_group(kernel)
        parameters = self.bind_parameters()
        thread, workgroup = (self._call("i32", f"{name}.id.x") for name in ("workitem", "workgroup"))
        self.bind(kernel.workgroup, workgroup)
        self.bind(kernel.lane, self.binary("urem", thread, lanes))
        self.bind(kernel.subgroup, self._call("i32", "readfirstlane", self.binary("udiv", thread, lanes)))
        self.block(kernel.body)

        attributes = f'"amdgpu-flat-work-group-size"="{kernel.threads},{kernel.threads}"'
        if kernel.occupancy:
            attributes += f' "amdgpu-waves-per-eu"="{-(-kernel.occupancy * kernel.threads // (lanes * _SIMDS))}"'
        return (
            f"@staged = internal addrspace(3) global [{max(1, kernel.staged_bytes)} x i8] poison, align 1024\n"
            f"define amdgpu_kernel void @{NAME}({', '.join(parameters)}) convergent {attributes} {{\n{self.body()}\n}}"
        )

    def _call(self, element: str, name: str, *operands: Operand | str, width: int = 1) -> Operand:
        arguments = ", ".join(map(str, operands))
        return self.emit(element, f"call {vector_type(element, width)} @llvm.amdgcn.{name}({arguments})", width)

    def _in_buffer(self, buffer: Buffer, offset: Index, is_inside: Operand) -> tuple[Operand, Operand]:
        """A descriptor, and a byte offset at which the hardware's own check gives zeros unless `is_inside`."""
        length = self.index(buffer.size * buffer.dtype.bytes, "i64")
        flags = f"i32 {_DESCRIPTOR_FLAGS[self.target.lanes]}"
        descriptor = self._call("ptr addrspace(8)", "make.buffer.rsrc", self.pointers[buffer], "i16 0", length, flags)
        outside = Operand("i32", str(-BUFFER_REACH_BYTES))
        return descriptor, self.select(is_inside, self.index(offset * buffer.dtype.bytes, "i32"), outside)

    def plain_load(self, load: ir.Load, metadata: str = "") -> Operand:
        is_beside_copies = self._copies_per_group is not None and load.buffer.space is Space.STAGED
        return super().plain_load(load, f", !alias.scope {_OF_READS}, !noalias {_OF_COPIES}" * is_beside_copies)

    def masked_load(self, load: ir.Load) -> Operand:
        buffer, width, is_inside = load.buffer, load.result.width, self.test(load.bounds)
        size, element = width * buffer.dtype.bytes, memory_type(buffer.dtype)
        if buffer.space is Space.GLOBAL and (buffer.size * buffer.dtype.bytes).is_below(BUFFER_REACH_BYTES):
            place = self._in_buffer(buffer, load.offset.substitute({element_of(width): ZERO}), is_inside)
            word, count = f"i{8 * min(size, 4)}", max(1, size // 4)
            words = self._call(word, "raw.ptr.buffer.load", *place, "i32 0", "i32 0", width=count)
            return self.convert("bitcast", words, element, width)
        before = self.label
        with self.when(is_inside):
            value, inside = self.plain_load(load), self.label
        return self.emit(element, f"phi {value.type} [{value.text}, %{inside}], [zeroinitializer, %{before}]", width)

    def masked_store(self, store: ir.Store, value: Operand) -> None:
        with self.when(self.test(store.bounds)):
            self.plain_store(store, value)

    def round_to_bfloat16(self, value: Operand) -> Operand:
        return self.convert("bitcast", self.convert("fptrunc", value, "bfloat"), "i16")

    def exchange(self, word: Operand, mask: int) -> Operand:
        source = self.binary("xor", self.index(self.kernel.lane, "i32"), mask)
        return self._call("i32", "ds.bpermute", self.binary("shl", source, 2), word)

    def rough(self, name: str, value: Operand) -> Operand:
        if instruction := {"rough_exp2": "exp2", "rough_reciprocal": "rcp", "rough_reciprocal_root": "rsq"}.get(name):
            return self._call("float", instruction, value)
        one, minus_two, scale, limit = (
            constant(DType.FLOAT32, literal(x, DType.FLOAT32).bits) for x in (1, -2, 2 * LOG2_E, _TANH_IS_LINEAR)
        )
        power = self.rough("rough_exp2", self.binary("fmul", value, scale))
        tanh = self.intrinsic("fma", self.rough("rough_reciprocal", self.binary("fadd", power, one)), minus_two, one)
        return self.select(self.binary("fcmp olt", self.intrinsic("fabs", value), limit), value, tanh)

    def target_intrinsic(self, intrinsic: ir.Intrinsic) -> None:
        attributes = intrinsic.attributes
        match intrinsic.name, intrinsic.operands:
            case "subgroup_barrier", ():
                self._barrier("wavefront", "wave.barrier")
            case "workgroup_barrier", () if self._copies_per_group is None:
                self._barrier("workgroup", "s.barrier")
            case "workgroup_barrier", ():  # the workgroup's fence would wait for the copies to later slots too
                self._barrier("wavefront", "s.barrier", _wait(staged=0))
            case "shuffle_xor", (ir.Value() as value,):
                self.shuffle(self.read(value), intrinsic.results[0], attributes["mask"])
            case "linear_copy", (ir.Address() as destination, ir.Address() as source, ir.Value() as is_inside):
                descriptor, offset = self._in_buffer(*source, self.read(is_inside))
                arguments = f"{descriptor}, {self.address(*destination)}, i32 {attributes['size']}, {offset}"
                call = f"call void @llvm.amdgcn.raw.ptr.buffer.load.lds({arguments}, i32 0, i32 0, i32 0)"
                self.lines.append(f"{call}, !alias.scope {_OF_COPIES}")
            case "async_commit", ():  # loads finish in order, so a wait counts instructions
                pass
            case "async_wait", ():
                self.lines.append(
                    _wait(loads=min(_MOST_PENDING, attributes["pending"] * (self._copies_per_group or 0)))
                )
            case "lane_mma", _:
                self._mma(intrinsic)
            case _:
                super().target_intrinsic(intrinsic)

    def _barrier(self, scope: str, name: str, *waits: str) -> None:
        release, acquire = (f'fence syncscope("{scope}") {order}' for order in ("release", "acquire"))
        self.lines += release, *waits, f"call void @llvm.amdgcn.{name}()", acquire

    def _mma(self, intrinsic: ir.Intrinsic) -> None:
        name, element, width = _MATRIX[intrinsic.attributes["instruction"], intrinsic.attributes["dtype"]]
        first, second = (self.convert("bitcast", self.read(x), element) for x in ir.values_read(intrinsic))
        sums = self.join(list(map(self.read, intrinsic.results)))
        no_broadcast = ["i32 0"] * 3 if name.startswith("mfma") else []
        for start in range(0, first.width, width):
            parts = (self.slice(x, start, width) for x in (first, second))
            sums = self._call("float", name, *parts, sums, *no_broadcast, width=sums.width)
        for number, register in enumerate(intrinsic.results):
            self.write(register, self.slice(sums, number * register.width, register.width))


def _wait(loads: int = _MOST_PENDING, staged: int = 15) -> str:
    """Until no more than so many are pending. CDNA has the first count in bits 0-3 and 14-15, the second in 8-11."""
    return f"call void @llvm.amdgcn.s.waitcnt(i32 {loads % 16 | loads // 16 << 14 | staged << 8 | 0x70})"


def _copies_per_group(kernel: ir.Kernel) -> int | None:
    """The fewest that every wave is sure to issue between two commits, or None if there are no commits."""
    blocks = (kernel.body, *(x.body for x in ir.operations(kernel.body) if isinstance(x, ir.For | ir.If)))
    names = ([x.name for x in block if isinstance(x, ir.Intrinsic)] for block in blocks)
    return min((x.count("linear_copy") for x in names if "async_commit" in x), default=None)


def link_code_object(relocatable: bytes) -> bytes:
    """The shared object that ROCm loads."""
    if not (package := importlib.util.find_spec("ziglang")) or not package.origin:
        raise Error("compiling for an AMD GPU needs a linker: pip install 'tilewright[amd]'")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.o").write_bytes(relocatable)
        command = [
            str(Path(package.origin).with_name("zig")),
            "ld.lld",
            "-shared",
            "--no-undefined",
            "kernel.o",
            "-o",
            "-",
        ]
        return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
