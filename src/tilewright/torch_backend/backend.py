"""The function that `torch.compile(backend="tilewright")` calls with each graph that it captures."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from tilewright.backends.compiler import prepare_workers
from tilewright.errors import Error
from tilewright.frontends.torch.decompositions import decompositions
from tilewright.frontends.torch.metadata import example_of
from tilewright.frontends.torch.sampling import SAMPLERS
from tilewright.frontends.torch.seeds import merge_seeds
from tilewright.torch_backend.attention import attention_kept_whole
from tilewright.torch_backend.collector import collector_paused
from tilewright.torch_backend.foreach import foreach_decompositions
from tilewright.torch_backend.overlap import guard_overlaps
from tilewright.torch_backend.partition import Partition
from tilewright.torch_backend.region import Parameters
from tilewright.torch_backend.saving import split_joint_graph

_OPTIONS = "freeze", "strict"
_NODES_PER_WORKER = 24


@collector_paused()
def compile_module(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings. It is accepted so that a script need only change its backend."""
    options = options or {}
    if unknown := [name for name in options if name not in _OPTIONS]:
        return _failing(f"there is no option {unknown[0]!r}; use {' or '.join(_OPTIONS)}")
    strict, freeze = bool(options.get("strict")), bool(options.get("freeze"))
    refusals: dict[str, str] = {}
    are_written: list[bool] = []
    prepare_workers(len(module.graph.nodes) // _NODES_PER_WORKER)

    def compile_aten(graph: GraphModule, parameters: Parameters, is_backward: bool = False) -> Any:
        partition = Partition(graph, is_backward)
        refusals.update(partition.refusals)
        forward = functools.partial(partition.assemble(parameters).forward)
        forward._boxed_call = True  # type: ignore[attr-defined]
        return forward

    def compile_forward(graph: GraphModule, may_freeze: bool) -> Any:
        metadata = torch._guards.TracingContext.get().fw_metadata
        are_written.extend(x.mutates_data for x in metadata.input_info)
        inputs = graph.graph.find_nodes(op="placeholder")
        fixed = {inputs[n]: n for n in metadata.static_input_indices if _has_fixed_layout(example_of(inputs[n]))}
        return compile_aten(
            graph, Parameters(fixed, {x for x, n in fixed.items() if may_freeze and not are_written[n]})
        )

    backend = aot_autograd(
        fw_compiler=lambda graph, _: compile_forward(graph, may_freeze=False),
        bw_compiler=lambda graph, _: compile_aten(graph, Parameters((), ()), is_backward=True),
        inference_compiler=lambda graph, _: compile_forward(merge_seeds(graph), freeze),
        partition_fn=split_joint_graph,
        decompositions=decompositions() | foreach_decompositions() | SAMPLERS,
        keep_inference_input_mutations=True,
    )
    # The backward graph is looked at now, so that one message covers both. Its kernels wait for its first call.
    with attention_kept_whole(module), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled: Callable[..., Any] = backend(module, example_inputs)
    if refusals:
        listing = "".join(f"\n  {name}: {reason}" for name, reason in sorted(refusals.items()))
        if strict:
            return _failing(f"these ops cannot be compiled; without the strict option they run in PyTorch:{listing}")
        warnings.warn(f"Tilewright cannot compile these ops, so they run in PyTorch:{listing}", stacklevel=2)
    compile_anew = functools.partial(torch.compile, backend=compile_module, options=options, fullgraph=True)
    return guard_overlaps(module, example_inputs, are_written, compiled, compile_anew)


def _failing(message: str) -> Callable[..., Any]:
    """Raised while compiling, the error would reach the user wrapped in one of PyTorch's, or not at all."""

    def fail(*_: Any) -> None:
        raise Error(message)

    return fail


def _has_fixed_layout(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(isinstance(n, int) for n in (*example.shape, *example.stride()))
