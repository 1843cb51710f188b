"""Knows each kind of source: how to read it, and which front end imports it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import onnx

from tilewright import deferral, devices
from tilewright.errors import Error, reporting_exhaustion
from tilewright.files import PACKAGE, digest_of
from tilewright.frontends import stablehlo
from tilewright.frontends.content import Importable
from tilewright.frontends.miopen.importer import import_problem
from tilewright.frontends.miopen.lines import is_line
from tilewright.frontends.miopen.parser import parse_line
from tilewright.frontends.miopen.problems import Problem
from tilewright.frontends.onnx.files import load_model
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.stored import OnnxModel
from tilewright.graph.control import record_controls
from tilewright.graph.ir import Graph
from tilewright.model import Model
from tilewright.program import CALL_SEED
from tilewright.saved import contents
from tilewright.saved.contents import Contents, Portable
from tilewright.targets import Target

if TYPE_CHECKING:
    from jax.export import Exported
    from torch.export import ExportedProgram

Source: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | ExportedProgram | Exported"
Content: TypeAlias = OnnxModel | Problem | Importable


def model_of(
    source: Source | Portable, build: deferral.Build, target: Target, device: str, settings: Mapping[str, Any]
) -> Model:
    """`settings` are the arguments of `compile` that hold for any target."""
    content, fixed = read_source(source := _opened(source)), settings["sizes"]
    if isinstance(content, OnnxModel):
        model = deferral.Source(content, target.name, device, build, fixed).model()
        content.settle(model.program.all_constants)
    else:
        model = build(lambda more_sizes: _import(content, {**fixed, **more_sizes}))
    portable = (
        functools.partial(Portable, "miopen", str(source).encode())
        if isinstance(content, Problem)
        else content.portable
    )
    program = None if device == devices.SIMULATOR or isinstance(model, deferral.Deferred) else model.program
    made_by = digest_of(PACKAGE), target.name, target.processor, target.features
    model.contents = lambda: Contents(portable(), settings, *made_by, program)
    return model


def _opened(source: Source | Portable) -> Source | Portable:
    """A saved model stands for the source that it was compiled from."""
    if contents.is_saved(source):
        source = contents.read(source).source
    return source.graph.decode() if _is_in(source, "miopen") else source


def _is_in(source: object, language: str) -> TypeGuard[Portable]:
    return isinstance(source, Portable) and source.language == language


def _is_exported(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return str(os.fspath(source)).lower().endswith(".pt2")
    return (export := sys.modules.get("torch.export")) is not None and isinstance(source, export.ExportedProgram)


@reporting_exhaustion()
def read_source(source: Source | Portable) -> Content:
    source = _opened(source)
    if isinstance(source, str) and is_line(source):
        return parse_line(source)
    if stablehlo.is_source(source) or _is_in(source, "stablehlo"):
        return stablehlo.read(source)
    if _is_exported(source) or _is_in(source, "torch"):
        try:
            from tilewright.frontends.torch.exported import read_program
        except ImportError as error:
            raise Error(f"an exported program needs PyTorch; run pip install 'tilewright[torch]' ({error})") from None
        return read_program(source)
    if isinstance(source, str | os.PathLike):
        return load_model(source)
    if _is_in(source, "onnx"):
        return OnnxModel.restore(source)
    if not isinstance(source, onnx.ModelProto):
        raise Error(
            f"cannot compile a {type(source).__name__}; "
            "pass the path of an ONNX file, an onnx.ModelProto, or a MIOpen driver command line; "
            "from PyTorch, pass an ExportedProgram or the path of a .pt2 file; "
            "from JAX, pass a jax.export.Exported or the path of a StableHLO file"
        )
    return OnnxModel.of(source)


def import_source(content: Content, sizes: Mapping[str, int]) -> Graph:
    """A graph that the interpreter can run."""
    with record_controls({}) as controls:
        graph = _import(content, sizes)
    if controls or any(x.name == CALL_SEED for x in graph.inputs):
        raise Error("the interpreter cannot check a model with control flow, sizes from data, or random numbers")
    return graph


def _import(content: Content, sizes: Mapping[str, int]) -> Graph:
    if isinstance(content, OnnxModel):
        return import_model(content, sizes, {}, {})
    if not isinstance(content, Problem):
        return content.import_graph(sizes)
    if sizes:
        raise Error(f"a driver line has no dynamic size {next(iter(sizes))!r}; give its sizes as flags, as in -n 32")
    return import_problem(content)
