"""AMD's GPUs. A unit is a compute unit on CDNA, and a pair of them on RDNA."""

import dataclasses

from tilewright.dtypes import DType
from tilewright.indexing.banks import Banks, Phases, runs_of
from tilewright.indexing.layout import Digit, Layout, Level
from tilewright.targets.records import AsyncCopy, MatrixInstruction, Target

BUFFER_REACH_BYTES = 2**31  # a buffer load's offset has 32 bits, and the upper half stands for "outside"


def _instruction(name: str, products: int, depth: tuple[Digit, ...], columns: tuple[Digit, ...]) -> MatrixInstruction:
    """Of 16 by 16 results. Sixteen lanes take the rows of each operand and of the results."""
    rows = (Digit(Level.LANE, 16),)
    operand = Layout((rows, depth))
    return MatrixInstruction(
        name=name,
        operand_types=(DType.BFLOAT16, DType.FLOAT16),
        subgroups=1,
        rows=16,
        column_step=16,
        most_columns=16,
        depth=operand.shape[1],
        products_per_cycle=products,
        row_digits=rows,
        column_digits=columns,
        operands=(operand, operand),
        is_transposed=True,
    )


def _vectors(count: int, width: int) -> tuple[Digit, ...]:
    """Side by side, one for each group of sixteen lanes."""
    return Digit(Level.LANE, count, 16), Digit(Level.ELEMENT, width)


def _quads(lanes: int, *phases: tuple[int, ...]) -> Phases:
    """From the first lane of each run of four in a phase. The pattern repeats every 32 lanes."""
    return tuple(
        tuple(half + first + n for first in phase for n in range(4)) for half in range(0, lanes, 32) for phase in phases
    )


_CROSSED = (0, 20), (4, 16), (8, 28), (12, 24)

GFX942 = Target(  # with the sizes of an MI300X
    name="gfx942",
    triple="amdgcn-amd-amdhsa",
    processor="gfx942",
    features="",
    lanes=64,
    vector_bytes=16,
    registers=131072,
    staging_bytes=64 << 10,
    units=304,
    products_per_cycle=128,
    cache_bytes_per_cycle=32,
    memory_bytes_per_cycle=2520,
    launch_cycles=6000,
    hertz=2.1e9,
    device="hip",
    most_workgroups=2**22 - 1,  # a launch counts lanes, in 32 bits
    # Two at a time, so that a lane reads 16 bytes at once. That reorders the depth, but alike for both operands.
    matrix=_instruction("mfma.16x16x16.twice", 1024, _vectors(4, 8), _vectors(4, 4)),
    banks=Banks(32, (runs_of(32, 64), runs_of(16, 64), _quads(64, *_CROSSED))),
    lane_registers=256,
    groups_loads=True,
)
GFX950 = dataclasses.replace(  # an MI355X
    GFX942,
    name="gfx950",
    processor="gfx950",
    staging_bytes=160 << 10,
    units=256,
    memory_bytes_per_cycle=3330,
    hertz=2.4e9,
    matrix=_instruction("mfma.16x16x32", 2048, _vectors(4, 8), _vectors(4, 4)),
    async_copy=AsyncCopy(least_bytes=16, is_linear=True, reach_bytes=BUFFER_REACH_BYTES),
    banks=Banks(64, (runs_of(64, 64), runs_of(32, 64), _quads(64, (0, 12, 20, 24), (4, 8, 16, 28)))),
)
GFX1100 = dataclasses.replace(  # an RX 7900 XTX
    GFX942,
    name="gfx1100",
    processor="gfx1100",
    features="+wavefrontsize32",
    lanes=32,
    registers=196608,
    units=48,
    memory_bytes_per_cycle=384,
    hertz=2.5e9,
    matrix=_instruction(
        "wmma.rdna3", 512, (Digit(Level.ELEMENT, 16),), (Digit(Level.REGISTER, 8), Digit(Level.LANE, 2, 16))
    ),
    banks=Banks(32, (runs_of(32, 32), runs_of(16, 32), _quads(32, *_CROSSED))),
)
GFX1201 = dataclasses.replace(  # an RX 9070 XT
    GFX1100,
    name="gfx1201",
    processor="gfx1201",
    units=32,
    memory_bytes_per_cycle=215,
    hertz=2.97e9,
    # Here too the hardware takes the depth in another order.
    matrix=_instruction("wmma.rdna4", 1024, _vectors(2, 8), _vectors(2, 8)),
    banks=Banks(32, (runs_of(32, 32), runs_of(16, 32), runs_of(8, 32))),
)
AMD_GPUS = GFX942, GFX950, GFX1100, GFX1201
