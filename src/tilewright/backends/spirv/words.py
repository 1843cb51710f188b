"""The binary form of a SPIR-V module with one compute entry point. The numbers are the specification's."""

from __future__ import annotations

import enum
import itertools

import numpy as np

from tilewright.dtypes import DType
from tilewright.runtime.vulkan_interface import ENTRY_POINT, Capability

_MAGIC, _VERSION = 0x07230203, 0x00010300
_LOGICAL, _GLSL450, _COMPUTE, _LOCAL_SIZE = 0, 1, 5, 17
_WIDE = {DType.FLOAT64: Capability.FLOAT64, DType.INT64: Capability.INT64, DType.UINT64: Capability.INT64}


class Op(enum.IntEnum):
    EXT_INST_IMPORT, EXT_INST, MEMORY_MODEL, ENTRY_POINT, EXECUTION_MODE, CAPABILITY = 11, 12, 14, 15, 16, 17
    TYPE_VOID, TYPE_BOOL, TYPE_INT, TYPE_FLOAT, TYPE_VECTOR = 19, 20, 21, 22, 23
    TYPE_ARRAY, TYPE_RUNTIME_ARRAY, TYPE_STRUCT, TYPE_POINTER, TYPE_FUNCTION = 28, 29, 30, 32, 33
    CONSTANT_TRUE, CONSTANT_FALSE, CONSTANT = 41, 42, 43
    FUNCTION, FUNCTION_END, VARIABLE, LOAD, STORE, ACCESS_CHAIN = 54, 56, 59, 61, 62, 65
    DECORATE, MEMBER_DECORATE, COMPOSITE_CONSTRUCT, COMPOSITE_EXTRACT = 71, 72, 80, 81
    CONVERT_F_TO_U, CONVERT_F_TO_S, CONVERT_S_TO_F, CONVERT_U_TO_F = 109, 110, 111, 112
    U_CONVERT, S_CONVERT, F_CONVERT, BITCAST = 113, 114, 115, 124
    I_ADD, F_ADD, I_SUB, F_SUB, I_MUL, F_MUL, U_DIV, F_DIV = 128, 129, 130, 131, 132, 133, 134, 136
    LOGICAL_NOT_EQUAL, LOGICAL_OR, LOGICAL_AND, LOGICAL_NOT, SELECT = 165, 166, 167, 168, 169
    I_EQUAL, U_LESS_THAN, S_LESS_THAN, U_LESS_THAN_EQUAL, S_LESS_THAN_EQUAL = 170, 176, 177, 178, 179
    F_ORD_EQUAL, F_ORD_LESS_THAN, F_ORD_LESS_THAN_EQUAL = 180, 184, 188
    SHIFT_RIGHT_LOGICAL, SHIFT_RIGHT_ARITHMETIC, SHIFT_LEFT_LOGICAL = 194, 195, 196
    BITWISE_OR, BITWISE_XOR, BITWISE_AND = 197, 198, 199
    CONTROL_BARRIER, ATOMIC_AND, ATOMIC_OR = 224, 240, 241
    LOOP_MERGE, SELECTION_MERGE, LABEL, BRANCH, BRANCH_CONDITIONAL, RETURN = 246, 247, 248, 249, 250, 253
    GROUP_NON_UNIFORM_SHUFFLE_XOR = 346


class Glsl(enum.IntEnum):
    ROUND_EVEN, FLOOR, CEIL, EXP2, SQRT, FMA = 2, 8, 9, 29, 31, 50


class Storage(enum.IntEnum):
    INPUT, UNIFORM, WORKGROUP, FUNCTION, STORAGE_BUFFER = 1, 2, 4, 7, 12


class Decoration(enum.IntEnum):
    BLOCK, ARRAY_STRIDE, BUILT_IN, BINDING, DESCRIPTOR_SET, OFFSET = 2, 6, 11, 33, 34, 35


class BuiltIn(enum.IntEnum):
    WORKGROUP_ID, LOCAL_INVOCATION_INDEX, SUBGROUP_SIZE, SUBGROUP_LOCAL_INVOCATION_ID = 26, 29, 36, 41


class Scope(enum.IntEnum):
    DEVICE, WORKGROUP, SUBGROUP = 1, 2, 3


def instruction(opcode: Op, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | opcode, *operands]


def _words(data: bytes) -> list[int]:
    return list(map(int, np.frombuffer(data, "<u4")))


