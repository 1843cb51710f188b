"""Has PyTorch trace attention as one operator."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from tilewright.errors import Error
from tilewright.frontends.torch.attention import whole_attention
from tilewright.frontends.torch.metadata import inverse_order, storage_order


@contextlib.contextmanager
def attention_kept_whole(module: GraphModule) -> Iterator[None]:
    """The result keeps the strides that PyTorch's fused kernels give it, since a later `view` may rely on them."""
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        with contextlib.suppress(Error), module.graph.inserting_before(node.next):
            order, users = storage_order(node.meta["example_value"]), list(node.users)
            stored = module.graph.call_function(_stored_in_order, (node, order))
            for user in users:
                user.replace_input_with(node, stored)
    module.recompile()
    with whole_attention():
        yield


def _stored_in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    return x.permute(order).contiguous().permute(inverse_order(order))
