"""CPUs, by their vector instructions."""

from tilewright.dtypes import DType
from tilewright.targets.records import DotInstruction, Target

_HALVES, _BYTES = (DType.BFLOAT16, DType.BFLOAT16), (DType.UINT8, DType.INT8)
_DOTS = {
    "cpu-avx512": (
        DotInstruction("x86.avx512bf16.dpbf16ps.512", "avx512bf16", _HALVES),
        DotInstruction("x86.avx512.vpdpbusd.512", "avx512vnni", _BYTES),
    ),
    "cpu-avx2": (DotInstruction("x86.avx512.vpdpbusd.256", "avxvnni", _BYTES),),
}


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
        has_ldexp=vector_bytes == 64,
        dots=_DOTS.get(name, ()),
    )


AVX512 = _cpu("cpu-avx512", "x86_64-unknown-linux-gnu", "x86-64-v4", 64, 32, masks=True)
AVX2 = _cpu("cpu-avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", 32, 16, masks=True)
NEON = _cpu("cpu-neon", "aarch64-unknown-linux-gnu", "generic", 16, 32, masks=False)
CPUS = AVX512, AVX2, NEON
