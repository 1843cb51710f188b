"""A mistake gives an Error that names the input or node, and says what would work."""

import networks
import numpy as np
import pytest
from support import assert_all_close, assert_close, check, integers, model_of, normal, reference, run

import tilewright

CPU = {"target": "cpu"}
IDS, MASK = networks.tokens(2, 5)
MATRIX, WHOLE = normal(3, 4), integers(1, 5, 3, 4)


def _assert_refused(words, function, *arguments, **keywords):
    with pytest.raises(tilewright.Error) as caught:
        function(*arguments, **keywords)
    assert type(caught.value) is tilewright.Error
    for word in words:
        assert word in str(caught.value)


@pytest.fixture(scope="module")
def encoder():
    return tilewright.compile(networks.encoder(layers=1), **CPU)


@pytest.mark.parametrize(
    ("positional", "named", "words"),
    [
        ([], {"ids": IDS, "attention_mask": MASK}, ["no input 'ids'", "input_ids: int64[batch, length]"]),
        ([IDS], {}, ["'attention_mask' is missing"]),
        ([IDS, MASK, MASK], {}, ["3 inputs", "attention_mask: int64"]),
        ([IDS, MASK], {"input_ids": IDS}, ["'input_ids'", "both by position and by name"]),
        ([IDS[0], MASK], {}, ["'input_ids'", "has rank 1", "use rank 2"]),
        ([IDS, MASK.astype(np.float32)], {}, ["'attention_mask'", "float32", "convert it to int64"]),
        ([IDS, MASK[:, :4]], {}, ["'attention_mask'", "size 4 on axis 1", "use 5", "length of input 'input_ids'"]),
        ([[[1.5]], [[1]]], {}, ["'input_ids'", "convert it to int64"]),
        ([[[1, 2], [3]], MASK], {}, ["'input_ids'", "not an array"]),
        ([None, MASK], {}, ["'input_ids'", "int64"]),
        (
            networks.tokens(1, networks.POSITIONS + 1),
            {},
            ["length = 41 (input 'input_ids'); use length <= 40", "'place'"],
        ),
    ],
)
def test_wrong_inputs(encoder, positional, named, words):
    _assert_refused(words, encoder, *positional, **named)


def test_wrong_static_size():
    model = tilewright.compile(model_of(lambda b, x: b.Relu(x), MATRIX), **CPU)
    _assert_refused(["'x0'", "size 5 on axis 1", "use 4"], model, normal(3, 5))


def test_wrong_output_name(encoder):
    _assert_refused(["'logits'", "'hidden', 'pooled'"], encoder(IDS, MASK).__getitem__, "logits")


def test_a_token_out_of_range_fails_only_its_own_call(where):
    proto = networks.encoder(layers=0)
    model = tilewright.compile(proto, **where)
    for token in (networks.VOCABULARY, -networks.VOCABULARY - 1, 2**32, -(2**63)):
        _assert_refused(
            ["'words'", "from 'input_ids' is out of range", "-101 to 100"], model, np.where(MASK, IDS, token), MASK
        )
        assert_all_close(model(IDS, MASK), reference(proto)(IDS, MASK))


def test_an_index_into_an_empty_axis(where):
    _assert_refused(["out of range"], run, where, lambda b, x, at: b.Gather(x, at), normal(0, 3), np.int64([0]))


def test_integer_division_by_zero(where):
    model = tilewright.compile(model_of(lambda b, x, y: b.Div(x, y, name="share"), WHOLE, WHOLE), **where)
    _assert_refused(["'share'", "division by zero"], model, WHOLE, WHOLE - 1)
    assert_close(model(WHOLE * 3, WHOLE)[0], np.full_like(WHOLE, 3))


def test_a_dynamic_size_of_one_broadcasts(where):
    proto = model_of(lambda b, x, y: b.Add(x, y, name="join"), MATRIX, MATRIX, dynamic=True)
    model = check(proto, where, [MATRIX, MATRIX], [MATRIX, normal(1, 4)], [normal(3, 1), MATRIX], [MATRIX, MATRIX])
    _assert_refused(["'join'", "[3, 4] with [2, 4]", "agree or be 1", "input 'x1'"], model, MATRIX, normal(2, 4))


def test_a_shape_at_the_end_of_a_long_chain_is_read_back():
    def function(b, x):
        shape = b.Shape(x)
        for _ in range(1000):
            shape = b.Add(shape, [0, 0])
        return b.Reshape(x, shape)

    assert_close(run(CPU, function, MATRIX, dynamic=True)[0], MATRIX)


def test_unsupported_ops_are_all_listed():
    proto = model_of(lambda b, x: b.Shine(b.Wave(b.Relu(b.Wave(x, name="first")), name="second")), normal(3, 3))
    _assert_refused(["Wave: node 'first' (Wave), node 'second' (Wave)", "Shine"], tilewright.compile, proto, **CPU)


