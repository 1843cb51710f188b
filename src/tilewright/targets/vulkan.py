"""Any Vulkan adapter. One module serves them all, so the limits are common ones.

Vulkan does not tell how many units an adapter has. Counting too few leaves most of it idle, so these are a large GPU's.
"""

from tilewright.targets.records import Target

VULKAN = Target(
    name="vulkan",
    triple="spirv",
    processor="",
    features="",
    lanes=32,
    vector_bytes=16,
    registers=65536,
    staging_bytes=30 << 10,  # of 32 KiB; shuffles may need the rest
    units=128,
    products_per_cycle=128,
    cache_bytes_per_cycle=32,
    memory_bytes_per_cycle=1024,
    launch_cycles=8000,
    hertz=1.5e9,
    device="vulkan",
    has_atomics=False,  # wgpu cannot read the result of a compare-and-swap
    groups_loads=True,
)
