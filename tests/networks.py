"""Small networks with random weights, written the way exporters write the real ones."""

import math

import numpy as np
from onnx import TensorProto
from support import Builder, integers

VOCABULARY, POSITIONS, WIDTH, HEADS = 101, 40, 32, 2
HEAD = WIDTH // HEADS


def linear(b, x, inputs, outputs):
    return b.Add(b.MatMul(x, b.weight(inputs, outputs, scale=inputs**-0.5)), b.weight(outputs, scale=0.1))


def spelled_out_layer_norm(b, x, width):
    centered = b.Sub(x, b.ReduceMean(x, [-1]))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centered, 2.0), [-1]), 1e-12))
    return b.Add(b.Mul(b.Div(centered, deviation), b.Add(b.weight(width, scale=0.1), 1.0)), b.weight(width, scale=0.1))


def _heads(b, x):
    shape = b.Concat(b.Shape(x, end=2), [HEADS, HEAD], axis=0)
    return b.Transpose(b.Reshape(x, shape), perm=[0, 2, 1, 3])


def _attend(b, query, key, value, mask_scores):
    scores = mask_scores(b.Div(b.MatMul(query, b.Transpose(key, perm=[0, 1, 3, 2])), math.sqrt(HEAD)))
    context = b.Transpose(b.MatMul(b.Softmax(scores), value), perm=[0, 2, 1, 3])
    return linear(b, b.Reshape(context, [0, 0, WIDTH]), WIDTH, WIDTH)


def encoder(layers=2):
    """Like BERT: `input_ids` and `attention_mask` give the hidden states and a pooled vector."""
    b = Builder()
    ids, mask = (b.input(name, ["batch", "length"], np.int64) for name in ("input_ids", "attention_mask"))
    positions = b.Slice(np.arange(POSITIONS)[None], [0], b.Shape(ids, start=1), [1])
    words = b.Gather(b.weight(VOCABULARY, WIDTH), ids, name="words")
    x = spelled_out_layer_norm(b, b.Add(words, b.Gather(b.weight(POSITIONS, WIDTH), positions), name="place"), WIDTH)
    penalty = b.Mul(b.Sub(1.0, b.Cast(b.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT)), np.finfo(np.float32).min)
    for _ in range(layers):
        heads = [_heads(b, linear(b, x, WIDTH, WIDTH)) for _ in range(3)]
        x = spelled_out_layer_norm(b, b.Add(_attend(b, *heads, lambda scores: b.Add(scores, penalty)), x), WIDTH)
        wide = linear(b, x, WIDTH, 2 * WIDTH)
        wide = b.Mul(b.Mul(wide, b.Add(b.Erf(b.Div(wide, math.sqrt(2))), 1.0)), 0.5)
        x = spelled_out_layer_norm(b, b.Add(linear(b, wide, 2 * WIDTH, WIDTH), x), WIDTH)
    pooled = b.Tanh(linear(b, b.Gather(x, 0, axis=1), WIDTH, WIDTH), name="pooled")
    return b.model(b.Identity(x, name="hidden"), pooled)


def tokens(batch, length):
    """Inputs of the encoder. Later rows have more padding."""
    mask = np.arange(length) < np.maximum(1, length - 3 * np.arange(batch))[:, None]
    return [integers(0, VOCABULARY, batch, length), mask.astype(np.int64)]


def decoder(layers=2):
    """Like one step of GPT-2: `input_ids` and each layer's keys and values give logits and a longer cache."""
    b = Builder()
    ids, table = b.input("input_ids", ["batch", "length"], np.int64), b.weight(VOCABULARY, WIDTH)
    cache = [b.input(f"past{number}", ["batch", HEADS, "past", HEAD]) for number in range(2 * layers)]
    past = b.Gather(b.Shape(cache[0]), 2)
    total = b.Add(past, b.Gather(b.Shape(ids), 1))
    positions = b.Range(past, total, 1)
    visible = b.LessOrEqual(b.Range(0, total, 1), b.Unsqueeze(positions, [1]))
    x, present = b.Add(b.Gather(table, ids), b.Gather(b.weight(POSITIONS, WIDTH), positions)), []

    def norm(x):
        return b.LayerNormalization(x, b.weight(WIDTH), b.weight(WIDTH, scale=0.1))

    for layer in range(layers):
        parts = b.Split(linear(b, norm(x), WIDTH, 3 * WIDTH), axis=2, num_outputs=3, outputs=3)
        query, *new = (_heads(b, part) for part in parts)
        present += (b.Concat(*pair, axis=2) for pair in zip(cache[2 * layer :], new, strict=False))
        x = b.Add(x, _attend(b, query, *present[-2:], lambda scores: b.Where(visible, scores, -np.inf)))
        x = b.Add(x, linear(b, b.Gelu(linear(b, norm(x), WIDTH, 2 * WIDTH), approximate="tanh"), 2 * WIDTH, WIDTH))
    return b.model(b.MatMul(norm(x), b.Transpose(table)), *present)


def convolution_with_norm(b, x, inputs, outputs, taps, stride=1):
    weight = b.weight(outputs, inputs, taps, taps, scale=(inputs * taps * taps) ** -0.5)
    x = b.Conv(x, weight, pads=[taps // 2] * 4, strides=[stride] * 2)
    scale, variance = (b.Exp(b.weight(outputs, scale=0.1)) for _ in range(2))
    return b.BatchNormalization(x, scale, b.weight(outputs, scale=0.1), b.weight(outputs, scale=0.1), variance)


def bottleneck(b, x, inputs, outputs, stride=1):
    narrow = outputs // 4
    y = b.Relu(convolution_with_norm(b, x, inputs, narrow, 1))
    y = b.Relu(convolution_with_norm(b, y, narrow, narrow, 3, stride))
    y = convolution_with_norm(b, y, narrow, outputs, 1)
    return b.Relu(b.Add(y, x if inputs == outputs else convolution_with_norm(b, x, inputs, outputs, 1, stride)))


def residual_network(batch="batch"):
    b = Builder()
    x = b.Relu(convolution_with_norm(b, b.input("images", [batch, 3, 28, 28]), 3, 16, 7, stride=2))
    x = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inputs, outputs, stride in (16, 64, 1), (64, 64, 1), (64, 128, 2):
        x = bottleneck(b, x, inputs, outputs, stride)
    return b.model(b.Gemm(b.Flatten(b.GlobalAveragePool(x)), b.weight(10, 128, scale=0.1), b.weight(10), transB=1))
