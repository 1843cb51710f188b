"""Runs a sample of each family of kernels under NVIDIA's compute-sanitizer. It needs an H100.

python suites/sanitizers.py [--tools memcheck racecheck] [SAMPLE ...]

Each buffer gets an allocation of exactly its size, so that a stray access cannot hide in its neighbour. The results
are compared with the CPU's. `--only-run` leaves the sanitizer out, and with `--device sim` needs no GPU.
"""

import argparse
import dataclasses
import itertools
import subprocess
import sys
import time

import numpy as np
import onnx.parser

import tilewright
from tilewright.runtime.gpu import Allocation, Session

NHWC = "-I NHWC -f NHWC -O NHWC"
ATTENTION = """g ({0}[1, 2, 150, 40] q, {0}[1, 2, 40, {1}] k, {0}[1, 2, {1}, 40] v) => (y) {{
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }}"""
SCATTER = """g (float[9, 33] x, int64[70, 33] i, float[70, 33] u) => (y) {{
    y = ScatterElements <reduction = "{}"> (x, i, u) }}"""
LOOKUP = "g (float[9, 33] x, int64[70] i) => (y) { y = Gather(x, i) }"


@dataclasses.dataclass
class Sample:
    source: str  # a driver line, or an ONNX graph as text
    family: str  # one of the `families` that its kernels must have, or the sample tests nothing
    options: dict = dataclasses.field(default_factory=dict)
    changes: dict = dataclasses.field(default_factory=dict)  # to the config of its last dispatch
    stray_index: int = 0  # one that is out of range


SAMPLES = {
    "pointwise": Sample("g (float16[37, 101] x, float16[101] b) => (y) { t = Add(x, b)  y = Tanh(t) }", "sweep"),
    "softmax": Sample("g (float[5, 3001] x) => (y) { y = Softmax(x) }", "sweep"),
    "transpose": Sample("g (float[67, 131] x) => (y) { y = Transpose(x) }", "sweep"),
    "scan": Sample("g (float[3, 1001] x) => (y) { a = Constant <value_int = 1> ()  y = CumSum(x, a) }", "sweep"),
    "split_sum": Sample("g (float[2, 70001] x) => (y) { y = ReduceSum(x) }", "split", {"split": 7}),
    "bundle": Sample("g (float[37] x, float[5, 9] z) => (y, w) { y = Neg(x)  w = Softmax(z) }", "bundle"),
    "gather": Sample(LOOKUP, "sweep"),
    "gather_astray": Sample(LOOKUP, "sweep", stray_index=2**40),
    "scatter": Sample(SCATTER.format("add"), "sweep"),
    "scatter_astray": Sample(SCATTER.format("max"), "sweep", stray_index=9),
    "tiled": Sample("gemmbfp16 -m 200 -n 136 -k 328 -v 1", "tiled TMA", {"split": "off"}, {"stages": 2}),
    "float32": Sample("gemm -m 68 -n 72 -k 136", "tiled TMA", {"split": "off"}),
    "lanes": Sample("gemmbfp16 -m 67 -n 9 -k 35", "loads by lanes"),
    "aligned_copy": Sample("gemmbfp16 -m 520 -n 301 -k 1003 -v 1", "tiled TMA", {"split": "off"}),
    "cluster": Sample("gemmbfp16 -m 600 -n 264 -k 328 -v 1", "cluster", {"split": "off"}, {"cluster": 2, "stages": 3}),
    "split_product": Sample("gemmbfp16 -m 64 -n 72 -k 1000 -v 1", "split", {"split": 3}),
    "im2col": Sample(f"convbfp16 -n 16 -c 64 -H 5 -W 5 -k 64 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -F 1 {NHWC}", "im2col TMA"),
    "halo": Sample(f"convbfp16 -n 2 -c 64 -H 15 -W 16 -k 48 -y 3 -x 3 -p 1 -q 1 -F 1 {NHWC}", "halo tile"),
    "chain": Sample(ATTENTION.format("float16", 200), "chain"),
    "chain_float32": Sample(ATTENTION.format("float", 400), "chain"),
    "sm_80": Sample("gemmbfp16 -m 200 -n 136 -k 328 -v 1", "asynchronous copy", {"target": "sm_80"}),
    "sm_80_lanes": Sample("gemmfp16 -m 67 -n 9 -k 35", "loads by lanes", {"target": "sm_80"}),
}


