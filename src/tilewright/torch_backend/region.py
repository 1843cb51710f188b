"""A part of an ATen graph that runs as one compiled model.

A model takes and gives row-major arrays. So each tensor crosses over with its axes in storage order, and the graph
transposes it back: a channels-last image or a transposed matrix is used where it lies.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tilewright import devices
from tilewright.api import build_model
from tilewright.dtypes import Array, DType
from tilewright.frontends.torch.importer import NUMBER_TYPES, Importer
from tilewright.frontends.torch.metadata import Sizes, example_of, inverse_order, storage_order
from tilewright.graph.ir import Constant, Graph, Input, Tensor, compute
from tilewright.graph.ops import views
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import ZERO
from tilewright.model import Model
from tilewright.pipeline import Options
from tilewright.runtime.arrays import report_exhaustion
from tilewright.runtime.remembering import remembered
from tilewright.torch_backend.collector import collector_paused
from tilewright.torch_backend.invocation import Interface, Invocation, Port
from tilewright.torch_backend.placement import placement_for
from tilewright.torch_backend.support import is_update, translate
from tilewright.torch_backend.weights import Weights
from tilewright.tuning.settings import Tuning

_MOST_MODELS, _MOST_INVOCATIONS = 8, 256


class Parameters(NamedTuple):
    """Inputs whose types, sizes and strides PyTorch has checked before a call."""

    nodes: Collection[Node]
    frozen: Collection[Node]


class Region:
    def __init__(
        self,
        device: torch.device,
        inputs: Sequence[Node],
        body: Sequence[Node],
        outputs: Sequence[Node],
        size_names: Collection[str],
        parameters: Parameters,
        tuning: Tuning,
    ) -> None:
        self._body, self._size_names, self._tuning = body, list(size_names), tuning
        self.results = [x for x in outputs if not is_update(x)]
        self._updates = {x: x.args[0] for x in outputs if is_update(x)}
        self.frozen = [x for x in inputs if x in parameters.frozen and example_of(x).device == device]
        self.variable = sorted(set(inputs) - set(self.frozen))
        self._numbers = [n for n, x in enumerate(self.variable) if type(example_of(x)) in NUMBER_TYPES]
        self._unchecked = [n for n, x in enumerate(self.variable) if x not in parameters.nodes]
        sizes = Sizes(size_names, {})
        self._interface = Interface(
            placement_for(device),
            list(map(_port, self.variable)),
            [_port(x)._replace(strides=sizes.shape(example_of(x).stride())) for x in self.results],
            list(map(self.variable.index, self._updates.values())),
        )
        target, runner, _ = self._interface.placement
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._options = Options(target, simulated=runner == devices.SIMULATOR, deterministic=is_deterministic)
        self._instances: dict[tuple[int, ...], _Instance] = {}  # by the identities of the frozen tensors
        self._latest: tuple[int, ...] = ()

    def __call__(self, frozen: list[torch.Tensor], arguments: list[Any], sizes: tuple[int, ...]) -> list[torch.Tensor]:
        instance = self._instances.get(self._latest)  # `id` is slow where an audit hook is installed
        if instance is None or not instance.weights.are_still(frozen):
            self._latest = identities = tuple(map(id, frozen))
            instance = self._instances.get(identities)
            if instance is None or not instance.weights.are_still(frozen):
                instance = self._instantiate(frozen, identities, is_stale=instance is not None)
        for position in self._numbers:
            dtype, memory = self._interface.inputs[position].dtype, self._interface.placement.memory
            arguments[position] = torch.full((), arguments[position], dtype=dtype, device=memory)
        layouts = sizes, *[((x := arguments[n]).shape, x.stride(), x.dtype, x.device) for n in self._unchecked]
        if (invocation := instance.invocations.get(layouts)) is None:
            invocation = self._prepare(instance, arguments, dict(zip(self._size_names, sizes, strict=True)))
            if len(instance.invocations) >= _MOST_INVOCATIONS:
                instance.invocations.clear()
            instance.invocations[layouts] = invocation
        try:
            return invocation(arguments)
        except (MemoryError, RuntimeError) as error:
            report_exhaustion(error)
            raise

    def _instantiate(self, frozen: list[torch.Tensor], identities: tuple[int, ...], is_stale: bool) -> _Instance:
        def forget(_: object = None) -> None:
            self._instances.pop(identities, None)

        if is_stale:  # otherwise one may be there that another thread has just made
            forget()
        weights = Weights(frozen, [_port(node).order for node in self.frozen], forget)
        constants = dict(zip(self.frozen, weights.arrays, strict=True))
        model = remembered(functools.partial(self._compile, constants), _MOST_MODELS)
        return self._instances.setdefault(identities, _Instance(weights, model, {}))

    @collector_paused()
    def _prepare(self, instance: _Instance, arguments: list[torch.Tensor], sizes: dict[str, int]) -> Invocation:
        self._tuning = dataclasses.replace(self._tuning, points=[sizes])  # those of the call that compiles
        # A size is never negative, but an integer argument may be.
        model = instance.model(tuple(item for item in sizes.items() if item[1] < 0))
        return Invocation(model, instance.weights, self._interface, arguments, sizes)

    def _compile(self, constants: Mapping[Node, Array], negative: tuple[tuple[str, int], ...]) -> Model:
        import_graph = functools.partial(self._import, constants, dict(negative))
        return build_model(import_graph, self._options, self._interface.placement.runner, self._tuning)

    def _import(self, constants: Mapping[Node, Array], negative: Mapping[str, int], fixed: Mapping[str, int]) -> Graph:
        importer = Importer(self._size_names, {**negative, **fixed})
        inputs: dict[Node, Input] = {}
        outputs: dict[Node, Any] = dict.fromkeys([*self.results, *self._updates])
        with collect_assumptions() as assumptions:
            for node in (*self.frozen, *self.variable):
                stored: Tensor
                order = _port(node).order
                if node in constants:
                    stored = Constant(constants[node], node.name)
                else:
                    inputs[node], stored = importer.declare(node, order)
                importer[node] = _transposed(stored, inverse_order(order))
            for node in self._body:
                translate(importer, node)
                if node in self._updates:
                    old, stored = inputs[node.args[0]], _transposed(importer[node], _port(node.args[0]).order)
                    outputs[node] = stored if stored.shape == old.shape else compute(old.shape, stored.read)
                elif node in outputs:
                    order = _port(node).order
                    outputs[node] = _transposed(importer[node], order)
                    importer[node] = _transposed(outputs[node], inverse_order(order))
        for node, stored in outputs.items():
            stored.name = stored.name or node.name
        # A size that is on no axis of an input arrives as the shape of an empty one.
        loose = [name for name in importer.sizes.used if name not in negative and name not in importer.sizes.declared]
        carriers = (Input(name, DType.FLOAT32, (ZERO, importer.sizes.named(name))) for name in loose)
        return Graph(
            (*inputs.values(), *carriers),
            {node.name: stored for node, stored in outputs.items()},
            assumptions,
            overwrites={node.name: inputs[argument] for node, argument in self._updates.items()},
        )


class _Instance(NamedTuple):
    """The region with one set of values for its frozen inputs."""

    weights: Weights
    model: Callable[[tuple[tuple[str, int], ...]], Model]
    invocations: dict[tuple[Any, ...], Invocation]


def _port(node: Node) -> Port:
    if number_type := NUMBER_TYPES.get(type(example := example_of(node))):
        return Port([], getattr(torch, str(number_type)), torch.device("cpu"))
    return Port(storage_order(example), example.dtype, example.device)


def _transposed(x: Tensor, order: list[int]) -> Tensor:
    return x if order == sorted(order) else views.transpose(x, order)
