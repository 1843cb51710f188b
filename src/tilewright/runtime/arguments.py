"""What a kernel of an NVIDIA or AMD GPU is launched with."""

from collections.abc import Sequence

from tilewright.program import Launch
from tilewright.runtime.binding import Binding
from tilewright.runtime.overlap import Overlap


def table_positions(launch: Launch, overlap: Overlap) -> tuple[int, ...]:
    """Of its buffers, and last of the one that it fetches ahead."""
    return *launch.arguments, launch.arguments[0] if overlap.fetched is None else overlap.fetched


def argument_words(launch: Launch, overlap: Overlap, binding: Binding, addresses: Sequence[int]) -> tuple[int, ...]:
    """All but its tensor maps, in 64 bits each. `addresses` are those at its `table_positions`."""
    *buffers, fetched = addresses
    return *buffers, *map(binding, launch.kernel.sizes), overlap.is_independent, fetched, overlap.share_bytes
