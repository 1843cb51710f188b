"""Attention and other small PyTorch functions on the GPU, in bfloat16, through `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from benchmarks.tables import machine, markdown, microseconds, row, summary
from tilewright.measurement.gpu_timing import time_functions
from tilewright.torch_backend.backend import compile_module

Function = Callable[..., Any]

_TOLERANCE = 1e-2  # of the difference's norm; both sides round to bfloat16
# Batch, heads, queries, keys, depth, and whether it is causal.
_ATTENTION = (
    (4, 16, 4096, 4096, 128, False),
    (4, 16, 4096, 4096, 128, True),
    (8, 12, 1024, 1024, 64, True),
    (64, 12, 197, 197, 64, False),
    (1, 32, 1, 8192, 128, False),
)
_FUSED: dict[str, tuple[Function, list[tuple[int, ...]]]] = {
    "softmax 8192x4096": (lambda x: x.softmax(-1), [(8192, 4096)]),
    "softmax 1024x131072": (lambda x: x.softmax(-1), [(1024, 131072)]),
    "column sum 1048576x96": (lambda x: x.sum(0), [(1 << 20, 96)]),
    "residual and layer norm 16384x768": (
        lambda x, residual, *affine: functional.layer_norm(x + residual, x.shape[1:], *affine),
        [(16384, 768), (16384, 768), (768,), (768,)],
    ),
    "group norm and SiLU 8x320x64x64": (
        lambda x: functional.silu(functional.group_norm(x.movedim(-1, 1), 32)),
        [(8, 64, 64, 320)],
    ),
    "SwiGLU 2048x2048x5632": (
        lambda x, gate, up: functional.silu(functional.linear(x, gate)) * functional.linear(x, up),
        [(2048, 2048), (5632, 2048), (5632, 2048)],
    ),
    "MLP 200704x96x384": (
        lambda x, up, down: x + functional.linear(functional.gelu(functional.linear(x, up)), down),
        [(200704, 96), (384, 96), (96, 384)],
    ),
}


def _normal(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _ours(function: Function) -> Function:
    torch.compiler.reset()
    return torch.compile(function, backend=compile_module, options={"strict": True}, dynamic=False, fullgraph=True)


def _checked_times(contenders: list[Function], inputs: list[torch.Tensor]) -> list[float]:
    """The first contender must agree with the second."""
    for found, expected in zip(*(tree_leaves(function(*inputs)) for function in contenders[:2]), strict=True):
        if not (found.float() - expected).norm() <= _TOLERANCE * expected.float().norm():
            raise AssertionError("the results differ")
    return time_functions(contenders, inputs)


def _with_backward(function: Function) -> Function:
    return lambda *inputs: torch.autograd.grad(function(*inputs[:-1]), inputs[:-1], inputs[-1])


def attention_table() -> str:
    rows, speedups = [], ([], [])
    for batch, heads, queries, keys, depth, causal in _ATTENTION:

        def attention(*operands: torch.Tensor, causal: bool = causal) -> torch.Tensor:
            return functional.scaled_dot_product_attention(*operands, is_causal=causal)

        cells = [f"b{batch} h{heads} q{queries} kv{keys} d{depth}{' causal' * causal}"]
        for backward, found in enumerate(speedups):
            inputs = [_normal((batch, heads, n, depth)).requires_grad_(bool(backward)) for n in (queries, keys, keys)]
            contenders = [_ours(attention), sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(attention)]
            if backward:
                inputs, contenders = [*inputs, _normal(inputs[0].shape)], list(map(_with_backward, contenders))
            ours, theirs = _checked_times(contenders, inputs)
            found.append(theirs / ours)
            cells += microseconds(ours), microseconds(theirs), f"{found[-1]:.2f}x"
        rows.append(row(*cells))
    header = ["Shape", "Forward", "cuDNN", "Speed-up", "With backward", "cuDNN", "Speed-up"]
    forward, both = map(summary, speedups)
    return f"{markdown(header, rows)}\n\nForward: {forward} With backward: {both} {machine('cuda')}"


def fused_table() -> str:
    rows, speedups = [], []
    inductor = functools.partial(torch.compile, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
    for name, (function, shapes) in _FUSED.items():
        ours, *peers = _checked_times([_ours(function), function, inductor(function)], list(map(_normal, shapes)))
        speedups.append(min(peers) / ours)
        rows.append(row(name, *map(microseconds, (ours, *peers)), f"{speedups[-1]:.2f}x"))
    header = ["Function", "Tilewright", "Eager", "Inductor, max-autotune", "Speed-up"]
    return f"{markdown(header, rows)}\n\n{summary(speedups)} {machine('cuda')}"
