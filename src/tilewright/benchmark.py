"""Compiles one source, checks its results, and times it beside its peers."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import onnx

from tilewright import api, sources
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.miopen.problems import Problem
from tilewright.frontends.onnx.stored import OnnxModel
from tilewright.graph import scalar
from tilewright.graph.ir import Graph, Structured
from tilewright.indexing.maps import trip_count
from tilewright.measurement.inputs import random_inputs
from tilewright.measurement.peers import Peer, onnxruntime_peers, torch_peers
from tilewright.measurement.timing import floor_seconds, time_model
from tilewright.measurement.verification import relative_errors, verify_graph, verify_problem
from tilewright.model import Model
from tilewright.saved.contents import is_saved

_MOST_PRECISION_ERROR = 0.25


@dataclass
class Measurement:
    """What was not reached, or not asked for, is None."""

    source: str
    error: str | None = None
    target: str | None = None
    inputs: str | None = None
    compile_seconds: float | None = None
    error_share: float | None = None  # the worst error, as a share of what is allowed
    precision_error: float | None = None  # the norm of the difference from float32's results, over their norm
    worst_precision_error: float | None = None  # the largest difference, over their largest value
    seconds: float | None = None
    teraflops: float | None = None
    floor_seconds: float | None = None
    floor_share: float | None = None
    peer: str | None = None  # the fastest one
    peer_seconds: float | None = None
    speedup: float | None = None  # the peer's time over ours


def measure(
    source: sources.Source, against: str | None = None, check_only: bool = False, **options: Any
) -> Measurement:
    """`options` are those of `tilewright.compile`. A failure is recorded, not raised, so that a long run goes on."""
    result = Measurement(source.graph.name if isinstance(source, onnx.ModelProto) else os.fspath(source))
    try:
        _fill(result, source, against, check_only, options)
    except Exception as error:  # a peer's library may raise anything
        result.error = describe(error)
    return result


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def mean_speedup(results: Iterable[Measurement]) -> float | None:
    speedups = [result.speedup for result in results if result.speedup]
    return statistics.geometric_mean(speedups) if speedups else None


def _fill(
    result: Measurement, source: sources.Source, against: str | None, check_only: bool, options: dict[str, Any]
) -> None:
    started = time.perf_counter()
    model = api.compile(source, **options)
    result.target, result.compile_seconds = model.target, time.perf_counter() - started
    content, narrowed_to = sources.read_source(source), api.PRECISIONS[options.get("precision") or "f32"]
    peers = _peers(source, content, model, against) if against and not check_only else {}

    is_line, is_quantized = isinstance(content, Problem), narrowed_to is DType.INT8
    if is_line and is_quantized:
        raise Error("precision 'int8' is for constant weights, and a driver line has none; use 'bf16' or 'f32'")
    inputs = random_inputs(model.inputs, rounded_to=narrowed_to if is_line else None)
    result.inputs = ", ".join(f"{x.name}: {x.dtype}{list(y.shape)}" for x, y in zip(model.inputs, inputs, strict=True))
    exact = _compare_with_float32(result, source, model, options) if narrowed_to else model
    # Quantisation bounds no single element's error, so there the interpreter checks the code that it is compared with.
    outputs = (exact if is_quantized else model)(*inputs)
    if not isinstance(content, Problem):
        sizes = {symbol.name: 1 for symbol in model.program.sizes} | dict(options.get("sizes") or {})
        graph = sources.import_source(content, sizes)
        result.error_share = verify_graph(graph, inputs, outputs, None if is_quantized else narrowed_to)
        operations, dtype = _contraction_work(graph)
    else:
        result.error_share = verify_problem(content, inputs, outputs, narrowed_to)
        operations, dtype = content.operations, content.dtype
    if check_only:
        return

    bytes_moved = sum(array.nbytes for array in (*inputs, *outputs, *model.program.constants))
    del outputs  # they can be gigabytes
    seconds, *peer_seconds = time_model(model, inputs, list(peers.values()))
    result.seconds, result.teraflops = seconds, operations / seconds / 1e12
    result.floor_seconds = floor_seconds(model, operations, bytes_moved, narrowed_to or dtype)
    result.floor_share = result.floor_seconds / seconds
    if peers:
        result.peer_seconds, result.peer = min(zip(peer_seconds, peers, strict=True))
        result.speedup = result.peer_seconds / seconds


def _compare_with_float32(result: Measurement, source: sources.Source, model: Model, options: dict[str, Any]) -> Model:
    """Records the errors, and gives the float32 model."""
    exact = api.compile(source, **{name: x for name, x in options.items() if name not in ("precision", "dump")})
    inputs = random_inputs(model.inputs)
    result.precision_error, result.worst_precision_error = relative_errors(model(*inputs), exact(*inputs))
    if result.precision_error > _MOST_PRECISION_ERROR:
        raise Error(f"wrong result: it differs from that of float32 by {result.precision_error:.0%} of its norm")
    return exact


def _peers(source: sources.Source, content: sources.Content, model: Model, against: str) -> dict[str, Peer]:
    if is_saved(source):
        raise Error("peers cannot read a saved model; name the file that it was compiled from")
    if not isinstance(content, OnnxModel | Problem):
        raise Error("an exported program has no peers to compare with; measure it alone")
    is_model = isinstance(content, OnnxModel)
    if against != (library := "onnxruntime" if is_model else "torch"):
        raise Error(f"{'an ONNX model' if is_model else 'a driver line'} is compared against {library}, not {against}")
    if isinstance(content, OnnxModel):
        return onnxruntime_peers(source, [x.name for x in model.inputs], model.device)
    return torch_peers(content, model.device)


def _contraction_work(graph: Graph) -> tuple[int, DType]:
    """The operations in matrix products and convolutions, and the operand type of most of them."""
    operations: Counter[DType] = Counter({DType.FLOAT32: 0})
    for op in graph.tensors():
        for node in scalar.reductions(op.body) if isinstance(op, Structured) else ():
            if isinstance(node, scalar.Contract):
                operations[node.left.dtype] += 2 * (op.size * trip_count(node.loops)).offset
    return operations.total(), operations.most_common(1)[0][0]
