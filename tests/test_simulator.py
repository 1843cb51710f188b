"""The simulator runs a sound kernel, and catches the same kernel once it is broken."""

import dataclasses

import numpy as np
import pytest
from ml_dtypes import bfloat16
from mutation import mutate_kernels
from support import assert_close, model_of, normal

import tilewright
from tilewright.buffers import Space, TensorMap
from tilewright.simulator.memory import SimulationError
from tilewright.thread import ir


class Subject:
    def __init__(self, function, exact, *arrays):
        self.arrays = arrays
        self.expected = exact(*(array.astype(np.float64) for array in arrays)).astype(arrays[0].dtype)
        self.model = tilewright.compile(model_of(function, *arrays), target="sm_90a", device="sim", split="off")
        self.check()

    def check(self):
        assert_close(self.model(*self.arrays)[0], self.expected)

    def assert_caught(self, rule, error, message):
        mutate_kernels(self.model, rule)
        with pytest.raises(error, match=message):
            self.check()


@pytest.fixture
def matmul():
    """Deep enough to go round the ring of operand tiles."""
    left, right = normal(64, 2048, dtype=bfloat16), normal(2048, 64, dtype=bfloat16)
    return Subject(lambda b, x, y: b.MatMul(x, y), np.matmul, left, right)


@pytest.fixture
def long_sum():
    return Subject(lambda b, x: b.ReduceSum(x, [1]), lambda x: x.sum(1, keepdims=True), normal(1, 4099))


@pytest.fixture
def negation():
    return Subject(lambda b, x: b.Neg(x), np.negative, normal(1001))


def _is(operation, name):
    return isinstance(operation, ir.Intrinsic) and operation.name == name


def _dropping(name):
    return lambda operation: None if _is(operation, name) else operation


def test_a_dropped_workgroup_barrier(long_sum):
    long_sum.assert_caught(_dropping("workgroup_barrier"), SimulationError, "race")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("barrier_wait", "race|arrivals"),
        ("barrier_arrive", "deadlock"),
        ("barrier_init", "initialised"),
        ("mma_fence", "race"),
        ("mma_wait", "race|asynchronous"),
    ],
)
def test_dropped_synchronisation_of_a_ring(matmul, name, message):
    matmul.assert_caught(_dropping(name), SimulationError, message)


def test_a_wrong_swizzle_in_a_descriptor(matmul):
    def swap_swizzle(operation):
        if not _is(operation, "mma"):
            return operation
        left, right = operation.attributes["high_words"]
        other = left & (1 << 30) - 1 | (2 if left >> 30 == 1 else 1) << 30
        return dataclasses.replace(operation, attributes={**operation.attributes, "high_words": (other, right)})

    matmul.assert_caught(swap_swizzle, (SimulationError, AssertionError), "race|Not equal")


def test_a_wrong_swizzle_in_a_tensor_map(matmul):
    def unswizzle(operation):
        if not _is(operation, "bulk_load"):
            return operation
        operands = (
            dataclasses.replace(x, swizzle_bytes=0) if isinstance(x, TensorMap) else x for x in operation.operands
        )
        return dataclasses.replace(operation, operands=tuple(operands))

    matmul.assert_caught(unswizzle, (SimulationError, AssertionError), "swizzle|Not equal")


@pytest.mark.parametrize(("kind", "message"), [(ir.Store, "out-of-bounds store"), (ir.Load, "out-of-bounds load")])
def test_an_access_without_its_bounds(negation, kind, message):
    negation.assert_caught(
        lambda x: dataclasses.replace(x, bounds=()) if isinstance(x, kind) else x, SimulationError, message
    )


def test_a_store_beyond_staged_memory(long_sum):
    def shift(operation):
        is_staged = isinstance(operation, ir.Store) and operation.buffer.space is Space.STAGED
        return dataclasses.replace(operation, offset=operation.offset + 100_000) if is_staged else operation

    long_sum.assert_caught(shift, SimulationError, "out-of-bounds")


def test_two_subgroups_storing_to_one_element(negation):
    negation.assert_caught(
        lambda x: dataclasses.replace(x, offset=x.offset % 32) if isinstance(x, ir.Store) else x,
        SimulationError,
        "race",
    )


def test_a_result_that_is_never_stored_is_poison(negation):
    mutate_kernels(negation.model, lambda x: None if isinstance(x, ir.Store) else x)
    assert np.isnan(negation.model(*negation.arrays)[0]).all()
