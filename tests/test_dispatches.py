"""What gets a kernel, what gets memory, and how many workgroups run."""

import networks
import numpy as np
import pytest
from support import Builder, check, integers, model_of, normal

import tilewright
from tilewright.runtime.binding import Binding

ROWS, IMAGE = normal(24, 32), normal(1, 16, 6, 6)


def _checked(where, function, x, **options):
    """The program, with no reduction split, so that each dispatch is one launch."""
    return check(model_of(function, x), where, [x], split="off", **options).program


def _launches(where, proto, **sizes):
    return len(tilewright.compile(proto, **where, split="off", sizes=sizes).program.launches)


FUSED = {
    "elementwise chain": (ROWS, lambda b, x: b.Mul(b.Sigmoid(y := b.Add(x, normal(32))), b.Tanh(y))),
    "views": (ROWS, lambda b, x: b.Exp(b.Slice(b.Transpose(b.Reshape(b.Neg(x), [4, 6, 32])), [1], [9], [0]))),
    "epilogue": (ROWS, lambda b, x: b.Add(b.Gelu(networks.linear(b, x, 32, 32)), x)),
    "transposed result": (ROWS, lambda b, x: b.Transpose(b.Reshape(networks.linear(b, x, 32, 32), [24, 2, 16]))),
    "prologue": (ROWS, lambda b, x: b.MatMul(b.Relu(x), normal(32, 16))),
    "layer norm": (ROWS, lambda b, x: networks.spelled_out_layer_norm(b, b.Add(x, normal(24, 32)), 32)),
    "embedding": (
        integers(0, 9, 24),
        lambda b, x: b.LayerNormalization(b.Gather(normal(9, 32), x), normal(32)),
    ),
    "softmax": (ROWS, lambda b, x: b.Softmax(b.Add(b.Mul(x, 0.5), normal(32)))),
    "log softmax": (ROWS, lambda b, x: b.LogSoftmax(b.Mul(x, 0.5))),
    "reduction": (ROWS, lambda b, x: b.Sqrt(b.ReduceSum(b.Mul(x, x), [1]))),
    "position": (ROWS, lambda b, x: b.ArgMax(b.Abs(x), axis=1, keepdims=0)),
}


@pytest.mark.parametrize("name", FUSED)
def test_it_fuses_into_one_launch(where, name):
    x, function = FUSED[name]
    assert len(_checked(where, function, x).launches) == 1


def test_padding_and_batch_norm_cost_a_convolution_no_launch(where):
    """A target may spend one on laying the image out."""

    def block(b, x):
        padded = b.Conv(b.Pad(x, [1, 1, 1, 1], "", [2, 3]), normal(16, 16, 3, 3))
        return b.Relu(b.Add(b.BatchNormalization(padded, *np.abs(normal(4, 16))), x))

    bare = _launches(where, model_of(lambda b, x: b.Conv(x, normal(16, 16, 3, 3), pads=[1] * 4), IMAGE))
    assert len(_checked(where, block, IMAGE).launches) == bare <= 2


def test_an_encoder_layer_launches_its_contractions_and_normalisations_alone(where):
    one, two = (_launches(where, networks.encoder(layers), batch=1, length=8) for layers in (1, 2))
    contractions, normalisations, shared_mask = 8, 3, 1
    assert two - one <= contractions + normalisations + shared_mask


def test_a_residual_network_launches_its_contractions_and_pools_alone(where):
    contractions, pools, image_layout = 13, 2, 1
    assert _launches(where, networks.residual_network(), batch=1) <= contractions + pools + image_layout


def test_each_launch_is_named_after_its_node(where):
    program = _checked(where, lambda b, x: b.Softmax(x, axis=0, name="odds"), normal(70_000, 1), tolerance=1e-4)
    assert [launch.name for launch in program.launches] == ["odds"] * len(program.launches) != ["odds"]


def test_a_long_position_search_is_spread_over_workgroups(gpu):
    model = tilewright.compile(model_of(lambda b, x: b.ArgMax(x), np.zeros(1 << 22, np.float32)), **gpu)
    assert sum(launch.kernel.workgroup_count.constant > 1 for launch in model.program.launches) == 2


def test_a_value_with_many_users_is_not_inlined_twice(where):
    def doubling(b, x):
        for _ in range(100):
            x = b.Mul(b.Add(x, x), 0.5)
        return x

    assert len(_checked(where, doubling, ROWS).launches) <= 4


