"""NVIDIA's GPUs."""

import dataclasses

from tilewright.dtypes import DType
from tilewright.indexing.banks import Banks, runs_of
from tilewright.indexing.layout import Digit, Layout, Level
from tilewright.targets.records import AsyncCopy, CopyEngine, MatrixInstruction, Target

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
    device="cuda",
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
    banks=Banks(32, (runs_of(32, 32), runs_of(16, 32), runs_of(8, 32))),
    has_dependent_launch=True,
)

_ROW_OF_A_QUAD, _PAIRS_OF_A_QUAD = Digit(Level.LANE, 8, 4), (Digit(Level.LANE, 4), Digit(Level.ELEMENT, 2))
_MMA_SYNC = MatrixInstruction(
    name="mma.m16n8k16",
    operand_types=(DType.BFLOAT16, DType.FLOAT16),
    subgroups=1,
    rows=16,
    column_step=8,
    most_columns=8,
    depth=16,
    products_per_cycle=1024,
    row_digits=(Digit(Level.REGISTER, 2), _ROW_OF_A_QUAD),
    column_digits=_PAIRS_OF_A_QUAD,
    operands=(
        Layout(((Digit(Level.REGISTER, 2), _ROW_OF_A_QUAD), (Digit(Level.REGISTER, 2, 2), *_PAIRS_OF_A_QUAD))),
        Layout(((_ROW_OF_A_QUAD,), (Digit(Level.REGISTER, 2), *_PAIRS_OF_A_QUAD))),
    ),
    loads_blocks=True,
)
SM_80 = Target(  # with the sizes of an A100
    name="sm_80",
    triple=SM_90A.triple,
    processor="sm_80",
    features=SM_90A.features,
    lanes=32,
    vector_bytes=16,
    registers=65536,
    staging_bytes=163 << 10,
    units=108,
    products_per_cycle=64,
    cache_bytes_per_cycle=32,
    memory_bytes_per_cycle=1100,
    launch_cycles=4000,
    hertz=1.41e9,
    device=SM_90A.device,
    matrix=_MMA_SYNC,
    async_copy=AsyncCopy(least_bytes=4),
    banks=SM_90A.banks,
)
SM_86 = dataclasses.replace(  # an RTX 3090
    SM_80,
    name="sm_86",
    processor="sm_86",
    staging_bytes=99 << 10,
    units=82,
    products_per_cycle=128,
    cache_bytes_per_cycle=18,
    memory_bytes_per_cycle=550,
    hertz=1.7e9,
    matrix=dataclasses.replace(_MMA_SYNC, products_per_cycle=256),
)
SM_89 = dataclasses.replace(  # an RTX 4090
    SM_86, name="sm_89", processor="sm_89", units=128, memory_bytes_per_cycle=400, launch_cycles=6000, hertz=2.52e9
)
NVIDIA_GPUS = SM_90A, SM_80, SM_89, SM_86  # a card takes the first that it can run


def card_problem(target: Target, capability: tuple[int, int], shared_bytes: int) -> str | None:
    """Why a card with that much shared memory in each unit cannot run the target's code."""
    needed, is_exact = divmod(int(target.processor[3:].rstrip("a")), 10), target.processor.endswith("a")
    if capability < needed or (is_exact and capability != needed):
        wanted = "{}.{}".format(*needed) + ("" if is_exact else " or later")
        return f"{target.name} needs compute capability {wanted}, and the GPU has {capability[0]}.{capability[1]}"
    if shared_bytes < target.staging_bytes:
        return f"{target.name} needs {target.staging_bytes} bytes of shared memory, and the GPU has {shared_bytes}"
    return None
