"""The whole compiler, from Graph IR to a program."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.buffers import Buffer
from tilewright.config.bundling import bundle_sweeps
from tilewright.config.chain import ChainSchedule
from tilewright.config.combining import merge_combining
from tilewright.config.contraction import ContractionSchedule
from tilewright.config.cpu_chain import CpuChainSchedule
from tilewright.config.lockstep_chain import LockstepChainSchedule
from tilewright.config.lowering import LoweringConfig
from tilewright.config.masks import realign_masks
from tilewright.config.neighbours import suit_neighbours
from tilewright.config.overrides import Overrides, overridden
from tilewright.config.realignment import realign_operands
from tilewright.config.schedules import BundleSchedule, schedules_of
from tilewright.config.selection import Origin, Split, Variant, select_variants
from tilewright.config.sweep import SweepSchedule
from tilewright.config.transposition import transpose_filters
from tilewright.config.turning import turn_results
from tilewright.dispatch.chaining import chain_contractions
from tilewright.dispatch.folding import fold_constants
from tilewright.dispatch.formation import form_dispatches, separate_outputs
from tilewright.dispatch.fusion import fuse
from tilewright.dispatch.integers import multiply_bytes
from tilewright.dispatch.ir import Call, Dispatch, fixed_buffers, order_updates
from tilewright.dispatch.matrix_vector import recompute_vectors, sweep_vector_products
from tilewright.dispatch.merging import merge_calls
from tilewright.dispatch.overwriting import overwrite_inputs
from tilewright.dispatch.packing import pack_constants
from tilewright.dispatch.pairing import pair_contractions
from tilewright.dispatch.precision import narrow_contractions
from tilewright.dispatch.quantizing import quantize_contractions
from tilewright.dispatch.redirecting import redirect_stores
from tilewright.dispatch.siblings import join_chains
from tilewright.dispatch.stacking import stack_contractions
from tilewright.dispatch.storage import choose_storage
from tilewright.dispatch.winograd import shorten_convolutions
from tilewright.distribute.lowering import distribute
from tilewright.dtypes import DType
from tilewright.graph.ir import Graph
from tilewright.linking import Linker, Lowering, Part
from tilewright.program import Program
from tilewright.targets import Target
from tilewright.thread.grouping import group_loads
from tilewright.tile.chain import tile_chain
from tilewright.tile.contraction import tile_contraction
from tilewright.tile.cpu_chain import tile_cpu_chain
from tilewright.tile.ir import Workgroup
from tilewright.tile.lockstep_chain import tile_lockstep_chain
from tilewright.tile.sweep import tile_bundle, tile_sweep
from tilewright.trace import CALLS, GRAPH, TEXT, THREAD, TILE, Trace

_GENERATORS: dict[type, Callable[[Any], Workgroup]] = {
    BundleSchedule: tile_bundle,
    ChainSchedule: tile_chain,
    ContractionSchedule: tile_contraction,
    CpuChainSchedule: tile_cpu_chain,
    LockstepChainSchedule: tile_lockstep_chain,
    SweepSchedule: tile_sweep,
}


@dataclass(frozen=True)
class Options:
    target: Target
    operand_type: DType | None = None  # what float32 contractions are narrowed to
    simulated: bool = False
    split: Split = "auto"
    deterministic: bool = False  # a GPU too scatters in order, as a CPU always does
    overrides: Overrides = field(default_factory=dict)


def compile_graph(graph: Graph, options: Options, trace: Trace) -> Program:
    target = options.target
    graph = trace("imported", GRAPH, graph)
    graph = trace("chained", GRAPH, chain_contractions(graph, target, options.operand_type))
    graph = trace("integers", GRAPH, multiply_bytes(graph, target))
    if options.operand_type is DType.INT8:
        graph = trace("quantized", GRAPH, quantize_contractions(fold_constants(graph), target))
    graph = trace("folded", GRAPH, separate_outputs(fold_constants(graph)))
    if target.is_cpu and not options.operand_type:
        graph = trace("shortened", GRAPH, shorten_convolutions(graph))
    graph = trace("fused", GRAPH, fuse(graph, target))
    if options.operand_type and options.operand_type.is_float:
        graph = trace("narrowed", GRAPH, narrow_contractions(graph, options.operand_type, target))
    calls = trace("dispatches", CALLS, join_chains(form_dispatches(graph, choose_storage(graph, target)), target))
    outputs = set(graph.outputs.values())
    calls = trace("stacked", CALLS, sweep_vector_products(stack_contractions(calls, outputs, target), target))
    calls = trace("redirected", CALLS, redirect_stores(calls, outputs, target))
    calls = trace("merged", CALLS, recompute_vectors(merge_calls(calls, graph, target), outputs, target))
    calls = trace("overwriting", CALLS, overwrite_inputs(calls, graph))
    if target.is_cpu or options.deterministic or not target.has_atomics:
        calls = trace("ordered", CALLS, order_updates(calls))
    if target.is_cpu:
        calls = trace("turned", CALLS, turn_results(calls, target))
    calls = trace("realigned", CALLS, transpose_filters(realign_masks(realign_operands(calls, target), target), target))
    calls = trace("packed", CALLS, pack_constants(calls, target))
    calls = trace("paired", CALLS, pair_contractions(calls, outputs, target))
    return compile_calls(graph, calls, options, trace)


def compile_calls(
    graph: Graph, calls: list[Call], options: Options, trace: Trace, forced: LoweringConfig | None = None
) -> Program:
    """The second half. Tuning runs it with a `forced` config and a graph of only inputs and outputs."""
    target, outputs = options.target, set(graph.outputs.values())
    with Linker(target, options.simulated, trace) as linker:
        ranked = linker.queue.rank(dict.fromkeys(call.dispatch for call in calls), target, options.split)

        @functools.cache
        def variants_of(dispatch: Dispatch) -> list[Variant]:
            if forced:
                return [Variant(forced, origin=Origin.GIVEN)]
            best = ranked[dispatch].result() if dispatch in ranked else select_variants(dispatch, target, options.split)
            return overridden(best, dispatch, target, options.overrides)

        calls, wholes = merge_combining(calls, variants_of, outputs, target)
        calls = trace("bundled", CALLS, bundle_sweeps(calls, variants_of, target))
        suited = suit_neighbours(calls, lambda dispatch: variants_of(wholes.get(dispatch, dispatch)), target)

        def kernels(dispatch: Dispatch, fixed: frozenset[Buffer]) -> Iterator[Part]:
            whole = wholes.get(dispatch, dispatch)
            for variant in suited.get(dispatch) or variants_of(whole):
                for schedule in schedules_of(dispatch, target, variant.config):
                    trace("config", TEXT, schedule.config)
                    workgroup = trace("tile", TILE, _GENERATORS[type(schedule)](schedule))
                    kernel = trace("thread", THREAD, distribute(workgroup, target, fixed))
                    if target.groups_loads:
                        kernel = trace("grouped", THREAD, group_loads(kernel))
                    yield linker.emit(kernel, Lowering(whole, variant, schedule, workgroup), dispatch)

        parts = {dispatch: list(kernels(dispatch, fixed)) for dispatch, fixed in fixed_buffers(calls).items()}
        return linker.link(graph.returned(), calls, parts)
