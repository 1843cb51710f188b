"""Makes random operators pure functions of seeds, which PyTorch's own generator draws in one step for each call.

    a = rand([8])                 seeds = tilewright.seeds(2, device)
    b = randn([8])        ->      a = tilewright.draw(seeds[0:1], [8], "uniform", float32)
                                  b = tilewright.draw(seeds[1:2], [8], "normal", float32)

So the numbers follow `torch.manual_seed` and change when a CUDA graph is replayed, and a backward pass that computes
them again gets the same ones. They are not the numbers of eager mode.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node

from tilewright.frontends.torch.call import Call, translates
from tilewright.frontends.torch.library import define
from tilewright.frontends.torch.metadata import element_type, example_of
from tilewright.graph.interpreter import interpret
from tilewright.graph.ir import Constant, Graph, Tensor
from tilewright.graph.ops import random
from tilewright.indexing.expression import as_index

_DISTRIBUTIONS: dict[str, random.Distribution] = {
    "bits": random.bits,
    "normal": random.normal,
    "uniform": random.uniform,
}


def _draw_seeds(count: int, device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, [count], device=device)


def _draw_uncompiled(seed: torch.Tensor, size: Sequence[int], distribution: str, dtype: torch.dtype) -> torch.Tensor:
    """For a graph that is left to PyTorch. The other pass may be compiled, so the numbers must be the kernel's."""
    key, shape = Constant(seed.numpy(force=True)), list(map(as_index, size))
    drawn = random.draw(_DISTRIBUTIONS[distribution], key, shape, element_type(dtype))
    (numbers,) = interpret(Graph((), {"numbers": drawn}), [])
    return torch.tensor(numbers.astype(drawn.dtype.computed.numpy), dtype=dtype, device=seed.device)


_SEEDS = define(
    "seeds(int count, Device device) -> Tensor", _draw_seeds, _draw_seeds, torch.Tag.nondeterministic_seeded
)
_DRAW = define(
    "draw(Tensor seed, SymInt[] size, str distribution, ScalarType dtype) -> Tensor",
    _draw_uncompiled,
    lambda seed, size, _, dtype: seed.new_empty(size, dtype=dtype),
)


@translates("tilewright::draw")
def _draw(call: Call) -> Tensor:
    return random.draw(_DISTRIBUTIONS[call["distribution"]], call.x, call.shape, call.dtype)


def new_seed(device: torch.device) -> torch.Tensor:
    """One int64, for a decomposition to pass to a pure operator."""
    return _SEEDS(1, device)


def draw(distribution: str, size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return _DRAW(new_seed(device), size, distribution, dtype)


def is_seed_draw(node: Node) -> bool:
    return node.target is _SEEDS


def merge_seeds(module: GraphModule) -> GraphModule:
    """Leave one draw for each device and pass. It bears no mark of checkpointing, so it is saved and never repeated."""
    graph = module.graph
    groups: dict[tuple[torch.device, bool], list[Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=_SEEDS):
        groups[node.args[1], node.meta.get("partitioner_tag") == "is_backward"].append(node)
    for (device, _), nodes in groups.items():
        with graph.inserting_before(nodes[0]), detect_fake_mode(example_of(nodes[0])):
            merged = graph.call_function(_SEEDS, (len(nodes), device))
            merged.meta["val"] = _SEEDS(*merged.args)
            for number, node in enumerate(nodes):
                part = graph.call_function(torch.ops.aten.slice.Tensor, (merged, 0, number, number + 1))
                part.meta["val"] = example_of(merged)[number : number + 1]
                node.replace_all_uses_with(part)
        for node in nodes:
            graph.erase_node(node)
    module.recompile()
    return module
