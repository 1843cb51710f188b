"""What is particular to NVIDIA GPUs: predicated accesses, and the PTX of each intrinsic."""

from collections.abc import Sequence

from tilewright.backends.emitter import NAME, memory_type
from tilewright.backends.gpu import GpuEmitter
from tilewright.backends.llvm_text import Operand
from tilewright.buffers import Buffer, Space, TensorMap
from tilewright.dtypes import DType
from tilewright.indexing.expression import Index
from tilewright.targets import Target
from tilewright.thread import ir

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "ptr": "l", "ptr addrspace(1)": "l"}
_SPACES = {Space.GLOBAL: "global", Space.STAGED: "shared"}
_ROUGH = {
    "rough_exp2": "call float @llvm.nvvm.ex2.approx.ftz.f32({})",
    "rough_reciprocal": "call float @llvm.nvvm.rcp.approx.ftz.f({})",
    "rough_reciprocal_root": "call float @llvm.nvvm.rsqrt.approx.ftz.f({})",
    "rough_tanh": 'call float asm "tanh.approx.f32 $0, $1;", "=f,f"({})',
}
_OPERAND_TYPES = {DType.BFLOAT16: "bf16", DType.FLOAT16: "f16"}
_PACKED = "add", "subtract", "multiply", "maximum", "minimum"

# Operands are $0, $1 and so on, and attributes are in braces.
_PTX = {
    "workgroup_barrier": "bar.sync 0;",
    "cluster_barrier": "barrier.cluster.arrive.{order}; barrier.cluster.wait;",
    "subgroup_barrier": "bar.warp.sync -1;",
    "start_dependents": "griddepcontrol.launch_dependents;",
    "await_dependencies": "griddepcontrol.wait;",
    "barrier_init": "mbarrier.init.shared.b64 [$0], {count};",
    "barrier_init_fence": "fence.mbarrier_init.release.cluster;",
    "barrier_arrive": "mbarrier.arrive.shared.b64 _, [$0];",
    "barrier_arrive_remote": (
        "{{ .reg .b32 a; mapa.shared::cluster.u32 a, $0, $1; mbarrier.arrive.shared::cluster.b64 _, [a]; }}"
    ),
    "barrier_expect": "mbarrier.arrive.expect_tx.shared.b64 _, [$0], {bytes};",
    "barrier_wait": (
        "{{ .reg .pred p; W${{:uid}}: mbarrier.try_wait.parity.shared.b64 p, [$0], $1; @!p bra W${{:uid}}; }}"
    ),
    "async_fence": "fence.proxy.async.shared::cta;",
    "async_commit": "cp.async.commit_group;",
    "async_wait": "cp.async.wait_group {pending};",
    "prefetch": "cp.async.bulk.prefetch.L2.global [$0], $1;",
    "prefetch_map": "prefetch.tensormap [$0];",
    "bulk_store_wait": "cp.async.bulk.wait_group.read {pending};",
    # The assembler schedules within basic blocks, so this is a branch: it is never taken, as grids have one dimension.
    "hold_order": (
        "{{ .reg .pred p; .reg .b32 y; mov.u32 y, %nctaid.y; setp.eq.u32 p, y, 2;"
        " H${{:uid}}: @p nanosleep.u32 0; @p bra H${{:uid}}; }}"
    ),
    "mma_fence": "wgmma.fence.sync.aligned;",
    "mma_commit": "wgmma.commit_group.sync.aligned;",
    "mma_wait": "wgmma.wait_group.sync.aligned {pending};",
}


def _placeholders(start: int, count: int) -> str:
    return "{" + ", ".join(f"${start + n}" for n in range(count)) + "}"


def _exact_bfloat16(value: Operand) -> Operand | None:
    """A float constant is written as the bits of a double, and so may one of bfloat16 be, if none are lost."""
    is_exact = value.text.startswith("0x") and int(value.text, 16) % 2**45 == 0
    return value._replace(element="bfloat") if is_exact and not 0 < int(value.text, 16) >> 52 & 0x7FF < 897 else None


