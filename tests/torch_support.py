"""Calling a function through the backend and in eager mode, and comparing all that a caller could see."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tilewright import api
from tilewright.runtime.cpu import CpuExecutable
from tilewright.runtime.gpu import GpuExecutable
from tilewright.torch_backend.backend import compile_module

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    """A fresh Dynamo that knows the backend even if the project is not installed, and a float32 reference."""
    if "tilewright" not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(compile_module, name="tilewright")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.set_num_threads(1)  # its threads spin, which starves the other test processes
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def programs(monkeypatch):
    """The programs that the test has compiled so far."""
    compiled, compile_graph = [], api.compile_graph
    monkeypatch.setattr(api, "compile_graph", lambda *x: compiled.append(compile_graph(*x)) or compiled[-1])
    return compiled


@pytest.fixture
def addresses(monkeypatch):
    """For each run so far, the addresses of its inputs, its outputs and its constants."""
    runs, executable = [], GpuExecutable if DEVICE == "cuda" else CpuExecutable
    run_at = executable.run_at
    monkeypatch.setattr(executable, "run_at", lambda *x: runs.append(x[2]) or run_at(*x))
    return runs


def normal(*shape, grad=False, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)


def integers(low, high, *shape):
    return torch.randint(low, high, shape).to(DEVICE)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def strict(function, dynamic=None, **options):
    options = {"strict": True, **options}
    return torch.compile(function, backend="tilewright", fullgraph=True, dynamic=dynamic, options=options)


def assert_close(actual, expected, tolerance=None):
    """Relative to each value, plus the same fraction of the largest one, which is what a sum that cancels needs."""
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        relative = TOLERANCES.get(want.dtype, 0) if tolerance is None else tolerance
        largest = want.detach().double().nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
        torch.testing.assert_close(got, want, rtol=relative, atol=relative * largest, equal_nan=True)


def _observe(function, arguments):
    results = tree_leaves(function(*arguments))
    leaves = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    differentiable = [x for x in results if x.requires_grad]
    if not differentiable:
        return results, []
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator).to(x) for x in differentiable]
    return results, torch.autograd.grad(differentiable, leaves, seeds)


def check(function, *arguments, compiled=None, tolerance=None):
    """Results and gradients, for a function that leaves its arguments alone. Returns both sets of results."""
    compiled = strict(function) if compiled is None else compiled
    actual, expected = (_observe(f, arguments) for f in (compiled, function))
    assert_close(actual, expected, tolerance)
    return actual[0], expected[0]
