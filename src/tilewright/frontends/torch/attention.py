"""Keeps `scaled_dot_product_attention` whole, as one operator for each direction on every device.

PyTorch would pick among five kernels with statistics of their own, or else write the scores out.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor as TorchTensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright.frontends.torch.call import translates
from tilewright.frontends.torch.library import define
from tilewright.frontends.torch.metadata import inverse_order, storage_order
from tilewright.frontends.torch.seeds import new_seed
from tilewright.graph.interpreter import interpret
from tilewright.graph.ir import Constant, Graph, Tensor
from tilewright.graph.ops.attention import Attention, Dropout, Statistics
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import ZERO
from tilewright.runtime import arrays

_PYTORCH = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float dropout, bool causal, float scale"
)


def _attention_of(arguments: Sequence[Any]) -> Attention:
    query, key, value, mask, seed, probability, causal, scale = arguments[:8]
    dropout = Dropout(probability, seed) if probability else None
    return Attention(query, key, value, scale, mask, ZERO if causal else None, dropout)


def _forward(arguments: Sequence[Any]) -> Sequence[Tensor]:
    result, statistics = _attention_of(arguments).forward()
    return result, *statistics


def _backward(arguments: Sequence[Any]) -> Sequence[Tensor]:
    gradient, result, *statistics = arguments[8:]
    return _attention_of(arguments).backward(gradient, result, Statistics(*statistics))


def _define(schema: str, meaning: Callable[[Sequence[Any]], Sequence[Tensor]], fake: Callable[..., Any]) -> Any:
    def uncompiled(*arguments: Any) -> tuple[TorchTensor, ...]:
        """The other direction may be compiled, so the statistics and the dropped weights must be the kernel's."""
        constants = [Constant(arrays.to_host(x.detach().cpu())) if torch.is_tensor(x) else x for x in arguments]
        with collect_assumptions():
            results = interpret(Graph((), {str(n): x for n, x in enumerate(meaning(constants))}), [])
        return tuple(x.copy_(torch.tensor(y.astype("float32"))) for x, y in zip(fake(*arguments), results, strict=True))

    operator = define(schema, uncompiled, fake)
    translates(operator.name())(lambda call: meaning([call[x.name] for x in operator._schema.arguments]))
    return operator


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
    *gradients, of_scores = _BACKWARD(*operands, *context.settings, gradient, *results)
    mask = operands[3]
    of_mask = of_scores.sum_to_size(mask.shape).to(mask.dtype) if context.needs_input_grad[3] else None
    return *gradients, of_mask, None, None, None, None


_FORWARD = _define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _forward, _fake_forward)
_BACKWARD = _define(
    f"attention_backward({_ARGUMENTS}, Tensor gradient, Tensor result, Tensor peak, Tensor log_total)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save)


def as_our_attention(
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
    is_ours = not query.device.index  # any other device is left to PyTorch
    if not is_ours or query.dtype == torch.float64 or not query.shape[-1]:
        settings = attn_mask, dropout_p, is_causal
        with sdpa_kernel(SDPBackend.MATH) if is_ours else contextlib.nullcontext():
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
    result = _FORWARD(*operands, attn_mask, seed, float(dropout_p), is_causal, scale)[0]
    return result[0] if rank == 2 else result


@contextlib.contextmanager
def whole_attention() -> Iterator[None]:
    """While PyTorch traces. Only tracing consults these kernels, so eager calls are not affected."""
    kernels = dict(_PYTORCH.py_kernels)
    _PYTORCH.py_kernels[_COMPOSITE] = as_our_attention
    _PYTORCH._dispatch_cache.clear()
    try:
        yield
    finally:
        _PYTORCH.py_kernels.clear()
        _PYTORCH.py_kernels.update(kernels)
        _PYTORCH._dispatch_cache.clear()
