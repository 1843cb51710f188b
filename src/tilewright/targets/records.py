"""What the passes may know of a chip."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.dtypes import DType
from tilewright.indexing.banks import Banks
from tilewright.indexing.layout import Digit, Layout, Level

BLOCK_SIDE = 8


@dataclass(frozen=True)
class MatrixInstruction:
    """Multiplies `rows x depth` by `depth x columns`, issued by a team of subgroups."""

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
    # How lanes hold the left and the right operand, each with the depth second. With none, it reads staged memory.
    operands: tuple[Layout, ...] = ()
    is_transposed: bool = False  # it takes the right operand first, so that a lane's results run along a row
    loads_blocks: bool = False  # one load fills four such registers, each with a square of `BLOCK_SIDE`, either way up

    @property
    def takes_its_results(self) -> bool:
        """Whether each lane's results are enough for a left operand, if the right one orders its depth alike."""
        results = Layout((self.row_digits, self.column_digits))
        return self.operands[0].count(Level.LANE) == results.count(Level.LANE)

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
class DotInstruction:
    """Of a CPU. Each 32-bit lane adds the products of the narrow elements in its word of each operand."""

    intrinsic: str  # LLVM's name
    feature: str  # that a CPU needs for it
    operand_types: tuple[DType, DType]
    is_swapped: bool = False  # it takes the right operand first


@dataclass(frozen=True)
class CopyEngine:
    """Moves boxes of a tensor between global and swizzled staged memory, filling with zeros outside it."""

    alignment_bytes: int
    most_axes: int
    longest_side: int
    largest_step: int
    corner_bits: tuple[int, ...]  # of a window's corners and offsets, for 1, 2 and 3 spatial axes


@dataclass(frozen=True)
class AsyncCopy:
    """Moves a vector for each lane from global to staged memory, past the registers. A masked one arrives as zeros."""

    least_bytes: int
    is_linear: bool = False  # the lanes' vectors land side by side, so a swizzle must permute the sources
    reach_bytes: int | None = None  # of the longest buffer that it can read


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
    device: str = "cpu"  # what runs its code, which also tells its family
    most_workgroups: int = 2**31 - 1
    has_masked_vectors: bool = False
    has_ldexp: bool = False  # one instruction multiplies a vector by powers of two
    matrix: MatrixInstruction | None = None
    dots: tuple[DotInstruction, ...] = ()
    copy_engine: CopyEngine | None = None
    async_copy: AsyncCopy | None = None
    banks: Banks | None = None  # of staged memory
    lane_registers: int = 255  # the most that one lane of a GPU can name
    has_atomics: bool = True  # without them, scatters run in order
    groups_loads: bool = False  # its assembler waits for a load where it stands, so a block's loads are moved together
    has_dependent_launch: bool = False  # a kernel may start while the one before it runs

    @property
    def is_cpu(self) -> bool:
        return self.lanes == 1

    @property
    def works_in_lockstep(self) -> bool:
        """Without a copy engine, all of a GPU's subgroups both fill and drain, and meet at a barrier in each step."""
        return not self.is_cpu and not self.copy_engine

    @property
    def float_vector(self) -> int:
        return self.vector_bytes // DType.FLOAT32.bytes

    def matrix_for(self, dtype: DType) -> MatrixInstruction | None:
        return self.matrix if self.matrix and dtype in self.matrix.operand_types else None

    def dot_for(self, left: DType, right: DType) -> DotInstruction | None:
        present = [dot for dot in self.dots if f"+{dot.feature}" in self.features.split(",")]
        swapped = (replace(dot, operand_types=dot.operand_types[::-1], is_swapped=True) for dot in present)
        return next((dot for dot in (*present, *swapped) if dot.operand_types == (left, right)), None)
