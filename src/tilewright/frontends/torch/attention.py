"""Keeps `scaled_dot_product_attention` whole, as one operator for each direction on every device.

PyTorch would pick among five kernels with statistics of their own, or else write the scores out.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor as TorchTensor

from tilewright.frontends.torch.call import Call, translates
from tilewright.frontends.torch.metadata import inverse_order, storage_order
from tilewright.frontends.torch.seeds import new_seed
from tilewright.graph.ir import Tensor
from tilewright.graph.ops.attention import Attention, Dropout, Statistics
from tilewright.indexing.expression import ZERO

_PYTORCH = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float dropout, bool causal, float scale"
)

_library = torch.library.Library("tilewright", "FRAGMENT")
_library.define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"attention_backward({_ARGUMENTS}, Tensor gradient, Tensor result, Tensor peak, Tensor log_total)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)


def _attention_of(call: Call) -> Attention:
    dropout = Dropout(call["dropout"], call["seed"]) if call["dropout"] else None
    operands = call["query"], call["key"], call["value"]
    return Attention(*operands, call["scale"], call["mask"], ZERO if call["causal"] else None, dropout)


@translates("tilewright::attention")
def _forward(call: Call) -> Sequence[Tensor]:
    result, statistics = _attention_of(call).forward()
    return result, *statistics


@translates("tilewright::attention_backward")
def _backward(call: Call) -> Sequence[Tensor]:
    statistics = Statistics(call["peak"], call["log_total"])
    return _attention_of(call).backward(call["gradient"], call["result"], statistics)


def _laid_out_like(x: TorchTensor, columns: int) -> TorchTensor:
    """With its heads and its length in the order that `x` has them."""
    order, shape = [*(axis for axis in storage_order(x) if axis != x.ndim - 1), x.ndim - 1], [*x.shape[:-1], columns]
    return x.new_empty([shape[axis] for axis in order]).permute(inverse_order(order)).detach()


def _wide(query: TorchTensor, columns: int) -> TorchTensor:
    return query.new_empty([*query.shape[:-1], columns], dtype=torch.float32)


def _fake_forward(query: TorchTensor, key: TorchTensor, value: TorchTensor, *_: Any) -> tuple[TorchTensor, ...]:
    return _laid_out_like(query, value.shape[-1]), _wide(query, 1), _wide(query, 1)


def _fake_backward(query: TorchTensor, key: TorchTensor, value: TorchTensor, *_: Any) -> tuple[TorchTensor, ...]:
    return *(_laid_out_like(x, x.shape[-1]) for x in (query, key, value)), _wide(query, key.shape[-2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[TorchTensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(*output[1:])


def _differentiate(context: Any, gradient: TorchTensor, *_: TorchTensor) -> tuple[TorchTensor | None, ...]:
    operands, results = context.saved_tensors[:5], context.saved_tensors[5:]
    *gradients, of_scores = torch.ops.tilewright.attention_backward(*operands, *context.settings, gradient, *results)
    mask = operands[3]
    of_mask = of_scores.sum_to_size(mask.shape).to(mask.dtype) if context.needs_input_grad[3] else None
    return *gradients, of_mask, None, None, None, None


for _name, _fake in ("attention", _fake_forward), ("attention_backward", _fake_backward):
    torch.library.register_fake(f"tilewright::{_name}", _fake, lib=_library)
torch.library.register_autograd("tilewright::attention", _differentiate, setup_context=_save, lib=_library)


def _reroute(
    query: TorchTensor,
    key: TorchTensor,
    value: TorchTensor,
    attn_mask: TorchTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.dtype == torch.float64 or not query.shape[-1]:
        settings = attn_mask, dropout_p, is_causal
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return _PYTORCH._op_dk(_COMPOSITE, query, key, value, *settings, scale=scale, enable_gqa=enable_gqa)
    operands, rank = [query, key, value], max(x.ndim for x in (query, key, value))
    operands = [x[(None,) * (3 - x.ndim)] for x in operands]
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        operands = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in operands]
    own = 3 if enable_gqa else 2  # the axes that are not broadcast
    batch = torch.broadcast_shapes(*(x.shape[:-own] for x in operands))
    operands = [x.expand(*batch, *x.shape[-own:]) for x in operands]
    seed = new_seed(query.device) if dropout_p else None
    scale = 1 / math.sqrt(int(query.shape[-1])) if scale is None else float(scale)
    result = torch.ops.tilewright.attention(*operands, attn_mask, seed, float(dropout_p), is_causal, scale)[0]
    return result[0] if rank == 2 else result


@contextlib.contextmanager
def whole_attention() -> Iterator[None]:
    """While PyTorch traces. Only tracing consults these kernels, so eager calls are not affected."""
    kernels = dict(_PYTORCH.py_kernels)
    _PYTORCH.py_kernels[_COMPOSITE] = _reroute
    _PYTORCH._dispatch_cache.clear()
    try:
        yield
    finally:
        _PYTORCH.py_kernels.clear()
        _PYTORCH.py_kernels.update(kernels)
        _PYTORCH._dispatch_cache.clear()
