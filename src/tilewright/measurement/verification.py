"""Checks of results. Each returns the worst error as a share of what is allowed, or raises an Error that names it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.frontends.miopen.problems import Problem
from tilewright.graph.interpreter import interpret
from tilewright.graph.ir import Graph
from tilewright.measurement.reference import Sample, sample_results

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_TERMS_PER_TRUNCATION = 8
_LEAST_MODEL_TOLERANCE, _MODEL_EPSILONS, _KERNEL_EPSILONS = 1e-4, 8, 4


def verify_problem(
    problem: Problem, inputs: Sequence[Array], outputs: Sequence[Array], narrowed_to: DType | None = None
) -> float:
    """The inputs must have random signs and, if the operands were narrowed, fit the narrower type."""
    logical = {
        name: x.transpose(operand.to_logical) for (name, operand), x in zip(problem.inputs.items(), inputs, strict=True)
    }
    samples, shares = sample_results(problem, logical), []
    for (name, operand), output in zip(problem.outputs.items(), outputs, strict=True):
        _require_finite(name, output)
        sample = samples[name]
        positions = [sample.positions[axis] for axis in operand.order]
        allowed = _allowed_error(sample, problem.dtype, truncates=(narrowed_to or problem.dtype).bytes == 2)
        expected, allowed = sample.moments[0].transpose(operand.order), allowed.transpose(operand.order)
        shares.append(_compare(name, output[np.ix_(*positions)], expected, allowed, positions))
    return max(shares)


def _allowed_error(sample: Sample, dtype: DType, truncates: bool) -> Array:
    """One rounding to the result's type, after a float32 sum in any order.

    With random signs, partial sums are of the order of the terms' norm plus the total. Errors of rounding to nearest
    then grow as the root of the count. Matrix instructions truncate, so theirs grow with the number of steps.
    """
    magnitude, norm = np.abs(sample.moments[0]), np.sqrt(sample.moments[1])
    steps = 2 * math.sqrt(sample.terms) + 2 + (sample.terms / _TERMS_PER_TRUNCATION if truncates else 0)
    summing = _FLOAT32_EPSILON * steps * (norm + magnitude)
    limits = _limits(dtype)
    allowed: Array = summing + float(limits.eps) / 2 * (magnitude + summing) + float(limits.smallest_subnormal)
    return allowed


def _limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]


def _require_finite(name: str, output: Array) -> None:
    """By the bits, as NumPy tests 16-bit floats slowly: those of infinity and NaN are the greatest of their sign."""
    for kind, infinity in (("i", math.inf), ("u", -math.inf)):
        bits = output.view(f"{kind}{output.itemsize}")
        if bits.max() >= np.array(infinity, output.dtype).view(bits.dtype):
            at = np.unravel_index(bits.argmax(), bits.shape)
            raise Error(f"wrong result: {name}{list(map(int, at))} is {output[at]}, which is not finite")


def verify_graph(
    graph: Graph, inputs: Sequence[Array], outputs: Sequence[Array], narrowed_to: DType | None = None
) -> float:
    """Errors pass through many ops, so they are measured against each output's largest value. Integers must match."""
    types = {tensor.dtype for tensor in graph.tensors()} | {narrowed_to or DType.FLOAT32}
    epsilon = max(float(_limits(dtype).eps) for dtype in types if dtype.is_float)
    tolerance, shares = max(_LEAST_MODEL_TOLERANCE, _MODEL_EPSILONS * epsilon), []
    for (name, tensor), output, expected in zip(graph.outputs.items(), outputs, interpret(graph, inputs), strict=True):
        largest = 0.0
        if tensor.dtype.is_float:
            expected = expected.astype(np.float64)
            largest = np.abs(expected).max(where=np.isfinite(expected), initial=0)
        allowed = np.broadcast_to(tolerance * largest, expected.shape)
        shares.append(_compare(name, output, expected, allowed, list(map(np.arange, expected.shape))))
    return max(shares)


def verify_alike(found: Array, expected: Array, places: Array, types: Iterable[DType]) -> float:
    """Two kernels of one dispatch, which sum in different orders and round to `types` on the way."""
    if found.tobytes() == expected.tobytes():  # as most are, and this is far quicker
        return 0
    allowed = np.zeros(expected.shape)
    if DType.of(expected.dtype).is_float:
        expected, epsilon = expected.astype(np.float64), max(float(_limits(x).eps) for x in types if x.is_float)
        magnitudes = np.nan_to_num(np.abs(expected), posinf=0)
        allowed = max(_LEAST_MODEL_TOLERANCE, _KERNEL_EPSILONS * epsilon) * (magnitudes + magnitudes.mean())
    return _compare("element", found, expected, allowed, [places])


def relative_errors(outputs: Sequence[Array], exact: Sequence[Array]) -> tuple[float, float]:
    """By the norm and by the largest value, each for the float output that is worst."""
    errors: list[tuple[Any, ...]] = [(0, 0)]
    for found, expected in zip(outputs, exact, strict=True):
        if DType.of(expected.dtype).is_float:
            is_finite = np.isfinite(expected)
            if not np.isfinite(found[is_finite]).all():
                raise Error("wrong result: it is not finite everywhere that float32's is")
            difference, values = (x[is_finite].astype(np.float64) for x in (found, expected))
            difference -= values
            if values.any():
                errors.append(tuple(np.linalg.norm(difference, x) / np.linalg.norm(values, x) for x in (2, np.inf)))
    return float(max(x for x, _ in errors)), float(max(x for _, x in errors))


def _compare(name: str, found: Array, expected: Array, allowed: Array, positions: Sequence[Array]) -> float:
    found = found.astype(expected.dtype)
    agrees = (found == expected) | (np.isnan(found) & np.isnan(expected))
    with np.errstate(all="ignore"):
        shares = np.abs(np.subtract(found, expected, dtype=np.float64)) / allowed
    shares = np.where(agrees, 0, np.where(np.isnan(shares), math.inf, shares))
    if (worst := float(shares.max(initial=0))) <= 1:
        return worst
    at = np.unravel_index(shares.argmax(), shares.shape)
    raise Error(
        f"wrong result: {name}{[int(along[n]) for along, n in zip(positions, at, strict=True)]} is {found[at]:.7g}, "
        f"not {expected[at]:.7g} within {allowed[at]:.2g}; {np.sum(shares > 1)} of {shares.size} checked differ"
    )
