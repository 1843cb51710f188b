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
from tilewright.torch_backend.faults import argument_names, name_arguments
from tilewright.torch_backend.foreach import foreach_decompositions
from tilewright.torch_backend.overlap import guard_overlaps
from tilewright.torch_backend.partition import Partition
from tilewright.torch_backend.region import Parameters
from tilewright.torch_backend.saving import split_joint_graph
from tilewright.torch_backend.scalars import writes_to_scalars_kept
from tilewright.tuning.settings import Tuning

_OPTIONS = "freeze", "strict", "tune", "tuning_file"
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
        return _failing(f"there is no option {unknown[0]!r}; use {', '.join(_OPTIONS[:-1])} or {_OPTIONS[-1]}")
    try:
        tuning = Tuning.of(options.get("tune", False), options.get("tuning_file"))
    except Error as error:
        return _failing(str(error))
    if any(isinstance(x, torch.Tensor) and x.is_cuda for x in example_inputs):
        prepare_workers(len(module.graph.nodes) // _NODES_PER_WORKER)
    compilers = _Compilers(bool(options.get("freeze")), tuning, argument_names(module))
    backend = aot_autograd(
        fw_compiler=compilers.forward,
        bw_compiler=lambda graph, _: compilers.compile(graph, Parameters((), ()), is_backward=True),
        inference_compiler=compilers.inference,
        partition_fn=split_joint_graph,
        decompositions=decompositions() | foreach_decompositions() | SAMPLERS,
        keep_inference_input_mutations=True,
    )
    # The backward graph is looked at now, so that one message covers both. Its kernels wait for its first call.
    settings = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with attention_kept_whole(module), writes_to_scalars_kept(module), settings:
        compiled: Callable[..., Any] = backend(module, example_inputs)
    if compilers.refusals:
        listing = "".join(f"\n  {name}: {reason}" for name, reason in sorted(compilers.refusals.items()))
        if options.get("strict"):
            return _failing(f"these ops cannot be compiled; without the strict option they run in PyTorch:{listing}")
        warnings.warn(f"Tilewright cannot compile these ops, so they run in PyTorch:{listing}", stacklevel=2)
    compile_anew = functools.partial(torch.compile, backend=compile_module, options=options, fullgraph=True)
    return guard_overlaps(module, example_inputs, compilers.are_written, compiled, compile_anew)


class _Compilers:
    """What AOTAutograd calls with its graphs. They keep what they learn of them."""

    def __init__(self, freeze: bool, tuning: Tuning, names: Sequence[str]) -> None:
        self._freeze, self._tuning, self._names = freeze, tuning, names
        self.refusals: dict[str, str] = {}
        self.are_written: list[bool] = []  # for each input

    def inference(self, graph: GraphModule, examples: Sequence[Any]) -> Any:
        return self.forward(merge_seeds(graph), examples, self._freeze)

    def forward(self, graph: GraphModule, _: Sequence[Any], freeze: bool = False) -> Any:
        metadata, inputs = torch._guards.TracingContext.get().fw_metadata, graph.graph.find_nodes(op="placeholder")
        if metadata.bw_donated_idxs:  # no kernel writes to a saved tensor, so `retain_graph` need not be refused
            metadata.bw_donated_idxs.clear()
        name_arguments(inputs, self._names)
        self.are_written = [x.mutates_data for x in metadata.input_info]
        positions = () if metadata.tokens else metadata.static_input_indices  # tokens of effects shift the inputs
        fixed = {inputs[n]: n for n in positions if _has_fixed_layout(example_of(inputs[n]))}
        frozen = {node for node, n in fixed.items() if freeze and not self.are_written[n]}
        return self.compile(graph, Parameters(fixed, frozen), is_backward=False)

    def compile(self, graph: GraphModule, parameters: Parameters, is_backward: bool) -> Any:
        partition = Partition(graph, is_backward)
        self.refusals |= partition.refusals
        function = functools.partial(partition.assemble(parameters, self._tuning).forward)
        function._boxed_call = True  # type: ignore[attr-defined]
        return function


def _failing(message: str) -> Callable[..., Any]:
    """Raised while compiling, the error would reach the user wrapped in one of PyTorch's, or not at all."""

    def fail(*_: Any) -> None:
        raise Error(message)

    return fail


def _has_fixed_layout(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(isinstance(n, int) for n in (*example.shape, *example.stride()))
