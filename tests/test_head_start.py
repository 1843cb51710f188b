"""What a Hopper kernel may do before it waits for the kernel before it. The simulator runs kernels apart."""

import itertools

import pytest
from support import model_of, normal

import tilewright
from tilewright.buffers import Space
from tilewright.runtime.binding import Binding
from tilewright.runtime.overlap import plan_overlap
from tilewright.targets import SM_90A
from tilewright.thread import ir


def encoder_layer(b, x):
    queries, keys, values = (b.MatMul(x, b.weight(768, 64)) for _ in range(3))
    attended = b.MatMul(b.Softmax(b.MatMul(queries, b.Transpose(keys))), values)
    x = b.LayerNormalization(b.Add(x, b.MatMul(attended, b.weight(64, 768))), b.weight(768))
    hidden = b.Relu(b.MatMul(x, b.weight(768, 3072)))
    return b.LayerNormalization(b.Add(x, b.MatMul(hidden, b.weight(3072, 768))), b.weight(768))


@pytest.fixture(scope="module", params=[128, 4096])
def program(request):
    proto = model_of(encoder_layer, normal(request.param, 768))
    return tilewright.compile(proto, target="sm_90a", device="sim", precision="bf16").program


def is_call(operation, *names):
    return isinstance(operation, ir.Intrinsic) and operation.name in names


def before_the_wait(block):
    """The operations that some path reaches first. Returns whether every path then waits."""
    for operation in block:
        if isinstance(operation, ir.If):
            if len(operation.body) == 1 and is_call(operation.body[0], "await_dependencies"):
                return True  # it is skipped only once it has been done, or by an independent launch
            waits = [(yield from before_the_wait(operation.body)), (yield from before_the_wait(operation.otherwise))]
            if all(waits):
                return True
        elif isinstance(operation, ir.For):
            if (yield from before_the_wait(operation.body)):
                return True
        else:
            yield operation
    return False


def test_nothing_that_a_kernel_writes_is_touched_before_the_wait(program):
    written, early_copies = set().union(*(launch.written for launch in program.launches)), 0
    for launch in program.launches:
        kernel = launch.kernel.code
        changing = {x for x, position in zip(kernel.parameters, launch.arguments, strict=True) if position in written}
        for operation in before_the_wait(kernel.body):
            assert not is_call(operation, "start_dependents", "bulk_store")
            if is_call(operation, "bulk_load"):
                early_copies += 1
                assert operation.operands[0].buffer not in changing
            elif isinstance(operation, ir.Load | ir.Store) and operation.buffer.space is Space.GLOBAL:
                assert operation.buffer not in changing
    assert early_copies >= 4


def test_two_small_products_in_a_row_fit_on_one_unit(program):
    launches = [x for x in program.launches if any(size.offset == 2 * 768 * 3072 for _, size in x.streamed)]
    (first, second), rows = (launch.kernel for launch in launches), program.inputs[0].shape[0].offset
    assert (first.staged_bytes + second.staged_bytes < SM_90A.staging_bytes) == (rows == 128)


@pytest.mark.parametrize("program", [128], indirect=True)
def test_weights_are_fetched_before_their_kernel_starts_on_them(program):
    plan = plan_overlap(Binding(program, ()))
    distances = [
        later - earlier
        for (earlier, overlap), (later, launch) in itertools.product(enumerate(plan), enumerate(program.launches))
        if overlap.fetched in launch.arguments and overlap.share_bytes > 1 << 15
    ]
    assert len(distances) == 2
    assert min(distances) >= 2