def _string(text: str) -> list[int]:
    return _words(text.encode().ljust(len(text) // 4 * 4 + 4, b"\0"))


class Module:
    """Everything outside the function. Types and constants are declared once, on first use."""

    def __init__(self) -> None:
        self.fresh = itertools.count(1).__next__
        self.glsl, self.capabilities = self.fresh(), {Capability.SHADER}
        self._inputs: list[int] = []
        self._decorations: list[int] = []
        self._declarations: list[int] = []
        self._declared: dict[tuple[int, ...], int] = {}

    def type(self, opcode: Op, *operands: int) -> int:
        if (key := (opcode, *operands)) not in self._declared:
            self._declared[key] = self._new_type(opcode, *operands)
        return self._declared[key]

    def _new_type(self, opcode: Op, *operands: int) -> int:
        self._declarations += instruction(opcode, result := self.fresh(), *operands)
        return result

    def number_type(self, dtype: DType, width: int = 1) -> int:
        if width > 1:
            return self.type(Op.TYPE_VECTOR, self.number_type(dtype), width)
        if dtype is DType.BOOL:
            return self.type(Op.TYPE_BOOL)
        if dtype in _WIDE:
            self.capabilities.add(_WIDE[dtype])
        bits = 8 * dtype.bytes
        return self.type(Op.TYPE_FLOAT, bits) if dtype.is_float else self.type(Op.TYPE_INT, bits, dtype.is_signed)

    def constant(self, dtype: DType, value: int) -> int:
        """An integer, which wraps around, or a boolean."""
        if dtype is DType.BOOL:
            opcode, words = Op.CONSTANT_TRUE if value else Op.CONSTANT_FALSE, []
        else:
            opcode, words = Op.CONSTANT, [value >> shift & 0xFFFFFFFF for shift in range(0, 8 * dtype.bytes, 32)]
        if (key := (opcode, kind := self.number_type(dtype), *words)) not in self._declared:
            self._declared[key] = self.fresh()
            self._declarations += instruction(opcode, kind, self._declared[key], *words)
        return self._declared[key]

    def _decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self._decorations += instruction(Op.DECORATE, target, decoration, *operands)

    def _variable(self, storage: Storage, kind: int) -> int:
        pointer = self.type(Op.TYPE_POINTER, storage, kind)
        self._declarations += instruction(Op.VARIABLE, pointer, result := self.fresh(), storage)
        return result

    def built_in(self, name: BuiltIn, kind: int) -> int:
        self._inputs.append(result := self._variable(Storage.INPUT, kind))
        self._decorate(result, Decoration.BUILT_IN, name)
        return result

    def workgroup_array(self, element: int, length: int) -> int:
        return self._variable(Storage.WORKGROUP, self.type(Op.TYPE_ARRAY, element, self.constant(DType.UINT32, length)))

    def storage_array(self, binding: int, element: int, element_bytes: int) -> int:
        """The array is the only member of a structure."""
        self._decorate(array := self._new_type(Op.TYPE_RUNTIME_ARRAY, element), Decoration.ARRAY_STRIDE, element_bytes)
        return self._bound(Storage.STORAGE_BUFFER, binding, [array])

    def uniform_words(self, binding: int, count: int) -> int:
        return self._bound(Storage.UNIFORM, binding, [self.number_type(DType.UINT32)] * count)

    def _bound(self, storage: Storage, binding: int, members: list[int]) -> int:
        self._decorate(structure := self._new_type(Op.TYPE_STRUCT, *members), Decoration.BLOCK)
        for member in range(len(members)):
            self._decorations += instruction(Op.MEMBER_DECORATE, structure, member, Decoration.OFFSET, 4 * member)
        self._decorate(result := self._variable(storage, structure), Decoration.DESCRIPTOR_SET, 0)
        self._decorate(result, Decoration.BINDING, binding)
        return result

    def assemble(self, body: list[int], threads: int) -> bytes:
        void, function, label = self.type(Op.TYPE_VOID), self.fresh(), self.fresh()
        signature = self.type(Op.TYPE_FUNCTION, void)
        sections = [
            [_MAGIC, _VERSION, 0, self.fresh(), 0],
            *(instruction(Op.CAPABILITY, capability) for capability in sorted(self.capabilities)),
            instruction(Op.EXT_INST_IMPORT, self.glsl, *_string("GLSL.std.450")),
            instruction(Op.MEMORY_MODEL, _LOGICAL, _GLSL450),
            instruction(Op.ENTRY_POINT, _COMPUTE, function, *_string(ENTRY_POINT), *self._inputs),
            instruction(Op.EXECUTION_MODE, function, _LOCAL_SIZE, threads, 1, 1),
            self._decorations,
            self._declarations,
            instruction(Op.FUNCTION, void, function, 0, signature),
            instruction(Op.LABEL, label),
            body,
            instruction(Op.RETURN),
            instruction(Op.FUNCTION_END),
        ]
        return np.fromiter(itertools.chain(*sections), "<u4").tobytes()
