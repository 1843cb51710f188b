"""Hardware as data. The passes read these records and never ask which chip they describe."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.dtypes import DType
from tilewright.indexing.layout import Digit, Layout, Level


@dataclass(frozen=True)
class MatrixInstruction:
    """Multiplies `rows x depth` by `depth x columns` from staged memory, issued by a team of subgroups."""

    name: str
    operand_types: tuple[DType, ...]
    subgroups: int
    rows: int
    column_step: int
    most_columns: int
    depth: int
    products_per_cycle: int  # for one unit
    row_digits: tuple[Digit, ...]  # of the accumulator
    column_digits: tuple[Digit, ...]  # of `column_step` columns

    def accumulator_layout(self, teams: tuple[int, int], tile: tuple[int, int]) -> Layout:
        """A grid of teams, each holding `tile`. Registers are numbered in the order that the instruction wants."""
        per_step = Layout((self.row_digits, self.column_digits)).count(Level.REGISTER)
        steps = tile[1] // self.column_step
        rows = (
            Digit(Level.SUBGROUP, teams[0], self.subgroups * teams[1]),
            Digit(Level.REGISTER, tile[0] // self.rows, per_step * steps),
        )
        columns = (Digit(Level.SUBGROUP, teams[1], self.subgroups), Digit(Level.REGISTER, steps, per_step))
        return Layout(((*rows, *self.row_digits), (*columns, *self.column_digits)))


@dataclass(frozen=True)
class CopyEngine:
    """Moves boxes of a tensor between global and swizzled staged memory, filling with zeros outside it."""

    alignment_bytes: int
    most_axes: int
    longest_side: int
    largest_step: int
    corner_bits: tuple[int, ...]  # of a window's corners and offsets, for 1, 2 and 3 spatial axes


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    processor: str
    features: str
    lanes: int  # a CPU's subgroup is one thread that holds one vector
    vector_bytes: int
    registers: int  # on a CPU, vector registers; on a GPU, 32-bit registers of one unit
    staging_bytes: int  # shared memory of a workgroup, or what of a core's cache it may fill
    units: int  # cores or multiprocessors
    products_per_cycle: int  # float32, for one unit
    cache_bytes_per_cycle: float  # for one unit
    memory_bytes_per_cycle: float  # for the whole chip
    launch_cycles: int
    hertz: float  # under load
    most_workgroups: int = 2**31 - 1
    has_masked_vectors: bool = False
    matrix: MatrixInstruction | None = None
    copy_engine: CopyEngine | None = None

    @property
    def is_cpu(self) -> bool:
        return self.lanes == 1

    @property
    def float_vector(self) -> int:
        return self.vector_bytes // DType.FLOAT32.bytes

    def matrix_for(self, dtype: DType) -> MatrixInstruction | None:
        return self.matrix if self.matrix and dtype in self.matrix.operand_types else None


SM_90A = Target(
    name="sm_90a",
    triple="nvptx64-nvidia-cuda",
    processor="sm_90a",
    features="+ptx80",
    lanes=32,
    vector_bytes=16,
    registers=65536,
    staging_bytes=232448,
    units=132,
    products_per_cycle=128,
    cache_bytes_per_cycle=44,
    memory_bytes_per_cycle=2027,
    launch_cycles=2500,
    hertz=1.48e9,
    matrix=MatrixInstruction(
        name="wgmma",
        operand_types=(DType.BFLOAT16, DType.FLOAT16),
        subgroups=4,
        rows=64,
        column_step=8,
        most_columns=256,
        depth=16,
        products_per_cycle=2048,
        row_digits=(Digit(Level.SUBGROUP, 4), Digit(Level.REGISTER, 2), Digit(Level.LANE, 8, 4)),
        column_digits=(Digit(Level.LANE, 4), Digit(Level.ELEMENT, 2)),
    ),
    copy_engine=CopyEngine(
        alignment_bytes=16,
        most_axes=5,
        longest_side=256,
        largest_step=8,
        corner_bits=(16, 8, 5),
    ),
)


def _cpu(name: str, triple: str, processor: str, vector_bytes: int, registers: int, masks: bool) -> Target:
    return Target(
        name=name,
        triple=triple,
        processor=processor,
        features="",
        lanes=1,
        vector_bytes=vector_bytes,
        registers=registers,
        staging_bytes=384 << 10,
        units=1,
        products_per_cycle=vector_bytes // 2,
        cache_bytes_per_cycle=16,
        memory_bytes_per_cycle=12,
        launch_cycles=3000,
        hertz=3.5e9,
        has_masked_vectors=masks,
    )


AVX512 = _cpu("cpu-avx512", "x86_64-unknown-linux-gnu", "x86-64-v4", 64, 32, masks=True)
AVX2 = _cpu("cpu-avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", 32, 16, masks=True)
NEON = _cpu("cpu-neon", "aarch64-unknown-linux-gnu", "generic", 16, 32, masks=False)
TARGETS = {target.name: target for target in (AVX512, AVX2, NEON, SM_90A)}
