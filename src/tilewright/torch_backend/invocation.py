"""Calls a model on PyTorch's tensors. All that their sizes and strides decide is worked out once, beforehand."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.frontends.torch.metadata import inverse_order
from tilewright.indexing.expression import size
from tilewright.indexing.maps import Shape
from tilewright.model import Model
from tilewright.runtime import arrays
from tilewright.torch_backend.placement import Placement, is_row_major, scratch_for
from tilewright.torch_backend.weights import Weights

_GPU_ALIGNMENT = 16


class Port(NamedTuple):
    """How a tensor crosses into or out of a model, which sees its axes in `order` and takes them to be row-major."""

    order: list[int]
    dtype: torch.dtype
    device: torch.device
    strides: Shape = ()  # that eager mode gives an output


class Interface(NamedTuple):
    placement: Placement
    inputs: Sequence[Port]
    results: Sequence[Port]
    updated: Sequence[int]  # the inputs that the model writes to


class Invocation:
    """For arguments that are laid out as `examples` are."""

    def __init__(
        self, model: Model, weights: Weights, interface: Interface, examples: list[torch.Tensor], sizes: dict[str, int]
    ) -> None:
        self._model, (self._placement, self._inputs, self._results, self._updated) = model, interface
        memory, stored = self._placement.memory, _in_storage_order(examples, self._inputs)
        self._copied = [
            position
            for position, (x, port) in enumerate(zip(stored, self._inputs, strict=True))
            if not is_row_major(x, memory) or x.dtype != port.dtype
        ]
        self._size_carriers = [np.empty((0, sizes[x.name]), np.float32) for x in model.inputs[len(stored) :]]
        self._executable: Any
        self._executable, self._binding = model.prepare(model.sizes_of([*stored, *self._size_carriers]))
        self._constants = weights.constants_of(self._binding.program, memory)
        self._constant_addresses = [x.data_ptr() for x in self._constants]

        self._allocations: list[tuple[list[int], list[int], torch.dtype]] = []
        self._rearranged: dict[int, list[int]] = {}  # the strides of outputs that kernels cannot write as they are
        values = {size(name): value for name, value in sizes.items()}
        for position, (port, extents) in enumerate(zip(self._results, self._binding.output_shapes, strict=True)):
            axes = inverse_order(port.order)
            shape, written = [extents[axis] for axis in axes], [math.prod(extents[axis + 1 :]) for axis in axes]
            wanted = [int(stride.evaluate(values)) for stride in port.strides]
            if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, written, wanted, strict=True)):
                written = wanted
            elif 0 in wanted:  # elements that share a place cannot be written
                wanted = written
            self._allocations.append((shape, written, port.dtype))
            if wanted != written or port.device != memory:
                self._rearranged[position] = wanted

    def __call__(self, given: list[torch.Tensor]) -> list[torch.Tensor]:
        memory, arguments = self._placement.memory, given.copy()
        for position in self._copied:
            arguments[position] = self._copy(given[position], position)
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=memory)
            for shape, strides, dtype in self._allocations
        ]
        if self._placement.runner not in ("cpu", "cuda"):  # it cannot run on PyTorch's memory
            self._run_on_copies(arguments, results)
        else:
            self._run(arguments, results)
        for position in self._updated:
            if arguments[position] is not given[position]:
                given[position].copy_(arguments[position])
        for position, strides in self._rearranged.items():
            dense, device = results[position], self._results[position].device
            results[position] = dense.new_empty_strided(dense.shape, strides, device=device).copy_(dense)
        return results

    def _copy(self, argument: torch.Tensor, position: int) -> torch.Tensor:
        port, memory = self._inputs[position], self._placement.memory
        return torch.empty_permuted(argument.shape, port.order, dtype=port.dtype, device=memory).copy_(argument)

    def _run(self, arguments: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        addresses, stream = list(map(torch.Tensor.data_ptr, arguments)), None
        if self._placement.runner == "cuda":
            stream = torch._C._cuda_getCurrentRawStream(0)
            if functools.reduce(operator.or_, addresses, 0) % _GPU_ALIGNMENT:
                for position, x in enumerate(arguments):
                    arguments[position] = self._copy(x, position) if x.data_ptr() % _GPU_ALIGNMENT else x
                addresses = list(map(torch.Tensor.data_ptr, arguments))
        addresses += [0] * len(self._size_carriers)
        addresses += map(torch.Tensor.data_ptr, results)
        _held, slots = scratch_for(self._binding, self._placement.memory, stream)
        self._executable.run_at(self._binding, addresses + self._constant_addresses + slots, stream or 0)

    def _run_on_copies(self, arguments: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        values = self._model(*_in_storage_order(arguments, self._inputs), *self._size_carriers)
        for result, value in zip(_in_storage_order(results, self._results), values, strict=True):
            arrays.to_host(result)[...] = value


def _in_storage_order(tensors: Sequence[torch.Tensor], ports: Sequence[Port]) -> list[torch.Tensor]:
    return [x.permute(port.order) for x, port in zip(tensors, ports, strict=True)]
