"""What a SPIR-V kernel and its launch agree on.

A kernel's bindings are a uniform buffer of `LaunchWord`s followed by its sizes, then its buffers, then the status word.
"""

import enum

import numpy as np

ENTRY_POINT = "main"
LAUNCH_BINDING, FIRST_BUFFER_BINDING = 0, 1
SHUFFLE_BYTES = 4  # of workgroup memory for each thread, beyond the kernel's staged buffers

# Faults that any kernel may report.
LOOP_CUT_SHORT = (
    "the Vulkan driver ended a loop early, as lavapipe does after 65535 turns; "
    "pass a greater number as split, or use another target"
)
SCATTERED_SUBGROUPS = "this Vulkan driver does not make subgroups of consecutive invocations; use another target"

_HEADER_WORDS, _CAPABILITY_INSTRUCTION = 5, 2 << 16 | 17


class LaunchWord(enum.IntEnum):
    ZERO, FIRST_WORKGROUP = range(2)


class Capability(enum.IntEnum):
    SHADER, FLOAT64, INT64, GROUP_NON_UNIFORM, GROUP_NON_UNIFORM_SHUFFLE = 1, 10, 11, 61, 65


def capabilities_of(code: bytes) -> list[Capability]:
    """They are a module's first instructions."""
    pairs = np.frombuffer(code, "<u4", 2 * len(Capability), 4 * _HEADER_WORDS).reshape(-1, 2)
    return [Capability(x) for x in pairs[np.logical_and.accumulate(pairs[:, 0] == _CAPABILITY_INSTRUCTION), 1]]