class NvidiaEmitter(GpuEmitter):
    device_scope = "device"

    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self._narrow_forms: dict[Operand, Operand] = {}  # of floats that were bfloat16
        self._packed_forms: dict[Operand, Operand] = {}  # of results, rounded to bfloat16

    def definition(self) -> str:
        kernel = self.kernel
        parameters = [
            f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" %map{n}' for n in range(len(kernel.tensor_maps))
        ]
        parameters += self.bind_parameters()

        thread, workgroup = (
            self.emit("i32", f"call i32 @llvm.nvvm.read.ptx.sreg.{name}.x()") for name in ("tid", "ctaid")
        )
        self.bind(kernel.workgroup, workgroup)
        self.bind(kernel.lane, self.binary("urem", thread, self.target.lanes))
        subgroup = self.binary("udiv", thread, self.target.lanes)
        if kernel.occupancy:  # a shuffle tells the assembler that the number is uniform, as descriptors should be
            (subgroup,) = self._assembly("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [subgroup], ["i32"])
        self.bind(kernel.subgroup, subgroup)
        base = self.emit("i32", "ptrtoint ptr addrspace(3) @staged to i32")
        self.bind(ir.STAGED_BASE, self.binary("lshr", self.binary("and", base, 0x3FFFF), 4))
        self.block(kernel.body)

        attributes = f'"nvvm.reqntid"="{kernel.threads}"'
        if kernel.occupancy:
            attributes += f' "nvvm.minctasm"="{kernel.occupancy}"'
        return (
            "@staged = external addrspace(3) global [0 x i8], align 1024\n"
            f"define ptx_kernel void @{NAME}({', '.join(parameters)}) convergent {attributes} {{\n{self.body()}\n}}"
        )

    def _assembly(
        self, text: str, inputs: Sequence[Operand] = (), outputs: Sequence[str] = (), tied: int = 0
    ) -> list[Operand]:
        """The first `tied` inputs are in the registers of the outputs."""
        constraints = [f"={_CONSTRAINTS[element]}" for element in outputs]
        constraints += (str(n) if n < tied else _CONSTRAINTS[operand.element] for n, operand in enumerate(inputs))
        result = "void" if not outputs else outputs[0] if len(outputs) == 1 else "{" + ", ".join(outputs) + "}"
        effects, arguments = ",".join([*constraints, "~{memory}"]), ", ".join(map(str, inputs))
        call = f'call {result} asm sideeffect "{text}", "{effects}"({arguments}) convergent'
        if not outputs:
            self.lines.append(call)
            return []
        value = self.emit(result, call)
        return (
            [value]
            if len(outputs) == 1
            else [self.emit(x, f"extractvalue {value}, {n}") for n, x in enumerate(outputs)]
        )

    def _predicated(self, verb: str, buffer: Buffer, offset: Index, width: int) -> tuple[str, Operand, int]:
        """The mnemonic, the address's register and its immediate."""
        size = width * buffer.dtype.bytes
        pointer = self.first_address(buffer, offset - offset.offset, width)
        if buffer.space is Space.STAGED:
            pointer = self.convert("ptrtoint", pointer, "i32")
        kind = f"v{size // 4}.b32" if size > 4 else f"b{8 * size}"
        immediate = offset.offset * buffer.dtype.bytes
        if abs(immediate) >= 2**31:
            pointer, immediate = self.first_address(buffer, offset, width), 0
        return f"{verb}.{_SPACES[buffer.space]}.{kind}", pointer, immediate

    def masked_load(self, load: ir.Load) -> Operand:
        """A predicate, where LLVM would make a branch."""
        buffer, width = load.buffer, load.result.width
        size, element = width * buffer.dtype.bytes, memory_type(buffer.dtype)
        mnemonic, pointer, immediate = self._predicated("ld", buffer, load.offset, width)
        zeros = [Operand("i32" if size >= 4 else "i16", "0")] * max(1, size // 4)
        text = f"@${2 * len(zeros) + 1} {mnemonic} {_placeholders(0, len(zeros))}, [${2 * len(zeros)}+{immediate}];"
        words = self._assembly(
            text, [*zeros, pointer, self.test(load.bounds)], [zero.element for zero in zeros], len(zeros)
        )
        return self.from_words(words, size, element, width)

    def masked_store(self, store: ir.Store, value: Operand) -> None:
        size = value.width * store.buffer.dtype.bytes
        mnemonic, pointer, immediate = self._predicated("st", store.buffer, store.offset, value.width)
        words = self.words(value, size)
        self._assembly(
            f"@$0 {mnemonic} [$1+{immediate}], {_placeholders(2, len(words))};",
            [self.test(store.bounds), pointer, *words],
        )

    def widen_bfloat16(self, value: Operand) -> Operand:
        if value.width == 1:
            return super().widen_bfloat16(value)
        pairs = self.words(value, 2 * value.width)
        halves = [half for pair in pairs for half in (self.binary("shl", pair, 16), self.binary("and", pair, -(2**16)))]
        wide = self.convert("bitcast", self.join(halves), "float")
        self._narrow_forms[wide] = self.convert("bitcast", value, "bfloat")
        return wide

    def round_to_bfloat16(self, value: Operand) -> Operand:
        """In pairs, which take the conversion unit a quarter of the time that single elements do."""
        if value in self._packed_forms:
            return self.convert("bitcast", self._packed_forms[value], "i16")
        elements = [self.slice(value, n, 1) for n in range(value.width)]
        pairs = (
            self.emit("bfloat", f"call <2 x bfloat> @llvm.nvvm.ff2bf16x2.rn({high}, {low})", 2)
            for low, high in zip(elements[::2], elements[1::2] or elements, strict=True)
        )
        return self.slice(self.join([self.convert("bitcast", pair, "i16") for pair in pairs]), 0, value.width)

    def rough(self, name: str, value: Operand) -> Operand:
        return self.emit("float", _ROUGH[name].format(value))

    def arithmetic(self, name: str, dtype: DType, operands: list[Operand]) -> Operand:
        result = super().arithmetic(name, dtype, operands)
        if dtype is DType.FLOAT32 and name in _PACKED:
            # If it is then rounded, one instruction on pairs gives the same bits. LLVM drops the form that is unused.
            narrow = [self._narrow_forms.get(x) or _exact_bfloat16(x) for x in operands]
            if all(narrow) and result.width > 1:
                self._packed_forms[result] = super().arithmetic(name, dtype, list(filter(None, narrow)))
        return result

    def _operand(self, operand: ir.Operand) -> Operand:
        match operand:
            case ir.Address(buffer, offset):
                pointer = self.address(buffer, offset)
                return self.convert("ptrtoint", pointer, "i32") if buffer.space is Space.STAGED else pointer
            case TensorMap():
                return Operand("ptr", f"%map{self.kernel.tensor_maps.index(operand)}")
            case ir.Value():
                return self.read(operand)
        return self.index(operand, "i32")

    def target_intrinsic(self, intrinsic: ir.Intrinsic) -> None:
        operands, attributes = list(map(self._operand, intrinsic.operands)), intrinsic.attributes
        match intrinsic.name:
            case "shuffle_xor":
                self.shuffle(operands[0], intrinsic.results[0], attributes["mask"])
            case "elect":
                self.write(intrinsic.results[0], self._assembly("elect.sync _|$0, -1;", [], ["i1"])[0])
            case "set_registers":
                self._assembly(
                    f"setmaxnreg.{'inc' if attributes['increase'] else 'dec'}.sync.aligned.u32 {attributes['count']};"
                )
            case "bulk_load":
                self._bulk_load(intrinsic, operands)
            case "bulk_store":
                rank = len(operands) - 2
                copy = (
                    f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [$0, {_placeholders(2, rank)}], [$1];"
                )
                self._assembly(f"{copy} cp.async.bulk.commit_group;", operands)
            case "mma" | "mma_from_registers":
                self._mma(intrinsic, operands)
            case "async_copy":
                size, (destination, source, is_inside) = attributes["size"], operands
                taken = self.select(is_inside, Operand("i32", str(size)), Operand("i32", "0"))  # the rest is zeros
                text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
                self._assembly(text, [destination, source, taken])
            case "load_blocks":
                mnemonic = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * attributes['transposed']}.shared.b16"
                self._updating(intrinsic.results, f"{mnemonic} {_placeholders(0, 4)}, [$4];", operands, reads=False)
            case "lane_mma":
                kind = _OPERAND_TYPES[attributes["dtype"]]
                sums, left, right = _placeholders(0, 4), _placeholders(8, 4), _placeholders(12, 2)
                text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {sums}, {left}, {right}, {sums};"
                self._updating(intrinsic.results, text, [self.convert("bitcast", x, "i32", 1) for x in operands])
            case name:
                self._updating(intrinsic.results, _PTX[name].format(**attributes), operands)

    def _updating(
        self, registers: Sequence[ir.Value], text: str, operands: Sequence[Operand], reads: bool = True
    ) -> None:
        """Assembly that writes the matrix unit's registers. Tying them keeps LLVM from moving their uses across it."""
        parts = [("float", x.width) if x.dtype is DType.FLOAT32 else ("i32", x.width // 2) for x in registers]
        vectors = (self.convert("bitcast", self.read(x), *part) for x, part in zip(registers, parts, strict=True))
        tied = [self.slice(vector, n, 1) for vector in vectors for n in range(vector.width)] if reads else []
        outputs = [element for element, count in parts for _ in range(count)]
        results = iter(self._assembly(text, [*tied, *operands], outputs, len(tied)))
        for register, (_, count) in zip(registers, parts, strict=True):
            joined = self.join([next(results) for _ in range(count)])
            self.write(register, self.convert("bitcast", joined, memory_type(register.dtype), register.width))

    def exchange(self, word: Operand, mask: int) -> Operand:
        return self._assembly(f"shfl.sync.bfly.b32 $0, $1, {mask}, 31, -1;", [word], ["i32"])[0]

    def _bulk_load(self, intrinsic: ir.Intrinsic, operands: list[Operand]) -> None:
        tensor_map, mask = intrinsic.operands[0], intrinsic.attributes["multicast"]
        assert isinstance(tensor_map, TensorMap)
        rank = len(tensor_map.extents)
        offsets = [self.resize(offset, "i16") for offset in operands[3 + rank :]]
        mode, tail = (".im2col", f", {_placeholders(3 + rank, len(offsets))}") if offsets else ("", "")
        multicast, receivers = (".multicast::cluster", f", {mask}") if mask else ("", "")
        mnemonic = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes{multicast}"
        self._assembly(
            f"{mnemonic} [$1], [$0, {_placeholders(3, rank)}], [$2]{tail}{receivers};",
            [*operands[: 3 + rank], *offsets],
        )

    def _mma(self, intrinsic: ir.Intrinsic, operands: list[Operand]) -> None:
        attributes, high_words = intrinsic.attributes, intrinsic.attributes["high_words"]
        held = [self.convert("bitcast", pair, "i32", 1) for pair in operands[: -len(high_words)]]
        descriptors = [
            self.binary("or", self.convert("zext", low, "i64"), Operand("i64", str((high << 32) - (high >> 31 << 64))))
            for low, high in zip(operands[len(held) :], high_words, strict=True)
        ]
        count, accumulates = sum(result.width for result in intrinsic.results), attributes["accumulates"]
        kind, first = _OPERAND_TYPES[attributes["dtype"]], count * (1 + accumulates)
        mnemonic = f"wgmma.mma_async.sync.aligned.m64n{attributes['columns']}k16.f32.{kind}.{kind}"
        sides = f"{_placeholders(first, len(held)) if held else f'${first}'}, ${first + len(operands) - 1}"
        flags = ", ".join(str(int(flag)) for flag in (accumulates, 1, 1, *attributes["transposed"]))
        text = f"{mnemonic} {_placeholders(0, count)}, {sides}, {flags};"
        self._updating(intrinsic.results, text, held + descriptors, reads=accumulates)
