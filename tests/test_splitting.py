import numpy as np
import onnx
import pytest
from driver_lines import check_convolution, check_product
from onnx import helper
from support import check, model_of, normal

import tilewright
from tilewright.runtime.binding import Binding
from tilewright.runtime.overlap import plan_overlap

SETTINGS = ["auto", "off", 2, 7, 64, "high-parallelism", "low-parallelism"]


def one_node(op, shape, dtype=onnx.TensorProto.FLOAT, **attributes):
    node = helper.make_node(op, ["x"], ["y"], **attributes)
    signature = [helper.make_tensor_value_info("x", dtype, shape)], [helper.make_empty_tensor_value_info("y")]
    return helper.make_model(helper.make_graph([node], "g", *signature), opset_imports=[helper.make_opsetid("", 12)])


@pytest.mark.parametrize("split", SETTINGS)
def test_a_prime_depth_under_every_setting(split, where):
    model = check_product(24, 40, 3001, split=split, beta=1, **where)
    if isinstance(split, int):
        unsplit = tilewright.compile("gemmbfp16 -m 24 -n 40 -k 3001 -v 1 -B 1 -C 0", split="off", **where)
        assert len(model.program.launches) == len(unsplit.program.launches) + 1


@pytest.mark.parametrize("split", SETTINGS)
def test_a_weight_gradient_under_every_setting(split, where):
    check_convolution(4, 16, 24, [(19, 3, 1, 1, 1), (27, 3, 1, 1, 1)], directions=4, split=split, **where)


@pytest.mark.parametrize("split", ["auto", 5])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("op", "exact"), [("ReduceSum", np.sum), ("ReduceMax", np.max), ("ArgMax", np.argmax)])
def test_outer_and_inner_reductions_of_a_dynamic_length(op, exact, axis, split, where):
    shape = ["length", 6] if axis == 0 else [6, "length"]
    attributes = {"axis": axis} if op == "ArgMax" else {"axes": [axis]}
    model = tilewright.compile(one_node(op, shape, keepdims=0, **attributes), split=split, **where)
    for length in (1, 3, 1009):  # fewer elements than shares, and a prime
        x = np.random.default_rng(length).integers(-9, 9, (length, 6) if axis == 0 else (6, length)).astype(np.float32)
        np.testing.assert_array_equal(model(x)[0], exact(x, axis))


def launch_counts(source, **options):
    binding = Binding(tilewright.compile(source, target="sm_90a", device="sim", **options).program, ())
    return [binding(launch.kernel.workgroup_count) for launch in binding.launches]


@pytest.mark.parametrize(
    "source",
    [
        "gemmbfp16 -m 64 -n 96 -k 100003 -u 1 -C 0",
        "convbfp16 -n 9 -c 40 -H 101 -W 67 -k 24 -F 4 -I NHWC -f NHWC -O NHWC",
        one_node("ReduceSum", [500009, 24], axes=[0]),
        one_node("ReduceSum", [3, 4000037], axes=[1]),
        one_node("ArgMax", [3, 4000037], axis=1),
    ],
    ids=["product", "weight gradient", "outer", "inner", "argmax"],
)
def test_auto_fills_the_chip_where_no_split_leaves_it_idle(source):
    assert max(launch_counts(source, split="off")) < 30
    assert max(launch_counts(source)) >= 100


def test_auto_does_not_split_what_fills_the_chip_already():
    assert launch_counts("gemmbfp16 -m 4096 -n 4096 -k 4096") == [132]


def test_partial_sums_stay_in_float32(where):
    """Each share sums to 257 or so, which bfloat16 cannot hold, and they cancel but for 1."""
    model = tilewright.compile("gemmbfp16 -m 8 -n 8 -k 1024 -v 1 -C 0", split=2, **where)
    left = np.zeros((8, 1024), np.float32)
    left[:, [0, 1, 1023]] = 256, 1, -256  # the first and the last step fall to different shares
    dtype = model.inputs[0].dtype.numpy
    np.testing.assert_array_equal(model(left.astype(dtype), np.ones((8, 1024), dtype))[0].astype(np.float32), 1)


def test_only_launches_that_share_nothing_overlap():
    line = "convbfp16 -n 2 -c 64 -k 64 -H 16 -W 16 -u 2 -v 2 -p 1 -q 1 -F 2 -I NHWC -f NHWC -O NHWC"
    phases = Binding(tilewright.compile(line, target="sm_90a", device="sim", split="off").program, ())
    assert [x.is_independent for x in plan_overlap(phases)] == [False, True, True, True]
    # Two aligned copies, the partial sums of their product, and the sum of those.
    product = tilewright.compile("gemmbfp16 -m 99 -n 77 -k 1001 -v 1 -C 0", target="sm_90a", device="sim", split=3)
    assert [x.is_independent for x in plan_overlap(Binding(product.program, ()))] == [
        False,
        False,
        False,
    ]  # both copies are one launch


def test_a_norm_after_a_split_product_adds_the_shares_itself(gpu):
    def function(b, x):
        return b.LayerNormalization(b.MatMul(x, b.weight(512, 96)), b.weight(96))

    x = normal(40, 512)
    model = check(model_of(function, x), gpu, [x], split=3)
    assert len(model.program.launches) == 2


def test_a_launch_fetches_the_next_ones_weights_and_nothing_past_their_end():
    proto = model_of(lambda b, x: b.MatMul(b.Softmax(x), b.weight(300, 301)), normal(70, 300))
    program = tilewright.compile(proto, target="sm_90a", device="sim", split="off").program
    first, *_, last = plan_overlap(Binding(program, ()))
    fetched = first.share_bytes * program.launches[0].kernel.workgroup_count.constant
    assert (first.fetched, last.fetched) == (2, None)
    assert 0.9 * program.constants[0].nbytes < fetched <= program.constants[0].nbytes
