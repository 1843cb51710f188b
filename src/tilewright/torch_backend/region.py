"""A part of an ATen graph that runs as one compiled model.

A model takes and gives row-major arrays. So each tensor crosses over with its axes in storage order, and the graph
transposes it back: a channels-last image or a transposed matrix is used where it lies.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from tilewright import devices
from tilewright.api import build_model
from tilewright.dtypes import Array, DType
from tilewright.frontends.torch.importer import Importer
from tilewright.frontends.torch.metadata import Sizes, example_of, inverse_order, storage_order
from tilewright.graph.ir import Constant, Graph, Input, Tensor
from tilewright.graph.ops import views
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import ZERO, size
from tilewright.model import Model
from tilewright.pipeline import Options
from tilewright.runtime import arrays
from tilewright.torch_backend.placement import placement_for

_MOST_MODELS = 8


class Region:
    def __init__(
        self,
        device: torch.device,
        inputs: Sequence[Node],
        body: Sequence[Node],
        outputs: Sequence[Node],
        size_names: Collection[str],
        frozen: Collection[Node],
    ) -> None:
        self._device, self._inputs, self._body, self._outputs = device, inputs, body, outputs
        self._placement = placement_for(device)
        self._orders = {
            node: storage_order(example) if isinstance(example := example_of(node), torch.Tensor) else []
            for node in (*inputs, *outputs)
        }
        self._frozen = [node for node in inputs if node in frozen and _may_be_constant(node, device)]
        self.size_names = list(size_names)
        sizes = Sizes(size_names, {})
        self._strides = [sizes.shape(example_of(node).stride()) for node in outputs]
        self._model = functools.lru_cache(_MOST_MODELS)(self._compile)

    def __call__(self, arguments: Sequence[Any], sizes: Mapping[str, int]) -> list[torch.Tensor]:
        tensors = {node: self._in_storage_order(node, x) for node, x in zip(self._inputs, arguments, strict=True)}
        frozen = tuple(_Snapshot(tensors.pop(node)) for node in self._frozen)
        # A size is never negative, but an integer argument may be.
        model = self._model(frozen, tuple(item for item in sizes.items() if item[1] < 0))
        carriers = [
            torch.empty((0, sizes[signature.name]), dtype=torch.float32, device=self._device)
            for signature in model.inputs[len(tensors) :]
        ]
        values = {size(name): value for name, value in sizes.items()}
        return [
            self._with_eager_strides(node, result, [int(stride.evaluate(values)) for stride in strides])
            for node, result, strides in zip(
                self._outputs, model(*tensors.values(), *carriers), self._strides, strict=True
            )
        ]

    def _in_storage_order(self, node: Node, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            dtype = torch.bool if isinstance(value, bool) else torch.float64
            return torch.full((), value, dtype=dtype, device=self._device)
        return value.resolve_neg().to(self._device).permute(self._orders[node])

    def _with_eager_strides(self, node: Node, result: Any, strides: list[int]) -> torch.Tensor:
        stored = result if isinstance(result, torch.Tensor) else _from_host(result).to(self._device)
        tensor = stored.permute(inverse_order(self._orders[node]))
        if not tensor.numel() or all(
            n == 1 or found == wanted for n, found, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
        ):
            return tensor.as_strided(tensor.shape, strides).detach()  # autograd must not take it for a view
        if 0 in strides:
            return tensor.detach()  # elements that share a place cannot be written
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)

    def _compile(self, frozen: tuple[_Snapshot, ...], negative: tuple[tuple[str, int], ...]) -> Model:
        constants = {
            node: arrays.aligned_copy(arrays.to_host(x.tensor)) for node, x in zip(self._frozen, frozen, strict=True)
        }
        target, device = self._placement
        options = Options(target, simulated=device == devices.SIMULATOR)
        return build_model(functools.partial(self._import, constants, dict(negative)), options, device)

    def _import(self, constants: Mapping[Node, Array], negative: Mapping[str, int], fixed: Mapping[str, int]) -> Graph:
        importer = Importer(self.size_names, {**negative, **fixed})
        inputs: list[Input] = []
        outputs: dict[str, Tensor] = {}
        with collect_assumptions() as assumptions:
            for node in self._inputs:
                stored: Tensor
                if node in constants:
                    stored = Constant(constants[node], node.name)
                else:
                    declared, stored = importer.declare(node, self._orders[node])
                    inputs.append(declared)
                importer[node] = _transposed(stored, inverse_order(self._orders[node]))
            for node in self._body:
                importer.translate(node)
                if node in self._outputs:
                    stored = outputs[node.name] = _transposed(importer[node], self._orders[node])
                    stored.name = stored.name or node.name
                    importer[node] = _transposed(stored, inverse_order(self._orders[node]))
        # A size that is on no axis of an input arrives as the shape of an empty one.
        loose = [name for name in importer.sizes.used if name not in negative and name not in importer.sizes.declared]
        inputs += [Input(name, DType.FLOAT32, (ZERO, importer.sizes.named(name))) for name in loose]
        return Graph(tuple(inputs), outputs, assumptions)


class _Snapshot:
    """Equal to another if both saw the same tensor with no write between."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor  # held, so that its address is not used again
        self._key = tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and self._key == other._key


def _transposed(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else views.transpose(x, order)


def _may_be_constant(node: Node, device: torch.device) -> bool:
    example = example_of(node)
    return getattr(example, "device", None) == device and all(isinstance(extent, int) for extent in example.shape)


def _from_host(array: Array) -> torch.Tensor:
    if array.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(array.view(DType.INT16.numpy)).view(torch.bfloat16)
    return torch.from_numpy(array)
