"""The function that `torch.compile(backend="tilewright")` calls with each graph that it captures."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from tilewright.errors import Error
from tilewright.frontends.torch.decompositions import decompositions
from tilewright.frontends.torch.sampling import SAMPLERS
from tilewright.frontends.torch.seeds import merge_seeds
from tilewright.torch_backend.attention import attention_as_matmuls
from tilewright.torch_backend.partition import Partition

_OPTIONS = "freeze", "strict"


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
    strict = bool(options.get("strict"))
    refusals: dict[str, str] = {}

    def compile_aten(graph: GraphModule, _: Sequence[Any], may_freeze: bool = False) -> Any:
        partition = Partition(graph, strict)
        refusals.update(partition.refusals)
        return make_boxed_func(partition.assemble(_unchanged_parameters() if may_freeze else ()).forward)

    def compile_inference(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        return compile_aten(merge_seeds(graph), inputs, may_freeze=bool(options.get("freeze")))

    backend = aot_autograd(
        fw_compiler=compile_aten,
        bw_compiler=compile_aten,
        inference_compiler=compile_inference,
        partition_fn=lambda joint, *rest, **named: min_cut_rematerialization_partition(
            merge_seeds(joint), *rest, **named
        ),
        decompositions=decompositions() | SAMPLERS,
    )
    # The backward graph is looked at now, so that one message covers both. Its kernels wait for its first call.
    with attention_as_matmuls(module), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled: Callable[..., Any] = backend(module, example_inputs)
    if refusals:
        listing = "".join(f"\n  {name}: {reason}" for name, reason in sorted(refusals.items()))
        if strict:
            return _failing(f"these ops cannot be compiled; without the strict option they run in PyTorch:{listing}")
        warnings.warn(f"Tilewright cannot compile these ops, so they run in PyTorch:{listing}", stacklevel=2)
    return compiled


def _failing(message: str) -> Callable[..., Any]:
    """Raised while compiling, the error would reach the user wrapped in one of PyTorch's, or not at all."""

    def fail(*_: Any) -> None:
        raise Error(message)

    return fail


def _unchanged_parameters() -> Collection[int]:
    """The positions of the parameters and buffers that the graph being compiled only reads."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    return {position for position in metadata.static_input_indices if not metadata.input_info[position].mutates_data}
