"""`tilewright.compile`."""

import functools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tilewright import devices
from tilewright.config.lowering import LoweringConfig
from tilewright.config.split_tables import PARAMETER_SETS
from tilewright.dtypes import DType
from tilewright.errors import Error, reporting_exhaustion
from tilewright.graph.complex_graph import CodedGraph, ComplexGraph
from tilewright.graph.control import Control, record_controls
from tilewright.graph.hints import building_for
from tilewright.graph.ir import Graph
from tilewright.linking import Linked
from tilewright.model import Model
from tilewright.pipeline import Options, compile_graph
from tilewright.plan import format_plan
from tilewright.planning import plan_program
from tilewright.program import Program
from tilewright.sources import Source, model_of
from tilewright.trace import Form, Trace
from tilewright.tuning.search import Search, refuse_untunable
from tilewright.tuning.settings import UNTUNED, Tuning, checked_sizes

PRECISIONS = {"f32": None, "bf16": DType.BFLOAT16, "int8": DType.INT8}
SPLITS = "auto", "off", *PARAMETER_SETS
Dump: TypeAlias = str | os.PathLike[str] | Trace | None


def compile(  # noqa: A001
    source: Source,
    *,
    target: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    split: str | int = "auto",
    sizes: Mapping[str, int] | None = None,
    configs: Mapping[str, LoweringConfig] | None = None,
    tune: bool | float = False,
    tune_at: Mapping[str, int] | Sequence[Mapping[str, int]] = (),
    tuning_file: str | os.PathLike[str] | None = None,
    dump: Dump = None,
) -> Model:
    """Compile an ONNX model, a `torch.export` or `jax.export` program, the path of one, or a MIOpen driver line.

    Args:
        target: What to generate code for; `tilewright targets` lists the names. By default, the best device present.
        device: "sim" runs the target's kernels in the simulator. By default they run on the target's hardware.
        precision: "bf16" rounds the operands of float32 contractions to bfloat16. "int8" rounds those of
            contractions with constant weights to bytes, on a CPU that has dot products of them.
        split: Into how many shares to cut each long reduction: "auto" lets the cost model choose; "off"; a number;
            or "high-parallelism" or "low-parallelism", which are IREE's two parameter sets.
        sizes: Values for some of the model's dynamic sizes, by name. The model then takes only those.
        configs: A config for some of the dispatches, by the keys that `tilewright.explain` gives.
        tune: First time the best-ranked configs on the device, for a minute or this many seconds, and keep the winners.
        tune_at: The values of dynamic sizes to tune for, or a list of such.
        tuning_file: Where configs are kept. By default TILEWRIGHT_TUNING, or else tuning.toml in the cache's folder.
        dump: A folder that receives the IR after every stage, and each stage's time.
    """
    if precision is not None and precision not in PRECISIONS:
        raise Error(f"there is no precision {precision!r}; use {' or '.join(PRECISIONS)}")
    split, tuning = checked_split(split), Tuning.of(tune, tuning_file, configs, tune_at)
    resolved, device = devices.resolve(target, device)
    options = Options(resolved, PRECISIONS[precision or "f32"], simulated=device == devices.SIMULATOR, split=split)
    build = functools.partial(build_model, options=options, device=device, tuning=tuning, dump=dump)
    settings = {"precision": precision, "split": split, "sizes": checked_sizes(sizes or {})}
    return model_of(source, build, resolved, device, settings)


def build_model(
    import_graph: Callable[[Mapping[str, int]], Graph],
    options: Options,
    device: str,
    tuning: Tuning = UNTUNED,
    dump: Dump = None,
) -> Model:
    """`import_graph` fixes the sizes that it is given. A call that breaks an assumption runs it again."""

    @reporting_exhaustion()
    def build(sizes: Mapping[str, int], computed: Mapping[str, int], options: Options, trace: Trace) -> Model:
        def specialize(more_sizes: Mapping[str, int], more_computed: Mapping[str, int]) -> Model:
            return build({**sizes, **more_sizes}, {**computed, **more_computed}, options, Trace(None))

        with record_controls(computed) as controls, building_for(options.target.is_cpu):
            graph = import_graph(sizes)
        program = _compile_program(graph, controls, options, trace)
        if isinstance(graph, ComplexGraph | CodedGraph):
            program = program.with_outer_types(graph.outer_types)
        return Model(program, device, functools.partial(devices.load, device), specialize, computed)

    if tuning.seconds:
        refuse_untunable(tuning, options.target, device, options.split)
    model = build({}, {}, tuning.applied(options), trace := dump if isinstance(dump, Trace) else Trace(dump))
    tuning.refuse_unused_configs(trace.programs)
    if tuning.seconds and Search(model, trace.programs, tuning).run():
        return build({}, {}, tuning.applied(options), trace.started_again())
    return model


def _compile_program(graph: Graph, controls: list[Control], options: Options, trace: Trace) -> Program:
    if not controls:
        return compile_graph(graph, options, trace)
    is_native = options.target.is_cpu and not options.simulated
    program = plan_program(graph, controls, lambda x: compile_graph(x, options, trace), options.target, is_native)
    return trace("plan", Form(format_plan), program)


def programs_in(trace: Trace) -> list[Linked]:
    """The straight programs that `compile(source, dump=trace)` has made."""
    if not trace.programs:
        raise Error(
            "this model is compiled only once it is called, as its shapes depend on the values or the ranks of inputs"
        )
    return trace.programs


def checked_split(split: object) -> str | int:
    if isinstance(split, str) and split in SPLITS:
        return split
    if isinstance(split, numbers.Integral) and not isinstance(split, bool) and int(split) >= 1:
        return int(split)
    raise Error(f"split is {split!r}; use {', '.join(SPLITS)} or a whole number, 1 or more")
