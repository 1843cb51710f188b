"""Other libraries' ways to the same results. A peer takes a model's inputs, and returns its outputs in order."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.frontends.miopen.problems import Convolution, Direction, MatrixProduct, Operand, Problem
from tilewright.runtime import arrays
from tilewright.runtime.pool import thread_count

LIBRARIES = "torch", "onnxruntime"

Peer: TypeAlias = Callable[..., Sequence[Any]]
_Tensors: TypeAlias = dict[str, Any]  # logical, by name


def load_library(name: str, device: str) -> Any:
    if name not in LIBRARIES:
        raise Error(f"cannot compare against {name!r}; use {' or '.join(LIBRARIES)}")
    if name == "onnxruntime" and device != "cpu":
        raise Error("onnxruntime is compared on the CPU only; use the target cpu")
    try:
        library = importlib.import_module(name)
    except ImportError as error:
        raise Error(f"cannot import {name} ({error}); install it with `pip install {name}`") from None
    if name == "torch" and device == "cuda" and not library.cuda.is_available():
        raise Error("this build of torch cannot use the GPU; install one with CUDA, or use the target cpu")
    return library


def to_torch(array: Array) -> Any:
    """Without a copy. By way of bytes, as PyTorch does not know NumPy's bfloat16."""
    import torch

    data = torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def onnxruntime_peers(
    model: onnx.ModelProto | str | os.PathLike[str], names: Sequence[str], device: str
) -> dict[str, Peer]:
    runtime = load_library("onnxruntime", device)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return {"onnxruntime": lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))}


def torch_peers(problem: Problem, device: str) -> dict[str, Peer]:
    """The results are in whatever layout the library chose, seen through a view: no copy is charged to it."""
    torch = load_library("torch", device)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, 0  # try every algorithm
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False  # float32 is float32 for both
    if device == "cpu":
        torch.set_num_threads(thread_count())

    def unread(operand: Operand) -> Any:
        dtype = getattr(torch, str(problem.dtype))
        return torch.empty(operand.stored_shape, dtype=dtype, device=device).permute(operand.to_logical)

    def call(way: Callable[[_Tensors], _Tensors], *inputs: Any) -> list[Any]:
        tensors = (x if arrays.is_torch(x) else to_torch(x) for x in inputs)
        given = zip(problem.inputs.items(), tensors, strict=True)
        results = way({name: x.permute(operand.to_logical) for (name, operand), x in given})
        return [results[name].permute(operand.order) for name, operand in problem.outputs.items()]

    convolving, multiplying = ("cudnn", "cublas") if device == "cuda" else ("torch-conv", "torch-matmul")
    ways: dict[str, Callable[[_Tensors], _Tensors]]
    if isinstance(problem, MatrixProduct):
        addend = unread(Operand((1, 1), (0, 1)))
        ways = {multiplying: lambda tensors: _multiply(torch, problem, {"c": addend} | tensors)}
    else:
        # The gradients take both forward operands, if only for their shapes and layouts.
        operands = {"input": problem.input, "weight": problem.weight}
        shapes = {name: unread(operand) for name, operand in operands.items() if name not in problem.inputs}
        ways = {convolving: lambda tensors: _convolve(torch, problem, shapes | tensors)}
        if _is_plain_product(problem):
            ways[multiplying] = functools.partial(_convolve_by_products, problem)
    return {name: functools.partial(call, way) for name, way in ways.items()}


def _multiply(torch: Any, problem: MatrixProduct, tensors: _Tensors) -> _Tensors:
    a, b, c = (tensors[name] for name in "abc")
    if problem.column_major:
        a, b, c = b.mT, a.mT, c.mT
    if problem.alpha == 1 and not problem.beta:
        result = a @ b
    else:
        result = (torch.addmm if problem.batch == 1 else torch.baddbmm)(c, a, b, beta=problem.beta, alpha=problem.alpha)
    return {"output": result.mT if problem.column_major else result}


def _convolve(torch: Any, problem: Convolution, tensors: _Tensors) -> _Tensors:
    axes, operands = problem.axes, (tensors["input"], tensors["weight"])
    settings = (
        [axis.stride for axis in axes],
        [axis.padding for axis in axes],
        [axis.dilation for axis in axes],
        problem.transposed,
        [axis.output_padding for axis in axes],
        problem.groups,
    )
    results = {}
    if Direction.FORWARD in problem.directions:
        results["output"] = torch.ops.aten.convolution(*operands, tensors.get("bias"), *settings)
    if "output_gradient" in tensors:
        names = "input_gradient", "weight_gradient", "bias_gradient"
        bias_shape, wanted = problem.bias.shape if problem.has_bias else None, [x in problem.outputs for x in names]
        gradients = torch.ops.aten.convolution_backward(
            tensors["output_gradient"], *operands, bias_shape, *settings, wanted
        )
        results |= zip(names, gradients, strict=True)
    return results


def _is_plain_product(problem: Convolution) -> bool:
    channels_last = (0, *range(2, len(problem.axes) + 2), 1)
    return (
        all((axis.taps, axis.stride, axis.padding) == (1, 1, 0) for axis in problem.axes)
        and problem.input_order == problem.output_order == channels_last
        and not (problem.groups > 1 or problem.transposed or problem.has_bias)
    )


def _convolve_by_products(problem: Convolution, tensors: _Tensors) -> _Tensors:
    matrices = {name: x.movedim(1, -1).flatten(0, -2) for name, x in tensors.items()}
    results = {}
    if Direction.FORWARD in problem.directions:
        results["output"] = matrices["input"] @ matrices["weight"].T
    if Direction.INPUT in problem.directions:
        results["input_gradient"] = matrices["output_gradient"] @ matrices["weight"]
    if Direction.WEIGHT in problem.directions:
        results["weight_gradient"] = matrices["output_gradient"].T @ matrices["input"]
    shapes = {name: problem.outputs[name].shape for name in results}
    return {
        name: results[name].view(n, *space, channels).movedim(-1, 1) for name, (n, channels, *space) in shapes.items()
    }
