"""Random PyTorch programs, with sizes of 0, 1 and primes, and with NaN and infinities among their values.

As a script, it compares many of them with eager mode:  python tests/random_programs.py FIRST_SEED COUNT [TARGET]
"""

import random
import sys
from functools import partial

import torch
from graphs import compiled, graph_of
from support import assert_all_close
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from tilewright.frontends.torch.decompositions import decompositions
from tilewright.frontends.torch.importer import Importer

SIZES = [0, *[1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 31, 67] * 3]
_MOST_ELEMENTS = 6000


class RandomProgram:
    """Each `grow_` method gives a function of `x`, and the shapes of its other operands."""

    def __init__(self, seed, steps=6):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.is_wild = self.random.random() < 0.3
        self.values, self.inputs, self.steps = [], [], []
        self.operand([self.random.choice(SIZES) for _ in range(self.random.randint(1, 3))])
        growers, latest = [getattr(self, name) for name in dir(self) if name.startswith("grow_")], 0
        while len(self.steps) < steps:
            x = self.values[latest]
            if not (grown := self.random.choice(growers)(x, self.random.randrange(x.ndim))):
                continue
            function, *shapes = grown
            operands = [latest, *map(self.operand, shapes)]
            result = function(*(self.values[n] for n in operands))
            if 1 <= result.ndim <= 5 and result.numel() <= max(_MOST_ELEMENTS, x.numel()):
                self.steps.append((latest := len(self.values), function, operands))
                self.values.append(result)
        self.outputs = [latest, *(step[0] for step in self.random.sample(self.steps[:-1], self.random.randint(0, 1)))]

    def __call__(self, *inputs):
        values = dict(zip(self.inputs, inputs, strict=True))
        for number, function, operands in self.steps:
            values[number] = function(*(values[n] for n in operands))
        return [values[n] for n in self.outputs]

    def operand(self, shape):
        """The number of an earlier value of that shape, or of a new input."""
        earlier = [n for n, x in enumerate(self.values) if list(x.shape) == list(shape)]
        if earlier and self.random.random() < 0.6:
            return self.random.choice(earlier)
        x = torch.randn(shape, generator=self.generator)
        if self.is_wild and x.numel() and self.random.random() < 0.6:
            x.view(-1)[self.random.randrange(x.numel())] = self.random.choice([torch.nan, torch.inf, -torch.inf])
        self.inputs.append(len(self.values))
        self.values.append(x)
        return self.inputs[-1]

    def broadcastable(self, shape):
        return [1 if self.random.random() < 0.3 else n for n in shape[self.random.randint(0, len(shape)) :]]

    def grow_unary(self, x, axis):
        return (self.random.choice([torch.neg, torch.abs, torch.relu, torch.tanh, torch.sigmoid]),)

    def grow_binary(self, x, axis):
        return self.random.choice([torch.add, torch.mul, torch.maximum]), self.broadcastable(x.shape)

    def grow_permute(self, x, axis):
        return (partial(torch.permute, dims=self.random.sample(range(x.ndim), x.ndim)),)

    def grow_reshape(self, x, axis):
        merged = x.flatten(axis, min(axis + 1, x.ndim - 1)).shape
        return (partial(torch.reshape, shape=self.random.choice([merged, self.random.sample(x.shape, x.ndim)])),)

    def grow_expand(self, x, axis):
        shape = *x.shape[:axis], self.random.choice(SIZES), *x.shape[axis:]
        return (lambda x: x.unsqueeze(axis).expand(shape),)

    def grow_slice(self, x, axis):
        part = slice(*map(self.random.choice, ([0, 0, 1, -3], [None, None, -1, 5], [1, 2, 3])))
        return (self.random.choice([lambda x: x[(slice(None),) * axis + (part,)], lambda x: x.flip(axis)]),)

    def grow_pad(self, x, axis):
        widths = [self.random.randint(-(x.shape[axis] > 2), 3) for _ in range(2)]
        padding = [0, 0] * (x.ndim - 1 - axis) + widths
        return (partial(functional.pad, pad=padding, value=self.random.choice([0, 1.5])),)

    def grow_concatenate(self, x, axis):
        return lambda *parts: torch.cat(parts, axis), (*x.shape[:axis], self.random.choice(SIZES), *x.shape[axis + 1 :])

    def grow_reduce(self, x, axis):
        axes = sorted({axis, self.random.randrange(x.ndim)})
        extrema = [torch.amax, torch.amin] if all(x.shape[n] for n in axes) else []
        reduce = partial(self.random.choice([torch.sum, torch.mean, *extrema]), dim=axes)
        return (self.random.choice([reduce, partial(reduce, keepdim=True), lambda x: x + reduce(x, keepdim=True)]),)

    def grow_softmax(self, x, axis):
        return (lambda x: x.clamp(max=4).softmax(axis),)

    def grow_product(self, x, axis):
        batch, size = self.broadcastable(x.shape[:-2]), self.random.choice(SIZES)
        if x.ndim > 1 and self.random.random() < 0.3:
            return lambda x, left: left @ x / 4, (*batch, size, x.shape[-2])
        return lambda x, right: torch.atleast_2d(x) @ right / 4, (*batch, x.shape[-1], size)


def _translated(module, *inputs):
    importer = Importer([], {})
    for node, tensor in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        importer[node] = tensor
    for node in module.graph.nodes:
        if node.op == "call_function":
            importer.translate(node)
    return [importer[node] for node in module.graph.output_node().args[0]]


def check_program(seed, where):
    """It is traced without Dynamo, which would take most of the time."""
    program = RandomProgram(seed)
    inputs = [program.values[n] for n in program.inputs]
    module = make_fx(program.__call__, decompositions())(*inputs)
    arrays = [x.numpy() for x in inputs]
    model = compiled(where, graph_of(partial(_translated, module), *arrays))
    assert_all_close(model(*arrays), [program.values[n].numpy() for n in program.outputs], tolerance=1e-4)


def main(first, count, target="cpu"):
    failures = 0
    for seed in range(int(first), int(first) + int(count)):
        try:
            check_program(seed, {"target": target})
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!r:.300}", flush=True)
    print(f"{int(count) - failures} of {count} programs match eager mode")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
