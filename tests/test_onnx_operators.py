"""The rarer ONNX ops against ONNX Runtime, with dynamic sizes. ONNX's own node tests have only static ones."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import Builder, check, integers, normal

import tilewright

MATRIX, CUBE, IMAGE = normal(7, 13), normal(5, 3, 13), normal(2, 4, 9, 7)
BYTES, SIGNED = integers(0, 256, 5, 300, dtype=np.uint8), integers(-64, 64, 300, 7, dtype=np.int8)
HIDDEN, KEYS, PAST = normal(2, 5, 32), normal(2, 6, 32), normal(2, 2, 3, 16)
TABLES = np.cos(normal(20, 8)), np.sin(normal(20, 8))
EXTENSIONS = "com.microsoft"


def fused(b, op, *operands, **attributes):
    return b.node(op, *operands, domain=EXTENSIONS, **attributes)


def each(names, **attributes):
    return lambda b, *x: [b.node(name, *x, **attributes) for name in names.split()]


def resizes(modes, transforms, **attributes):
    def function(b, x):
        targets = [[np.float32([1, 1, 2, 3])], ["", np.int64([2, 4, 4, 17])]]
        return [
            b.Resize(x, "", *target, mode=mode, coordinate_transformation_mode=transform, **attributes)
            for mode, transform, target in itertools.product(modes.split(), transforms.split(), targets)
        ]

    return function


def recurrent(op, gates, *more, outputs=2, **attributes):
    def function(b, x, lengths):
        weights = [b.weight(2, gates * 6, 13, scale=0.3), b.weight(2, gates * 6, 6), b.weight(2, gates * 12)]
        rest = lengths, normal(2, 3, 6), *more
        return b.node(op, x, *weights, *rest, outputs=outputs, direction="bidirectional", hidden_size=6, **attributes)

    return function, [CUBE, np.int32([5, 2, 4])], [0]


def grouped_query(*lasts, total, **attributes):
    def function(b, query, past):
        key, value = b.Slice(query, [0], [32], [2]), b.Slice(query, [32], [64], [2])
        operands = query, key, value, past, b.Neg(past), np.int32(lasts), np.int32(total), *TABLES
        return fused(b, "GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes)

    return function


def four_bits(b, x):
    words, scales = integers(0, 256, 7, 2, 16, dtype=np.uint8), normal(14)
    zeros = integers(0, 256, 7, dtype=np.uint8)
    layout = {"K": 40, "N": 7, "bits": 4, "block_size": 32}
    return [fused(b, "MatMulNBits", x, words, scales, *rest, **layout) for rest in ([], [zeros, "", normal(7)])]


# Each has a function of the builder and the inputs, the inputs, and the axes of the first that are dynamic.
CASES = {
    "trigonometry": (each("Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Atanh"), [np.tanh(MATRIX)], [0, 1]),
    "activations": (each("Elu Selu Celu LeakyRelu HardSigmoid HardSwish Softplus Softsign Mish Sign"), [MATRIX], [0]),
    "remainders": (lambda b, x: [b.Mod(x, -3), b.Mod(x, 4, fmod=1)], [integers(-9, 9, 7, 5)], [0, 1]),
    "pads": (
        lambda b, x: [b.Pad(x, [2, 0, 3, 6], mode=mode) for mode in ("edge", "reflect", "wrap")],
        [MATRIX],
        [0, 1],
    ),
    "tile and triangles": (lambda b, x: [b.Tile(x, [2, 3]), b.Trilu(x, -1), b.EyeLike(x, k=1)], [MATRIX], [0, 1]),
    "blocks": (
        lambda b, x: [y := b.DepthToSpace(x, blocksize=2, mode="CRD"), b.SpaceToDepth(y, blocksize=2)],
        [IMAGE],
        [0, 2, 3],
    ),
    "norms": (each("ReduceL1 ReduceL2 ReduceLogSumExp ReduceSumSquare LpNormalization Hardmax"), [CUBE], [0, 2]),
    "image norms": (
        lambda b, x: [b.InstanceNormalization(x, normal(4), normal(4, seed=1)), b.LRN(x, size=3, alpha=0.5)],
        [IMAGE],
        [0, 2, 3],
    ),
    "scans": (lambda b, x: [b.CumSum(x, 1), b.CumSum(x, 0, exclusive=1, reverse=1)], [MATRIX], [0, 1]),
    "top": (lambda b, x, k: b.TopK(x, k, outputs=2, largest=0), [MATRIX.round(), np.int64([4])], [0]),
    "nonzero": (
        lambda b, x: [b.NonZero(x), b.Compress(x, b.Cast(b.ReduceMin(x, [0, 1], keepdims=0), to=9), axis=2)],
        [(CUBE > -1.5).astype(np.float32)],
        [0, 2],
    ),
    "unique": (lambda b, x: b.Unique(x, sorted=0, outputs=4), [integers(0, 9, 4, 6)], []),
    "range of data": (lambda b, x: b.Range(2, b.Gather(b.CumSum(x, 0), -1), 3), [integers(1, 9, 6)], []),
    "scatters": (
        lambda b, x, at: [b.ScatterElements(x, at, b.GatherElements(x, at), reduction="add"), b.OneHot(at, 7, [2, 5])],
        [MATRIX, integers(-7, 7, 4, 13)],
        [0],
    ),
    "einsum": (
        lambda b, x: [b.Einsum(x, x, x, equation="...ij,...kj,...kl->l...i"), b.Einsum(x, equation="ijk->j")],
        [CUBE],
        [0, 2],
    ),
    "determinant": (lambda b, x: b.Det(x), [normal(3, 5, 5)], [0]),
    "transposed convolution": (
        lambda b, x: [
            b.ConvTranspose(x, normal(4, 3, 4, 3), normal(6), group=2, strides=[2, 3], pads=[1, 0, 2, 1]),
            b.ConvTranspose(x, normal(4, 1, 3, 3), strides=[2, 2], output_padding=[1, 0], dilations=[2, 1]),
        ],
        [IMAGE],
        [0, 2],
    ),
    "pool places": (lambda b, x: b.MaxPool(x, kernel_shape=[2, 3], storage_order=1, outputs=2), [IMAGE], [0, 2, 3]),
    "nearest": (resizes("nearest", "half_pixel asymmetric align_corners", nearest_mode="floor"), [IMAGE], [2, 3]),
    "interpolation": (resizes("linear cubic", "pytorch_half_pixel align_corners"), [IMAGE], [2]),
    "antialiasing": (resizes("linear", "half_pixel", antialias=1, exclude_outside=1), [IMAGE], [2]),
    "an inexact scale": (lambda b, x: b.Resize(x, "", np.float32([1, 1, 1 / 3, 0.7]), mode="linear"), [IMAGE], [2, 3]),
    "spectrum": (lambda b, x: b.STFT(x, 3, normal(8)), [normal(2, 30, 1)], [0, 1]),
    "rnn": recurrent("RNN", 1, activations=["LeakyRelu", "Softsign"], activation_alpha=[0.3]),
    "gru": recurrent("GRU", 3, clip=1.5),
    "gru that resets last": recurrent("GRU", 3, linear_before_reset=1),
    "lstm": recurrent("LSTM", 4, normal(2, 3, 6, seed=1), normal(2, 18), outputs=3, clip=2.0),
    "bytes": (
        lambda b, x: [
            b.MatMulInteger(x, SIGNED, np.uint8(3), np.int8(-2)),
            *b.DynamicQuantizeLinear(b.DequantizeLinear(x, 0.25, np.uint8(100)), outputs=3),
            fused(b, "MatMulIntegerToFloat", x, SIGNED, 0.5, normal(7), np.uint8(3), "", normal(7, seed=1)),
            fused(b, "DynamicQuantizeMatMul", b.Cast(x, to=TensorProto.FLOAT), SIGNED, normal(7)),
        ],
        [BYTES],
        [0],
    ),
    "convolved bytes": (
        lambda b, x: b.ConvInteger(
            x, integers(0, 256, 4, 60, 3, 3, dtype=np.uint8), np.uint8(1), group=2, pads=[1] * 4
        ),
        [integers(200, 256, 1, 120, 4, 5, dtype=np.uint8)],
        [0],
    ),
    "four bits": (four_bits, [normal(2, 3, 40)], [0, 1]),
    "four-bit embedding": (
        lambda b, at: fused(
            b, "GatherBlockQuantized", integers(0, 256, 9, 16, dtype=np.uint8), at, normal(9, 2), block_size=16
        ),
        [integers(0, 9, 2, 3)],
        [0, 1],
    ),
    "fused elementwise": (
        lambda b, x: [
            *(fused(b, op, x, normal(32)) for op in ("BiasGelu", "FastGelu")),
            *(fused(b, op, x) for op in ("Gelu", "QuickGelu")),
            fused(b, "FusedMatMul", x, normal(6, 32), transB=1, alpha=0.5),
        ],
        [HIDDEN],
        [0, 1],
    ),
    "fused norms": (
        lambda b, x: [
            *fused(b, "SkipLayerNormalization", x, b.Abs(x), *normal(3, 32), outputs=4)[::3],
            *fused(b, "SkipSimplifiedLayerNormalization", x, x, *normal(2, 32), outputs=4)[::3],
            b.SimplifiedLayerNormalization(x, normal(32), axis=-1, epsilon=1e-3),
        ],
        [HIDDEN],
        [0, 1],
    ),
    "fused embedding": (
        lambda b, x: fused(b, "EmbedLayerNormalization", x, x, *normal(3, 9, 8), *normal(2, 8), x, outputs=3),
        [np.int32([[1, 1, 0], [1, 0, 0]])],
        [0, 1],
    ),
    "attention with weights": (
        lambda b, x: [
            fused(b, "Attention", x, normal(32, 96) / 6, normal(96), np.int32([5, 2]), num_heads=2),
            *fused(
                b,
                "Attention",
                x,
                normal(32, 96) / 6,
                normal(96),
                "",
                np.stack([PAST, -PAST]),
                num_heads=2,
                unidirectional=1,
                outputs=2,
            ),
        ],
        [HIDDEN],
        [1],
    ),
    "quantised attention": (
        lambda b, x: fused(
            b, "QAttention", x, SIGNED[:, :6], normal(6), 0.01, normal(6) / 99, "", np.uint8(99), num_heads=1
        ),
        [BYTES[None]],
        [1],
    ),
    "fused activations": (
        lambda b, x: [
            fused(b, "FusedConv", x, normal(3, 4, 2, 2), normal(3), activation="Clip", activation_params=[0.0, 2.0]),
            fused(b, "FusedGemm", b.Flatten(x), normal(252, 3), activation="LeakyRelu", activation_alpha=0.3),
        ],
        [IMAGE],
        [0],
    ),
    "multi-head attention": (
        lambda b, x, y, seen: [
            fused(b, "MultiHeadAttention", x, y, b.Neg(y), normal(96), seen, num_heads=2),
            *fused(b, "MultiHeadAttention", x, x, x, "", "", "", PAST, -PAST, num_heads=2, unidirectional=1, outputs=3),
        ],
        [HIDDEN, KEYS, integers(0, 4, 2, 6).clip(0, 1).astype(np.int32)],
        [1],
    ),
    "rotary embedding": (
        lambda b, x, at: [fused(b, "RotaryEmbedding", x, at, *TABLES, interleaved=n) for n in (0, 1)],
        [HIDDEN, integers(0, 20, 2, 5)],
        [0],
    ),
    "grouped prompt": (grouped_query(4, 4, total=5, do_rotary=1), [normal(2, 5, 64), PAST[:, :, :0]], [1]),
    "grouped decoding": (
        grouped_query(3, 2, total=4, do_rotary=1, rotary_interleaved=1, local_window_size=2),
        [normal(2, 1, 64), PAST],
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(where, name):
    function, (first, *others), dynamic = CASES[name]
    b = Builder()
    inputs = [b.input("x", [None if axis in dynamic else n for axis, n in enumerate(first.shape)], first.dtype)]
    inputs += (b.input(f"y{number}", array.shape, array.dtype) for number, array in enumerate(others))
    outputs = function(b, *inputs)
    proto = b.model(*([outputs] if isinstance(outputs, str) else outputs))
    proto.opset_import.append(helper.make_opsetid(EXTENSIONS, 1))
    check(proto, where, [first, *others])


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("length", [203, None])
def test_the_top_of_a_long_row_keeps_ties_in_order(largest, length):
    b, x = Builder(), np.float32([-np.inf, np.nan, np.inf, np.nan, 0, 0])[:, None].repeat(203, 1)
    x[2:, [200, 7, 150]], x[3, 100], x[5] = [np.nan, -np.inf, 1], np.inf, normal(203).round()
    proto = b.model(*b.TopK(b.input("x", [6, length]), [5], outputs=2, largest=largest))
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN is the greatest
    expected = np.argsort(-ranks if largest else ranks, 1, kind="stable")[:, :5]
    np.testing.assert_array_equal(tilewright.compile(proto, target="cpu")(x)[1], expected)
