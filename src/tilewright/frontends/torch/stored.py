"""An exported program as a saved model keeps it: PyTorch's own archive, with nothing in it but the graph's JSON.

Its weights become inputs, and its arguments and results flat tuples. So it holds no pickle, and reading it needs none
of the classes that the module was written with.
"""

from __future__ import annotations

import copy
import io
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import InputKind, InputSpec
from torch.utils._pytree import tree_structure

from tilewright.errors import Error
from tilewright.frontends.torch.metadata import type_of
from tilewright.runtime import arrays
from tilewright.saved.contents import Portable
from tilewright.saved.weights import Weight


def storing(program: ExportedProgram, copies: Mapping[str, Weight]) -> Callable[[], Portable]:
    """Stores the program as it is now, without holding on to it."""
    inputs = [InputSpec(InputKind.USER_INPUT, x.arg, None) for x in program.graph_signature.input_specs]
    outputs, module = program.graph_signature.output_specs, _bare(program.graph_module)
    weights = {node.name: x for node, x in weight_nodes(program, copies).items()}
    ranges, verifiers = dict(program.range_constraints), program.verifiers

    def store() -> Portable:
        trees = tree_structure(((0,) * len(inputs), {})), tree_structure((0,) * len(outputs))
        calls = [ModuleCallEntry("", ModuleCallSignature([], [], *trees))]
        signature = ExportGraphSignature(inputs, outputs)
        try:
            flat = ExportedProgram(module, module.graph, signature, {}, ranges, calls, verifiers=verifiers)
            torch.export.save(flat, file := io.BytesIO())
        except RuntimeError as error:
            raise Error(f"PyTorch cannot save this program's graph: {error}") from None
        return Portable("torch", file.getvalue(), weights, {"inputs": [x.arg.name for x in inputs]})

    return store


def _bare(module: Any) -> Any:
    """A copy without stack traces and the user's own notes, which may be of any type."""
    if not isinstance(module, torch.fx.GraphModule):
        return module
    graph = copy.deepcopy(module.graph)
    for node, original in zip(graph.nodes, module.graph.nodes, strict=True):
        node.name = original.name
        node.meta = {key: value for key, value in node.meta.items() if key in ("val", "unbacked_bindings")}
    targets = (x.target for x in graph.find_nodes(op="get_attr"))
    return torch.fx.GraphModule({x: _bare(operator.attrgetter(x)(module)) for x in targets}, graph)


def copy_weights(program: ExportedProgram) -> dict[str, Weight]:
    values = {name: x for name, x in {**program.state_dict, **program.constants}.items() if isinstance(x, torch.Tensor)}
    for value in values.values():
        type_of(value)
    return {name: Weight.of(arrays.aligned_copy(arrays.to_host(x))) for name, x in values.items()}


def weight_nodes(program: ExportedProgram, weights: Mapping[str, Weight]) -> dict[torch.fx.Node, Weight]:
    return {node: weights[x.target] for node, x in _placeholders(program) if x.target in weights}


def _placeholders(program: ExportedProgram) -> Iterator[tuple[torch.fx.Node, InputSpec]]:
    return zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)


def restore(source: Portable) -> ExportedProgram:
    try:
        return torch.export.load(io.BytesIO(source.graph))
    except RuntimeError as error:
        raise Error(f"PyTorch {torch.__version__} cannot read the saved program's graph: {error}") from None


def restore_inputs(program: ExportedProgram, source: Portable) -> dict[torch.fx.Node, Weight]:
    """Gives them back the names that decomposing has taken, and finds those that stand for weights."""
    nodes = [node for node, x in _placeholders(program) if x.kind == InputKind.USER_INPUT]
    for node, name in zip(nodes, source.details["inputs"], strict=True):
        node.name = name
    return {node: source.weights[node.name] for node in nodes if node.name in source.weights}
