"""Reads a program from `torch.export` into Graph IR."""

import functools
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from tilewright.errors import Error
from tilewright.files import model_file
from tilewright.frontends.content import Importable
from tilewright.frontends.torch.attention import as_our_attention
from tilewright.frontends.torch.decompositions import decompositions, stays_whole
from tilewright.frontends.torch.importer import Importer, is_size
from tilewright.frontends.torch.metadata import example_of, symbol_name, tensors_in, type_of
from tilewright.frontends.torch.operators import translator_of
from tilewright.frontends.torch.stored import copy_weights, restore, restore_inputs, storing, weight_nodes
from tilewright.graph.ir import Constant, Graph, Input
from tilewright.graph.sizes import assume_nonnegative, collect_assumptions
from tilewright.saved.contents import Portable
from tilewright.saved.weights import Weight

_TRACED_MINIMUM = 2  # PyTorch traces every dynamic size as if it were at least this, and then allows 0 and 1


def read_program(source: Any) -> Importable:
    """Of an `ExportedProgram`, a path, or what a saved model holds."""
    saved = source if isinstance(source, Portable) else None
    if saved:
        source = restore(saved)
    elif not isinstance(source, ExportedProgram):
        source = _load(source)
    composites = torch.export.default_decompositions().items()
    rules = {target: rule for target, rule in composites if not stays_whole(target)} | decompositions()
    program = source.run_decompositions(rules | {torch.ops.aten.scaled_dot_product_attention.default: as_our_attention})
    if changed := [x.target for x in program.graph_signature.output_specs if x.kind != OutputKind.USER_OUTPUT]:
        raise Error(f"the program changes {changed[0]!r}; export it in evaluation mode, or use torch.compile")
    targets = (node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OperatorBase))
    if unsupported := sorted({str(x) for x in targets if not translator_of(x) and not _only_inspects(x)}):
        raise Error(f"the program has ops that are not supported: {', '.join(unsupported)}; use torch.compile")
    copies = copy_weights(program)
    weights = weight_nodes(program, copies) | (restore_inputs(program, saved) if saved else {})
    portable = (lambda: saved) if saved else storing(source, copies)
    return Importable(functools.partial(_import_program, program, weights), portable)


def _load(path: str | os.PathLike[str]) -> ExportedProgram:
    with model_file(path) as file:
        try:
            if damaged := zipfile.ZipFile(file).testzip():  # PyTorch does not look at the checksums
                raise ValueError(f"its part {damaged!r} is damaged")
            file.seek(0)
            return torch.export.load(file)
        except (AssertionError, LookupError, OSError, RuntimeError, ValueError, zipfile.BadZipFile) as error:
            raise Error(f"cannot read {os.fspath(path)!r} as a whole exported program: {error}") from None


def _only_inspects(target: object) -> bool:
    return str(target).startswith(("aten.sym_size", "aten.sym_numel", "aten._assert_tensor_metadata"))


def _import_program(
    program: ExportedProgram, weights: Mapping[torch.fx.Node, Weight], sizes: Mapping[str, int]
) -> Graph:
    placeholders = program.graph.find_nodes(op="placeholder")
    extents = (n for node in placeholders for x in tensors_in(example_of(node)) for n in x.shape)
    names = [name for name in map(symbol_name, extents) if name]
    importer = Importer(names, sizes)
    inputs: list[Input] = []
    with collect_assumptions() as assumptions:
        for node in placeholders:
            if not isinstance(example := example_of(node), torch.Tensor):
                continue  # export has written its value into the graph
            type_of(example)
            if node not in weights:
                declared, importer[node] = importer.declare(node, range(example.ndim))
                inputs.append(declared)
            else:
                importer[node] = Constant(weights[node].unpacked(), node.name)
        if unknown := [name for name in sizes if name not in importer.sizes.declared]:
            raise Error(
                f"the model has no dynamic size {unknown[0]!r}; it has {list(importer.sizes.declared) or 'none'}"
            )
        _assume_ranges(program, importer, names)
        for node in program.graph.nodes:
            if node.op == "call_function" and not is_size(node) and not _only_inspects(node.target):
                try:
                    importer.translate(node)
                except Error as error:
                    raise Error(f"node {node.name!r} ({node.target}): {error}") from None
    results = program.graph.output_node().args[0]
    if not all(isinstance(node, torch.fx.Node) and tensors_in(example_of(node)) for node in results):
        raise Error("every output of the program must be a tensor")
    return Graph(tuple(inputs), {f"output{n}": importer[node] for n, node in enumerate(results)}, assumptions)


def _assume_ranges(program: ExportedProgram, importer: Importer, names: list[str]) -> None:
    for symbol, limits in program.range_constraints.items():
        if str(symbol) in names:
            extent, problem = importer.sizes.named(str(symbol)), f"{symbol} was exported for the range {limits}"
            if limits.lower > _TRACED_MINIMUM:
                assume_nonnegative(extent - int(limits.lower), problem)
            if limits.upper.is_Integer:
                assume_nonnegative(int(limits.upper) - extent, problem)