@pytest.mark.parametrize(
    ("x", "function", "words"),
    [
        (MATRIX, lambda b, x: b.Add(x, normal(5)), ["(Add)", "[3, 4] with [5]"]),
        (MATRIX, lambda b, x: b.Add(x, 1), ["(Add)", "float32 and int64", "cast"]),
        (MATRIX, lambda b, x: b.Add(x), ["(Add)", "input 1 is missing"]),
        (MATRIX, lambda b, x: b.Relu("nowhere"), ["(Relu)", "'nowhere'"]),
        (MATRIX, lambda b, x: b.MatMul(x, x), ["(MatMul)", "inner sizes"]),
        (MATRIX, lambda b, x: b.Gemm(x, normal(4)), ["(Gemm)", "ranks 2 and 1", "MatMul"]),
        (MATRIX, lambda b, x: b.Reshape(x, [5, -1]), ["(Reshape)", "element counts"]),
        (MATRIX, lambda b, x: b.Softmax(x, axis=2), ["(Softmax)", "-2 to 1"]),
        (MATRIX, lambda b, x: b.Softmax(x, axis="last"), ["(Softmax)", "'axis'", "must be INT"]),
        (MATRIX, lambda b, x: b.Concat(x, x), ["(Concat)", "'axis' is missing"]),
        (MATRIX, lambda b, x: b.Pad(x, [1] * 4, mode="mirror"), ["(Pad)", "'mirror'", "'constant'"]),
        (MATRIX[None], lambda b, x: b.MaxPool(x, kernel_shape=[2], auto_pad="SAME"), ["(MaxPool)", "'SAME_UPPER'"]),
        (MATRIX, lambda b, x: b.Gelu(x, approximate=b"\xff"), ["(Gelu)", "'none' or 'tanh'"]),
        (MATRIX, lambda b, x: b.Pad(x, [1] * 4, 7), ["(Pad)", "one float32"]),
        (MATRIX, lambda b, x: b.GatherND(x, 0), ["(GatherND)", "rank 0"]),
        (MATRIX, lambda b, x: b.Gather(x, [3]), ["(Gather)", "-3 to 2"]),
        (MATRIX, lambda b, x: b.And(x, x), ["(And)", "cast to bool"]),
        (MATRIX, lambda b, x: b.Range(0.0, np.inf, 1.0), ["(Range)", "finite"]),
        (MATRIX, lambda b, x: b.Range(np.int64([]), 3, 1), ["(Range)", "scalar"]),
        (MATRIX, lambda b, x: [y := b.Neg(x, name="y"), y], ["'y'", "twice", "Identity"]),
        (MATRIX[:0], lambda b, x: b.ArgMax(x), ["(ArgMax)", "empty"]),
        (MATRIX.astype(np.int32), lambda b, x: b.Exp(x), ["(Exp)", "int32", "to float32"]),
        (MATRIX > 0, lambda b, x: b.Add(x, x), ["(Add)", "bool"]),
        (MATRIX > 0, lambda b, x: b.ReduceSum(x), ["(ReduceSum)", "bool"]),
        (WHOLE, lambda b, x: b.Sqrt(x), ["(Sqrt)", "int64", "cast to float32"]),
        (WHOLE, lambda b, x: b.Reciprocal(x), ["(Reciprocal)", "int64", "float32"]),
        (WHOLE[None], lambda b, x: b.AveragePool(x, kernel_shape=[2]), ["(AveragePool)", "int64", "float32"]),
        (-WHOLE[0], lambda b, x: b.ConstantOfShape(x), ["(ConstantOfShape)", "negative size"]),
        (normal(99), lambda b, x: b.Squeeze(x, b.ArgMax(x)), ["(Squeeze)", "constants or small inputs"]),
        (MATRIX.astype(np.complex64), lambda b, x: b.Neg(x), ["'x0'", "complex64", "float32"]),
    ],
)
def test_wrong_nodes(x, function, words):
    _assert_refused(words, run, CPU, function, x)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "sm_20"}, ["'sm_20'", "sm_90a"]),
        ({"device": "tpu"}, ["'tpu'", "sim"]),
        ({"target": "cpu", "device": "cuda"}, ["'cuda'", "use cpu or sim"]),
        ({"precision": "fp4"}, ["'fp4'", "bf16"]),
        ({"sizes": {"rows": 2}}, ["'rows'", "'batch', 'length'"]),
        ({"sizes": {"batch": -1}}, ["'batch'", "0 or more"]),
    ],
)
def test_wrong_options(options, words):
    _assert_refused(words, tilewright.compile, networks.encoder(layers=0), **options)


def test_wrong_sources(tmp_path):
    path, whole = tmp_path / "model.onnx", networks.encoder(layers=0).SerializeToString()
    _assert_refused(["model.onnx", "No such file"], tilewright.compile, path)
    for length in (0, 1, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        _assert_refused(["not a whole ONNX model"], tilewright.compile, path)
    _assert_refused(["bytes", "onnx.ModelProto"], tilewright.compile, whole)
    _assert_refused(["opset 6", "version_converter"], run, CPU, lambda b, x: b.Add(x, x), MATRIX, opset=6)