def test_constants_fold(where):
    def function(b, x):
        return b.Mul(x, b.Softmax(b.MatMul(b.Exp(normal(24, 5)), b.Transpose(normal(32, 5)))))

    program = _checked(where, function, ROWS)
    assert (len(program.launches), [constant.size for constant in program.constants]) == (1, [ROWS.size])


def test_a_large_broadcast_constant_is_not_stored(where):
    x = normal(300, 32)
    program = _checked(where, lambda b, x: b.Add(x, b.Expand(normal(32), [300, 32])), x)
    assert [constant.size for constant in program.constants] == [32]


def test_shape_arithmetic_needs_no_kernel(where):
    def function(b, x):
        return b.Reshape(b.Neg(x), b.Concat(b.Mul(b.Shape(x, end=1), [2]), [-1], axis=0))

    assert len(_workgroups(check(model_of(function, ROWS, dynamic=True), where, [ROWS]), *ROWS.shape)) == 1


def test_buffers_are_reused_but_never_while_they_are_live(where):
    def chain(b, x):
        first = x = b.Softmax(x)
        for step in range(10):
            x = b.Softmax(b.Mul(x, 20.0), axis=step % 2)
        return b.Add(x, b.Transpose(first))

    program = _checked(where, chain, normal(16, 16), tolerance=1e-4)
    assert len(program.launches) >= 10
    assert len(program.slot_bytes) <= 4


def _workgroups(model, *sizes):
    binding = Binding(model.program, sizes)
    assert binding.applies
    return [binding(launch.kernel.workgroup_count) for launch in binding.launches]


def test_workgroup_counts_follow_the_sizes(where):
    model = tilewright.compile(model_of(lambda b, x: b.Softmax(x), ROWS, dynamic=True), **where)
    assert _workgroups(model, 0, 64) == []
    assert _workgroups(model, 1, 64) == [1]
    assert 1 < _workgroups(model, 10_000, 64)[0] < _workgroups(model, 100_000, 64)[0]
    assert _workgroups(model, 30_000_000, 64)[0] > 65535


def test_a_batch_beyond_the_limit_of_a_grid_axis(where):
    """So much would take the simulator minutes, so it gets a small batch from the same compile."""
    b = Builder()
    proto = b.model(b.MatMul(b.input("x", ["batch", 2, 3]), b.input("y", ["batch", 3, 2])))
    batch = 7 if where.get("device") == "sim" else 70_001
    model = check(proto, where, [normal(batch, 2, 3), normal(batch, 3, 2)])
    assert Binding(model.program, (70_001,)).applies


def test_more_than_65535_workgroups(gpu):
    """The simulator gets only the start of the input."""
    x = np.resize(np.arange(101, dtype=np.int8), 150_000_001)
    model = tilewright.compile(model_of(lambda b, x: b.Neg(x), x, dynamic=True), **gpu)
    assert _workgroups(model, x.size)[0] > 65535
    x = x[:5000] if model.device == "sim" else x
    assert np.array_equal(model(x)[0], -x)


def test_small_branches_share_their_launches(gpu):
    def function(b, x, y):
        return b.Softmax(b.ReduceSum(x, [1], keepdims=0)), b.Softmax(b.ReduceMax(y, [0], keepdims=0))

    arrays = normal(300, 40), normal(9, 70)
    assert len(check(model_of(function, *arrays), gpu, arrays).program.launches) <= 2


def test_a_norm_before_products_with_one_vector_costs_no_launch(gpu):
    def function(b, x, scale, gate, up):
        normed = b.Mul(b.Div(x, b.Sqrt(b.ReduceMean(b.Mul(x, x), [1]))), scale)
        return b.Mul(b.Sigmoid(b.Gemm(normed, gate, transB=1)), b.Gemm(normed, up, transB=1))

    arrays = normal(1, 200), normal(200), normal(90, 200), normal(90, 200, seed=1)
    assert len(check(model_of(function, *arrays), gpu, arrays).program.launches) == 1


@pytest.mark.parametrize("op", ["Tanh", "Neg"])
def test_a_long_elementwise_chain_needs_no_deep_stack(where, op):
    def chain(b, x):
        for _ in range(200):
            x = b.node(op, b.Abs(x))
        return x

    _checked(where, chain, normal(8))
