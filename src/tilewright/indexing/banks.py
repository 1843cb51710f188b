"""Predicts the bank conflicts of an access to staged memory.

Words of four bytes are dealt to the banks in turn. A subgroup's access is served in phases, each for some of its lanes,
and a phase is repeated for every further word that its lanes want of one bank. Eight lanes that read 16 bytes each, 128
bytes apart, all want banks 0 to 3 of 32: that is seven conflicts.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

Phases = tuple[tuple[int, ...], ...]  # the lanes that are served together
_WORD_BYTES = 4


def runs_of(length: int, lanes: int) -> Phases:
    return tuple(tuple(range(first, first + length)) for first in range(0, lanes, length))


class Banks(NamedTuple):
    number: int
    phases: tuple[Phases, Phases, Phases]  # of reads of up to 4, of 8 and of 16 bytes for each lane

    def conflicts(self, addresses: Sequence[int], size: int) -> float:
        """The mean over the phases, when each lane reads `size` bytes at its address."""

        def of_phase(lanes: tuple[int, ...]) -> int:
            words = {(addresses[lane] + byte) // _WORD_BYTES for lane in lanes for byte in range(size)}
            return max(Counter(word % self.number for word in words).values()) - 1

        return fmean(map(of_phase, self.phases[size // 8]))
