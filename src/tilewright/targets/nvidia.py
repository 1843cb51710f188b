"""NVIDIA's GPUs."""

from tilewright.dtypes import DType
from tilewright.indexing.layout import Digit, Level
from tilewright.targets.records import CopyEngine, MatrixInstruction, Target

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
NVIDIA_GPUS = (SM_90A,)
