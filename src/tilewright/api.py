"""`tilewright.compile`."""

import copy
import functools
import numbers
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import onnx

from tilewright import deferral, devices
from tilewright.config.split_tables import PARAMETER_SETS
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends import stablehlo
from tilewright.frontends.miopen.importer import import_problem
from tilewright.frontends.miopen.lines import is_line
from tilewright.frontends.miopen.parser import parse_line
from tilewright.frontends.miopen.problems import Problem
from tilewright.frontends.onnx.importer import import_model, load_model
from tilewright.graph.complex_graph import CodedGraph, ComplexGraph
from tilewright.graph.control import Control, record_controls
from tilewright.graph.ir import Graph
from tilewright.model import Model
from tilewright.pipeline import Options, compile_graph
from tilewright.plan import PlannedProgram, format_plan
from tilewright.planning import plan_program
from tilewright.program import CALL_SEED, Program
from tilewright.runtime.binding import Executable
from tilewright.runtime.cpu_control import PlannedCpuExecutable
from tilewright.simulator.executable import PlannedSimulatedExecutable
from tilewright.trace import Form, Trace

if TYPE_CHECKING:
    from jax.export import Exported
    from torch.export import ExportedProgram

Source: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | ExportedProgram | Exported"
Content: TypeAlias = "onnx.ModelProto | Problem | Callable[[Mapping[str, int]], Graph]"
PRECISIONS = {"f32": None, "bf16": DType.BFLOAT16}
SPLITS = "auto", "off", *PARAMETER_SETS


def compile(  # noqa: A001
    source: Source,
    *,
    target: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    split: str | int = "auto",
    sizes: Mapping[str, int] | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Model:
    """Compile an ONNX model, a `torch.export` or `jax.export` program, the path of one, or a MIOpen driver line.

    Args:
        target: What to generate code for; `tilewright targets` lists the names. By default, the best device present.
        device: "sim" runs the target's kernels in the simulator. By default they run on the target's hardware.
        precision: "bf16" rounds the operands of float32 contractions to bfloat16.
        split: Into how many shares to cut each long reduction: "auto" lets the cost model choose; "off"; a number;
            or "high-parallelism" or "low-parallelism", which are IREE's two parameter sets.
        sizes: Values for some of the model's dynamic sizes, by name. The model then takes only those.
        dump: A folder that receives the IR after every stage, and each stage's time.
    """
    if precision is not None and precision not in PRECISIONS:
        raise Error(f"there is no precision {precision!r}; use {' or '.join(PRECISIONS)}")
    split = checked_split(split)
    fixed = dict(sizes or {})
    for name, size in fixed.items():
        if not isinstance(size, numbers.Integral) or size < 0:
            raise Error(f"size {name!r} is {size!r}; it must be a whole number, 0 or more")
    resolved, device = devices.resolve(target, device)
    options = Options(resolved, PRECISIONS[precision or "f32"], simulated=device == devices.SIMULATOR, split=split)
    content = read_source(source)
    build = functools.partial(build_model, options=options, device=device, dump=dump)
    if isinstance(content, onnx.ModelProto):
        return deferral.Source(content, resolved.name, device, build, fixed).model()
    return build(lambda more_sizes: _import(content, {**fixed, **more_sizes}))


def build_model(
    import_graph: Callable[[Mapping[str, int]], Graph],
    options: Options,
    device: str,
    dump: str | os.PathLike[str] | None = None,
) -> Model:
    """`import_graph` fixes the sizes that it is given. A call that breaks an assumption runs it again."""

    def build(sizes: Mapping[str, int], computed: Mapping[str, int], trace: Trace) -> Model:
        def specialize(more_sizes: Mapping[str, int], more_computed: Mapping[str, int]) -> Model:
            return build({**sizes, **more_sizes}, {**computed, **more_computed}, Trace(None))

        with record_controls(computed) as controls:
            graph = import_graph(sizes)
        program = _compile_program(graph, controls, options, trace)
        if isinstance(graph, ComplexGraph | CodedGraph):
            program = program.with_outer_types(graph.outer_types)
        return Model(program, device, functools.partial(_load, device), specialize, computed)

    return build({}, {}, Trace(dump))


def _compile_program(graph: Graph, controls: list[Control], options: Options, trace: Trace) -> Program:
    if not controls:
        return compile_graph(graph, options, trace)
    is_native = options.target.is_cpu and not options.simulated
    program = plan_program(graph, controls, lambda x: compile_graph(x, options, trace), options.target, is_native)
    return trace("plan", Form(format_plan), program)


def _load(device: str, program: Program) -> Executable:
    if not isinstance(program, PlannedProgram):
        return devices.load(device, program)
    if device == devices.SIMULATOR:
        return PlannedSimulatedExecutable(program)
    segments = [devices.load(device, segment) for segment in program.segments]
    if device == "cpu":
        return PlannedCpuExecutable(program, segments)
    if device == "vulkan":
        from tilewright.runtime.vulkan import PlannedVulkanExecutable

        return PlannedVulkanExecutable(program, segments)
    if device == "hip":
        from tilewright.runtime.hip import PlannedHipExecutable

        return PlannedHipExecutable(program, segments)
    from tilewright.runtime.cuda_control import PlannedCudaExecutable

    return PlannedCudaExecutable(program, segments)


def checked_split(split: object) -> str | int:
    if isinstance(split, str) and split in SPLITS:
        return split
    if isinstance(split, numbers.Integral) and not isinstance(split, bool) and int(split) >= 1:
        return int(split)
    raise Error(f"split is {split!r}; use {', '.join(SPLITS)} or a whole number, 1 or more")


def _is_exported(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return str(os.fspath(source)).lower().endswith(".pt2")
    return (export := sys.modules.get("torch.export")) is not None and isinstance(source, export.ExportedProgram)


def read_source(source: Source) -> Content:
    if isinstance(source, str) and is_line(source):
        return parse_line(source)
    if stablehlo.is_source(source):
        return stablehlo.read(source)
    if _is_exported(source):
        try:
            from tilewright.frontends.torch.exported import read_program
        except ImportError as error:
            raise Error(f"an exported program needs PyTorch; install tilewright[torch] ({error})") from None
        return read_program(source)
    if isinstance(source, str | os.PathLike):
        return load_model(source)
    if not isinstance(source, onnx.ModelProto):
        raise Error(
            f"cannot compile a {type(source).__name__}; "
            "pass the path of an ONNX file, an onnx.ModelProto, or a MIOpen driver command line; "
            "from PyTorch, pass an ExportedProgram or the path of a .pt2 file; "
            "from JAX, pass a jax.export.Exported or the path of a StableHLO file"
        )
    return copy.deepcopy(source)  # a call with unusual sizes reads it again, whatever the caller has done to it since


def import_source(content: Content, sizes: Mapping[str, int]) -> Graph:
    """A graph that the interpreter can run."""
    with record_controls({}) as controls:
        graph = _import(content, sizes)
    if controls or any(x.name == CALL_SEED for x in graph.inputs):
        raise Error("the interpreter cannot check a model with control flow, sizes from data, or random numbers")
    return graph


def _import(content: Content, sizes: Mapping[str, int]) -> Graph:
    if isinstance(content, onnx.ModelProto):
        return import_model(content, sizes, {}, {})
    if not isinstance(content, Problem):
        return content(sizes)
    if sizes:
        raise Error(f"a driver line has no dynamic size {next(iter(sizes))!r}; give its sizes as flags, as in -n 32")
    return import_problem(content)
