"""Calls models with ever-changing shapes, and fails if the memory of the process or of the GPU keeps growing.

python suites/steady_memory.py [--calls 100000] [--target cpu] [CASE ...]

A model's caches fill during the first half of the calls, and the growth is that of the second half. The compiler's own
caches are bounded too, but take thousands of compiles to fill, so they are emptied before each reading.
"""

import argparse
import ctypes
import gc
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import onnx.parser

import tilewright

MOST_GROWTH_MB = 4
CALLS_PER_COMPILE = 100  # in the cases that need a new program again and again
ROWS = np.random.default_rng(0).standard_normal((5000, 8), np.float32)


def compiled(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(ROWS[:8], "w"))
    return tilewright.compile(model)


def rows_for(number):
    return ROWS[: number * 7919 % len(ROWS)]


def sizes():
    """Thousands of them, so that every cache of bindings and of launches overflows."""
    model = compiled("g (float[n, 8] x) => (y) { p = MatMul(x, w)  s = Softmax(p)  y = MatMul(s, w) }")
    return lambda number: model(rows_for(number))


def broadcasts():
    """Every other call breaks the assumption that two sizes are equal."""
    model = compiled("g (float[n, 8] x, float[m, 8] z) => (y) { y = Add(x, z) }")
    return lambda number: model(x := rows_for(number), x if number % 2 else ROWS[:1])


def read_back():
    model = compiled("g (float[n, 8] x) => (y) { r = Relu(x)  y = NonZero(r) }")
    return lambda number: model(rows_for(number)[:500])


def faults():
    """Every call fails, by an index or by a size."""
    model = compiled("g (int64[n] i, float[m, 8] z) => (y) { r = Gather(w, i)  y = Add(r, z) }")

    def call(number):
        rows = ROWS[: 3 + number % 997]
        try:
            model(np.full(len(rows) - (number % 10 == 0), 8), rows)
        except tilewright.Error:
            return
        raise AssertionError("the call did not fail")

    return call


def own_programs():
    """A start that is read back and is negative needs a program for its value, which keeps changing."""
    model = compiled("g (float[n, 8] x, int64[1] start, int64[1] end) => (y) { y = Slice(x, start, end) }")
    return lambda number: model(ROWS[:9], [-1 - number // CALLS_PER_COMPILE], [7])


def own_values():
    """So does the step of a slice, which is compiled in before the model is."""
    model = compiled("g (float[n, 8] x, int64[1] o, int64[1] end, int64[1] by) => (y) { y = Slice(x, o, end, o, by) }")
    return lambda number: model(rows_for(number), [0], [4000], [1 + number // CALLS_PER_COMPILE])


def torch_sizes():
    import torch

    from tilewright.torch_backend.backend import compile_module

    rows = torch.tensor(ROWS, device="cuda" if os.environ["TILEWRIGHT_TARGET"] == "cuda" else "cpu")
    function = torch.compile(lambda x, w: (x @ w).softmax(-1) @ w, backend=compile_module, dynamic=True)
    return lambda number: function(rows[: len(rows_for(number))], rows[:8])


def jit_shapes():
    """More shapes than are kept, so each is compiled again. JAX's own caches are emptied, but for its shapes."""
    import jax

    function = tilewright.jit(lambda x: x * 2)

    def call(number):
        if number % CALLS_PER_COMPILE == 0:
            jax.clear_caches()
        function(rows_for(number // CALLS_PER_COMPILE % 100))

    return call


CASES = {
    x.__name__: x for x in (sizes, broadcasts, read_back, faults, own_programs, own_values, torch_sizes, jit_shapes)
}


def megabytes_in_use(target):
    """On the host, and on an NVIDIA GPU."""
    for module in [module for name, module in sys.modules.items() if name.startswith("tilewright.")]:
        classes = (x for x in vars(module).values() if isinstance(x, type))
        for x in (x for owner in (module, *classes) for x in vars(owner).values()):
            if hasattr(x, "cache_info") and (x.cache_info().maxsize or 0) > 1:
                x.cache_clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    used = [int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(), 0]
    if target == "cuda":
        from tilewright.runtime.cuda import driver, open_device

        with open_device().current():
            _, free, total = driver.cuMemGetInfo()
        used[1] = total - free
    return np.array(used) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    os.environ["TILEWRIGHT_TARGET"], failures = options.target, 0
    for name in options.cases or CASES:
        call, start, used = CASES[name](), time.perf_counter(), []
        for half in np.array_split(np.arange(options.calls), 2):
            for number in map(int, half):
                call(number)
            used.append(megabytes_in_use(options.target))
        host, gpu = growth = used[1] - used[0]
        failures += growth.max() > MOST_GROWTH_MB
        seconds = time.perf_counter() - start
        print(f"{name:14} host {host:+6.1f} MB of {used[1][0]:4.0f}, GPU {gpu:+6.1f} MB, {seconds:4.0f} s", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
