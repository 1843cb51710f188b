"""Random ONNX graphs that are valid at several input sizes.

A size is a tuple: its value in each of the calls. One that differs between calls is dynamic in the model.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from support import Builder, integers, normal

CALLS = 3
ONE = (1,) * CALLS
DYNAMIC = [(3, 1, 8), (5, 17, 1), (2, 4, 7), (33, 6, 2)]
STATIC = [1, 2, 3, 4, 5, 6, 8, 12, 16, 19, 40]
_MOST_ELEMENTS = 6000
_END = 2**63 - 1


class Value(NamedTuple):
    name: str
    shape: tuple


def fixed(size):
    return (size,) * CALLS


def is_static(size):
    return len(set(size)) == 1


def each(function, *sizes):
    return tuple(function(*values) for values in zip(*sizes, strict=True))


def product(shape):
    return each(lambda *values: math.prod(values), ONE, *shape)


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class RandomGraph:
    """Each `grow_` method applies an op to a value, or gives None where the op does not fit it."""

    def __init__(self, seed, steps=9):
        self.random, self.builder = random.Random(seed), Builder()
        self.calls = [[] for _ in range(CALLS)]
        self.dynamic_share = self.random.choice([0, 0.4])
        shape = [self.size() for _ in range(self.random.randint(1, 4))]
        while max(product(shape)) > _MOST_ELEMENTS:
            shape.pop()
        self.values = [self.input(tuple(shape))]
        growers = [getattr(self, name) for name in dir(self) if name.startswith("grow_")]
        while len(self.values) <= steps:
            x = self.values[-1] if self.random.random() < 0.8 else self.random.choice(self.values)
            result = self.random.choice(growers)(x, self.random.randrange(len(x.shape)))
            if result and 1 <= len(result.shape) <= 5 and max(product(result.shape)) <= _MOST_ELEMENTS:
                self.values.append(result)
        outputs = [self.values[-1], *self.random.sample(self.values[1:-1], self.random.randint(0, 2))]
        self.model = self.builder.model(*(value.name for value in outputs))

    def size(self):
        is_dynamic = self.random.random() < self.dynamic_share
        return self.random.choice(DYNAMIC) if is_dynamic else fixed(self.random.choice(STATIC))

    def input(self, shape, make=normal):
        number = len(self.calls[0])
        for call, arrays in enumerate(self.calls):
            arrays.append(make(*(size[call] for size in shape), seed=number))
        declared = [size[0] if is_static(size) else "n" + "_".join(map(str, size)) for size in shape]
        return Value(self.builder.input(f"x{number}", declared, self.calls[0][-1].dtype), shape)

    def operand(self, shape, scale=1.0):
        """An earlier value, a constant or a new input."""
        earlier = [value.name for value in self.values if value.shape == shape]
        if earlier and self.random.random() < 0.6:
            return self.random.choice(earlier)
        if all(map(is_static, shape)) and self.random.random() < 0.5:
            return self.builder.weight(*(size[0] for size in shape), scale=scale)
        return self.input(shape, lambda *sizes, seed: np.asarray(normal(*sizes, seed=seed) * np.float32(scale))).name

    def broadcastable(self, shape):
        return tuple(ONE if self.random.random() < 0.3 else n for n in shape[self.random.randint(0, len(shape)) :])

    def size_of(self, x, axis):
        return self.builder.Shape(x.name, start=axis, end=axis + 1)

    def grow_unary(self, x, axis):
        return Value(self.builder.node(self.random.choice(["Neg", "Abs", "Relu", "Erf"]), x.name), x.shape)

    def grow_binary(self, x, axis):
        operands = [x.name, self.operand(self.random.choice([x.shape, self.broadcastable(x.shape)]))]
        self.random.shuffle(operands)
        return Value(self.builder.node(self.random.choice(["Add", "Mul", "Max"]), *operands), x.shape)

    def grow_where(self, x, axis):
        mask = self.input(self.broadcastable(x.shape), lambda *sizes, seed: np.asarray(normal(*sizes, seed=seed) > 0))
        return Value(self.builder.Where(mask.name, x.name, self.operand(self.broadcastable(x.shape))), x.shape)

    def grow_transpose(self, x, axis):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return Value(self.builder.Transpose(x.name, perm=order), tuple(x.shape[n] for n in order))

    def grow_merge(self, x, axis):
        sizes = [self.size_of(x, n) for n in range(len(x.shape))]
        target = self.builder.Concat(*sizes[:axis], [-1], *sizes[axis + 2 :], axis=0)
        shape = (*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
        return Value(self.builder.Reshape(x.name, target), shape)

    def grow_divide_axis(self, x, axis):
        factor = self.random.choice([n for n in range(1, 9) if all(size % n == 0 for size in x.shape[axis])])
        sizes = [self.size_of(x, n) for n in range(len(x.shape))]
        parts = [([factor], fixed(factor)), ([-1], each(lambda n: n // factor, x.shape[axis]))]
        operands, shape = zip(*self.random.sample(parts, 2), strict=True)
        target = self.builder.Concat(*replaced(sizes, axis, *operands), axis=0)
        return Value(self.builder.Reshape(x.name, target), replaced(x.shape, axis, *shape))

    def grow_regroup(self, x, axis):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        target = self.builder.Gather(self.builder.Shape(x.name), order)
        return Value(self.builder.Reshape(x.name, target), tuple(x.shape[n] for n in order))

    def grow_expand(self, x, axis):
        size = fixed(self.random.choice([2, 3, 8]))
        shape = (*x.shape[:axis], size, *x.shape[axis:])
        return Value(self.builder.Expand(self.builder.Unsqueeze(x.name, [axis]), self.spike(shape, axis)), shape)

    def spike(self, shape, axis):
        return [size[0] if n == axis else 1 for n, size in enumerate(shape)]

    def grow_slice(self, x, axis):
        step = self.random.choice([1, 1, 2, 3, -1, -2])
        start, end = self.random.choice([0, 1, 2, -3, 7]), self.random.choice([-1, 5, 18, _END])
        start, end = (start, end) if step > 0 else (end, self.random.choice([start, -_END]))
        count = each(lambda n: len(range(n)[start:end:step]), x.shape[axis])
        sliced = Value(self.builder.Slice(x.name, [start], [end], [axis], [step]), replaced(x.shape, axis, count))
        return sliced if min(count) else None

    def grow_pad(self, x, axis):
        low, high = (self.random.randint(-1 if min(x.shape[axis]) > 2 else 0, 3) for _ in range(2))
        padded = self.builder.Pad(x.name, [low, high], self.random.choice([0.0, 1.5]), [axis])
        return Value(padded, replaced(x.shape, axis, each(lambda n: n + low + high, x.shape[axis])))

    def grow_concat(self, x, axis):
        sizes = [self.random.choice([x.shape[axis], self.size()]) for _ in range(self.random.randint(1, 2))]
        parts = [x.name, *(self.operand(replaced(x.shape, axis, size)) for size in sizes)]
        self.random.shuffle(parts)
        total = each(lambda *values: sum(values), x.shape[axis], *sizes)
        return Value(self.builder.Concat(*parts, axis=axis), replaced(x.shape, axis, total))

    def grow_gather(self, x, axis):
        limit, size = min(x.shape[axis]), self.size()
        if is_static(size) and self.random.random() < 0.5:
            indices = integers(-limit, limit, size[0])
        else:
            indices = self.input((size,), lambda n, seed: integers(-limit, limit, n, seed=seed)).name
        return Value(self.builder.Gather(x.name, indices, axis=axis), replaced(x.shape, axis, size))

    def grow_reduce(self, x, axis):
        axes, keep = sorted({axis, self.random.randrange(len(x.shape))}), self.random.random() < 0.6
        op = self.random.choice(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
        reduced = self.builder.node(op, x.name, axes, keepdims=int(keep))
        if keep and self.random.random() < 0.5:
            return Value(self.builder.Add(x.name, reduced), x.shape)
        return Value(reduced, tuple(ONE if n in axes else s for n, s in enumerate(x.shape) if keep or n not in axes))

    def grow_softmax(self, x, axis):
        return Value(self.builder.Softmax(self.builder.Clip(x.name, -4.0, 4.0), axis=axis), x.shape)

    def grow_layer_norm(self, x, axis):
        scale, shift = (self.operand(x.shape[axis:]) for _ in range(2))
        return Value(self.builder.LayerNormalization(x.name, scale, shift, axis=axis, epsilon=0.5), x.shape)

    def grow_matmul(self, x, axis):
        size, batch = self.size(), self.broadcastable(x.shape[:-2])
        if len(x.shape) > 1 and self.random.random() < 0.3:
            left = self.operand((*batch, size, x.shape[-2]), scale=0.3)
            return Value(self.builder.MatMul(left, x.name), (*x.shape[:-2], size, x.shape[-1]))
        right = self.operand((*batch, x.shape[-1], size), scale=0.3)
        return Value(self.builder.MatMul(x.name, right), (*x.shape[:-1], size))

    def grow_window(self, x, axis):
        if len(x.shape) not in (3, 4) or not is_static(x.shape[1]):
            return None
        rank, taps, stride = len(x.shape) - 2, self.random.choice([1, 3]), self.random.choice([1, 2])
        window = {"kernel_shape": [taps] * rank, "strides": [stride] * rank, "pads": [taps // 2] * 2 * rank}
        space = [each(lambda n: (n - 1) // stride + 1, size) for size in x.shape[2:]]
        if (op := self.random.choice(["Conv", "MaxPool", "AveragePool"])) != "Conv":
            return Value(self.builder.node(op, x.name, **window), (*x.shape[:2], *space))
        filters = fixed(self.random.choice(STATIC))
        weight = self.operand((filters, x.shape[1], *[fixed(taps)] * rank), scale=0.3)
        return Value(self.builder.Conv(x.name, weight, **window), (x.shape[0], filters, *space))