def source_of(sample):
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return onnx.parser.parse_model(header + sample.source) if sample.source.startswith("g (") else sample.source


def families(explanation):
    for dispatch in explanation.dispatches:
        yield from (dispatch.kind, *(tile.copy for kernel in dispatch.kernels for tile in kernel.tiles))
        marks = {"split": dispatch.splits > 1, "cluster": dispatch.config.cluster > 1, "bundle": dispatch.bundled_keys}
        yield from itertools.compress(marks, marks.values())


def run_apart(model, inputs, shortfall):
    """The inputs' allocations lack that fraction of their bytes."""
    executable, binding = model.prepare(())
    driver, program, outputs = executable.driver, binding.program, binding.empty_outputs()
    given = [*(x.ravel()[int(x.size * shortfall) :] for x in inputs), *outputs, *program.constants]
    with driver.current():
        session = Session(driver)
        memory = [Allocation(driver, size) for size in (*(x.nbytes for x in given), *map(binding, program.slot_bytes))]
        addresses = [x.address for x in memory]
        session.upload(addresses[: len(given)], given)
        executable.run_at(binding, addresses, int(session.stream))
        session.download(addresses[len(inputs) :][: len(outputs)], outputs)
        session.wait()
    return outputs


def inputs_for(model, sample):
    generator = np.random.default_rng(0)
    for x in model.inputs:
        shape = [extent.constant for extent in x.shape]
        values = generator.normal(0, 0.5, shape) if x.dtype.is_float else generator.integers(0, 9, shape)
        values.flat[::5] += 0 if x.dtype.is_float else sample.stray_index
        yield values.astype(x.dtype.numpy)


def check(sample, device, shortfall):
    source, options = source_of(sample), {"target": "sm_90a", "device": device, **sample.options}
    if sample.changes:
        last = tilewright.explain(source, **options).dispatches[-1]
        options["configs"] = {last.key: dataclasses.replace(last.config, **sample.changes)}
    found = set(families(tilewright.explain(source, **options)))
    assert sample.family in found, f"it has no {sample.family}, but {found}; choose other sizes for it"
    model = tilewright.compile(source, **options)
    inputs = list(inputs_for(model, sample))
    results = [] if device == "sim" else run_apart(model, inputs, shortfall)
    if sample.stray_index:
        np.testing.assert_raises_regex(tilewright.Error, "out of range", model, *inputs)
        return
    expected = itertools.cycle(x.astype(float) for x in tilewright.compile(source, target="cpu")(*inputs))
    for result, wanted in zip([*results, *model(*inputs)], expected, strict=False):
        tolerance = (2e-2 if result.itemsize == 2 else 1e-4) * np.abs(wanted).max()
        np.testing.assert_allclose(result.astype(float), wanted, atol=tolerance)


def under(tool, *arguments):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "4"]
    command += ["--target-processes", "application-only", sys.executable, __file__, "--only-run", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", nargs="*", metavar="SAMPLE", help=", ".join(SAMPLES))
    parser.add_argument("--tools", nargs="+", default=["memcheck", "racecheck"])
    parser.add_argument("--only-run", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shortfall", type=float, default=0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_run:
        for name in options.samples or SAMPLES:
            print(f"running {name}", flush=True)
            check(SAMPLES[name], options.device, options.shortfall)
        return 0
    start, control = time.perf_counter(), under("memcheck", "softmax", "--shortfall", "0.01")
    runs, failures = {tool: under(tool, *options.samples) for tool in options.tools}, 0
    for tool, process in runs.items():
        output = process.communicate()[0]
        failures += process.returncode != 0
        print(f"{tool}, {output.count('running ')} samples, {time.perf_counter() - start:.0f} s:", flush=True)
        print(output if process.returncode else output.splitlines()[-1])
    is_alert = "Invalid __global__ read" in control.communicate()[0]
    print(f"A buffer that is too short on purpose was {'noticed' if is_alert else 'NOT noticed'}.")
    return int(failures > 0 or not is_alert)


if __name__ == "__main__":
    sys.exit(main())
