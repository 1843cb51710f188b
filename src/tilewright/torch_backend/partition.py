"""Cuts an ATen graph into regions that are compiled, and ops between them that run in PyTorch.

A view belongs to no region. Each region that reads it translates it again, and PyTorch applies it to the stored
tensor if anything else does. So no view is copied, and results share storage just as they do in eager mode.

The graph is functional but for its updates, which give arguments their new values. They go last, and a region that has
one computes the value straight into the argument.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tilewright.frontends.torch.importer import NUMBER_TYPES, is_size, operands_of
from tilewright.frontends.torch.metadata import example_of, symbol_name, tensors_in
from tilewright.frontends.torch.seeds import is_seed_draw
from tilewright.torch_backend.faults import assertions_as_checks
from tilewright.torch_backend.images import pass_images_channels_last
from tilewright.torch_backend.region import Parameters, Region
from tilewright.torch_backend.release import release_points
from tilewright.torch_backend.support import Support, exposed_by, is_collective, is_float_arithmetic, is_update, is_view
from tilewright.tuning.settings import Tuning


@dataclass
class _Stage:
    device: torch.device | None  # None for ops that run in PyTorch
    nodes: list[Node] = field(default_factory=list)


class _SizeSource(NamedTuple):
    argument: Node
    axis: int | None  # None if the argument is the size itself


class Partition:
    def __init__(self, module: GraphModule, is_backward: bool) -> None:
        self.module = module
        self.refusals: dict[str, str] = {}  # by op
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._size_sources = _size_sources(self._placeholders)
        self._stages: list[_Stage] = []
        self._stage_of: dict[Node, _Stage] = {}
        self._earliest_use: dict[Node, int] = {}  # the first stage that may read each node
        self._translated_views: set[Node] = set()

        self._checks = assertions_as_checks(module)
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        self._support = Support(self._size_sources, exposed_by(calls))
        self._mutation = next((node.target for node in calls if _mutates(node) and not is_update(node)), None)
        self._updates = dict.fromkeys(node for node in calls if is_update(node) and not self._mutation)
        self._first_open = 0  # earlier stages take no more nodes
        cuts = release_points(module.graph) if is_backward else ()
        for node in calls:
            self._first_open = len(self._stages) if node in cuts else self._first_open
            if node not in self._updates:
                self._place(node)
        self._place_updates()
        pass_images_channels_last(module.graph, self._is_private)

    def _place(self, node: Node) -> None:
        if self._mutation:  # stages reorder ops, which only a functional graph allows
            self.refusals[str(self._mutation)] = "it writes in place, so its whole graph runs in PyTorch"
            self._join_stage(node, None, [])
        elif node.target is operator.getitem:
            source = node.args[0]
            self._earliest_use[node] = self._ready([source])
            if source in self._translated_views:
                self._translated_views.add(node)
            elif stage := self._stage_of.get(source):
                stage.nodes.append(node)
                self._stage_of[node] = stage
        elif _is_size_arithmetic(node):
            self._earliest_use[node] = self._ready_outside(node)
        elif (refusal := self._support.refusal_of(node)) is None:
            if is_view(node):
                self._translated_views.add(node)
                self._earliest_use[node] = self._ready(operands_of(node))
            else:
                self._join_stage(node, tensors_in(example_of(node))[0].device, operands_of(node))
        elif is_view(node) or is_seed_draw(node) or (is_float_arithmetic(node) and not self._updates):
            self._earliest_use[node] = self._ready_outside(node)
        else:
            if not is_collective(node) and not is_float_arithmetic(node):
                self.refusals[str(node.target)] = refusal
            self._join_stage(node, None, node.all_input_nodes)

    def _place_updates(self) -> None:
        """A region must not write to an argument that it also gets under another name, or whose storage is swapped."""
        inputs = self._contents(self._stages[-1])[0] if self._updates and self._stages else []
        unsafe = self._stored(node for node in inputs if node.op != "placeholder")
        refused = [node for node in self._updates if self._support.refusal_of(node)]
        unsafe.update(node.args[0] for node in refused)
        devices = {node: None if node.args[0] in unsafe else example_of(node.args[0]).device for node in self._updates}
        open_device = self._stages[-1].device if self._stages else None
        for node in sorted(devices, key=lambda node: (devices[node] != open_device, str(devices[node]))):
            self._first_open = max(len(self._stages) - 1, 0)
            self._join_stage(node, devices[node], node.all_input_nodes)

    def _ready(self, operands: Iterable[Node]) -> int:
        return max((self._earliest_use.get(operand, -1) for operand in operands), default=-1)

    def _ready_outside(self, node: Node) -> int:
        """PyTorch derives this node between stages, so the stage that computes its operands cannot read it."""
        ready = self._ready(node.all_input_nodes)
        return ready if ready < 0 else min(ready + 1, len(self._stages))

    def _join_stage(self, node: Node, device: torch.device | None, operands: Iterable[Node]) -> None:
        """Only the last stage of a kind grows, so that random ops and collectives keep their order."""
        last = max((number for number, stage in enumerate(self._stages) if stage.device == device), default=-1)
        if last < max(self._ready(operands), self._first_open):
            last = len(self._stages)
            self._stages.append(_Stage(device))
        self._stages[last].nodes.append(node)
        self._stage_of[node], self._earliest_use[node] = self._stages[last], last

    def _is_private(self, node: Node) -> bool:
        """Whether it goes from one region to another, and nothing else can see how it lies."""
        stages = [self._stage_of.get(x) for x in (node, *node.users)]
        is_compiled = all(stage and stage.device for stage in stages) and node not in self._updates
        return is_compiled and node not in self._support.exposed and any(stage is not stages[0] for stage in stages)

    def _contents(self, stage: _Stage) -> tuple[list[Node], list[Node]]:
        """What a stage reads from outside, and its nodes with the free ones that they read."""
        inputs: dict[Node, None] = {}
        body, waiting = set(stage.nodes), list(stage.nodes)
        while waiting:
            node = waiting.pop()
            for operand in operands_of(node) if stage.device else node.all_input_nodes:
                if stage.device and self._is_free(operand) and operand not in body:
                    body.add(operand)
                    waiting.append(operand)
                elif operand not in body:
                    inputs[operand] = None
        return sorted(inputs), sorted(body)

    def _is_free(self, node: Node) -> bool:
        """Whether each region that reads the node translates it again: a view, or a fill that reads nothing."""
        is_compiled = node in self._stage_of and self._stage_of[node].device is not None
        return node in self._translated_views or (is_compiled and not operands_of(node))

    def _stored(self, inputs: Iterable[Node]) -> set[Node]:
        """The nodes that must exist as PyTorch values, for these to."""
        found, waiting = set(inputs), list(inputs)
        while waiting:
            if (node := waiting.pop()) not in self._stage_of:
                waiting += set(node.all_input_nodes) - found
                found.update(node.all_input_nodes)
        return found

    def assemble(self, parameters: Parameters, tuning: Tuning) -> GraphModule:
        """A module that calls the regions. It empties the list of arguments, so that each is freed once it is used."""
        graph, output = Graph(), self.module.graph.output_node()
        copies: dict[Node, Node] = {}

        def copy(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        def size(name: str) -> Node:
            node, axis = self._size_sources[name]
            return copy(node) if axis is None else graph.call_method("size", (copy(node), axis))

        given = graph.placeholder("arguments")
        for position, node in enumerate(self._placeholders):
            copies[node] = graph.call_function(operator.getitem, (given, position))
        graph.call_method("clear", (given,))
        contents = list(map(self._contents, self._stages))
        stored = self._stored([*output.all_input_nodes, *self._checks, *(x for inputs, _ in contents for x in inputs)])
        for stage, (inputs, body) in zip(self._stages, contents, strict=True):
            if stage.device is None:
                for node in stage.nodes:
                    copy(node)
            elif outputs := [node for node in stage.nodes if node in stored or node in self._updates]:
                region = Region(stage.device, inputs, body, outputs, self._size_sources, parameters, tuning)
                frozen, variable = (list(map(copy, nodes)) for nodes in (region.frozen, region.variable))
                arguments = frozen, variable, tuple(map(size, self._size_sources))
                results = graph.call_method("__call__", (_attribute(self.module, graph, region), *arguments))
                for position, node in enumerate(region.results):
                    copies[node] = graph.call_function(operator.getitem, (results, position))
                copies.update((node, copy(node.args[0])) for node in outputs if node in self._updates)
        graph.output(map_arg(output.args[0], copy))
        return GraphModule(self.module, graph)


def _attribute(module: GraphModule, graph: Graph, region: Region) -> Node:
    name = f"region_{len(graph.nodes)}"
    setattr(module, name, region)
    return graph.create_node("get_attr", name)


def _size_sources(placeholders: Iterable[Node]) -> dict[str, _SizeSource]:
    """For each symbolic size, the argument that is that size, or has it on some axis."""
    sources: dict[str, _SizeSource] = {}
    for node in placeholders:
        example = example_of(node)
        values = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
        for axis, value in values:
            if (name := symbol_name(value)) and value.node.hint is not None:
                sources.setdefault(name, _SizeSource(node, axis))
    return sources


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_size_arithmetic(node: Node) -> bool:
    is_number = is_size(node) or type(example_of(node)) in NUMBER_TYPES
    return is_number and (not isinstance(node.target, torch._ops.OperatorBase) or "aten.sym_" in str(node.target))
