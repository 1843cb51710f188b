"""Frozen parameters: what they were when a model was compiled, and the constants that came of them."""

import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.dtypes import Array
from tilewright.program import Program
from tilewright.runtime import arrays
from tilewright.torch_backend.placement import is_row_major

_LINE_BYTES = 64
_version_of = operator.attrgetter("_version")


class Weights:
    def __init__(self, tensors: Sequence[torch.Tensor], orders: Sequence[list[int]], on_release: Callable[[Any], Any]):
        """`on_release` is called when nothing else holds one of the tensors."""
        self._watches = [weakref.ref(x, on_release) for x in tensors]
        self._has_version = [not x.is_inference() for x in tensors]
        self._state = self._state_of(tensors)
        # Holding their memory keeps its addresses from being used again.
        self._stored = [x.detach().permute(order) for x, order in zip(tensors, orders, strict=True)]
        self.arrays = list(map(arrays.to_host, self._stored))
        self._constants = weakref.WeakKeyDictionary[Program, list[torch.Tensor]]()

    def _state_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        versions = map(_version_of, itertools.compress(tensors, self._has_version))
        return [*map(torch.Tensor.data_ptr, tensors), *versions]

    def are_still(self, tensors: Sequence[torch.Tensor]) -> bool:
        return not tensors or (tensors[0].data_ptr() == self._state[0] and self._state_of(tensors) == self._state)

    def constants_of(self, program: Program, memory: torch.device) -> list[torch.Tensor]:
        """One that has the very bytes of a parameter is read from there, so that it is not held twice."""
        if program not in self._constants:
            alike = defaultdict(list)
            for tensor, array in zip(self._stored, self.arrays, strict=True):
                if is_row_major(tensor, memory) and not tensor.data_ptr() % _LINE_BYTES:
                    alike[_outline(array)].append((tensor, _bytes_of(array)))

            def resident(constant: Array) -> torch.Tensor:
                content = _bytes_of(constant)
                equal = (tensor for tensor, other in alike[_outline(constant)] if np.array_equal(content, other))
                return found if (found := next(equal, None)) is not None else torch.from_numpy(content).to(memory)

            self._constants[program] = list(map(resident, program.constants))
        return self._constants[program]


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _outline(array: Array) -> tuple[int, bytes]:
    return array.nbytes, _bytes_of(array)[:_LINE_BYTES].tobytes()
