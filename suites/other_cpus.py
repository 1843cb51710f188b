"""Runs the tests of kernels with another CPU target in the place of this machine's.

    python suites/other_cpus.py TARGET [--emulated-root FOLDER] [PYTEST_ARGUMENT ...]

`make test-avx2` and `make test-arm64` run it. With a root, the compiler still runs here, but each program is loaded and
called by the runtime in that root's arm64 Python, under qemu-user.
"""

import argparse
import contextlib
import functools
import itertools
import pickle
import sys
import threading
from pathlib import Path
from subprocess import PIPE, Popen
from unittest import mock

import tilewright
from tilewright import devices
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.targets import CPUS, TARGETS

TESTS = Path(__file__).parents[1] / "tests"
KERNEL_TESTS = """
    attention contractions control convolutions cpu_products cpu_sweeps cpu_targets dispatches merging
    networks numerics onnx_operators operators ordering random_graphs splitting
"""
SELECTION = "not gpu and not simulated and not another_machine"


def serve():
    """In the emulator. A request is a program's number, the program if it is new, its sizes and its inputs."""
    executables = {}
    with contextlib.suppress(EOFError):
        while True:
            number, program, sizes, inputs = pickle.load(sys.stdin.buffer)
            try:
                if program:
                    executables[number] = program, devices.load("cpu", program)
                program, executable = executables[number]
                reply = [executable.run(Binding(program, sizes), inputs), inputs]
            except Exception as error:
                reply = type(error), error.args, vars(error)
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.flush()


class Emulator:
    def __init__(self, root):
        path = f"PYTHONPATH={root / 'packages'}:{Path(tilewright.__file__).parents[1]}"
        self.command = [
            "qemu-aarch64",
            "-cpu",
            "max",
            "-L",
            root,
            "-E",
            path,
            root / "usr/bin/python3",
            __file__,
            "--serve",
        ]
        self.process, self.numbers, self.lock = None, itertools.count(), threading.Lock()

    def load(self, load, device, program):
        if device != "cpu" or TARGETS[program.target].triple.startswith("x86"):
            return load(device, program)
        return argparse.Namespace(run=functools.partial(self.run, next(self.numbers)))

    def run(self, number, binding, inputs):
        """A crash fails one test, and the next gets a new process."""
        inputs = list(map(arrays.to_host, inputs))
        with self.lock:
            if not self.process or self.process.poll() is not None:
                self.process, self.loaded = Popen(self.command, stdin=PIPE, stdout=PIPE), set()
            program = None if number in self.loaded else binding.program
            self.loaded.add(number)
            pickle.dump((number, program, binding.sizes, inputs), self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        if isinstance(reply, tuple):  # errors need not be made from their own arguments
            error = reply[0].__new__(reply[0], *reply[1])
            vars(error).update(reply[2])
            raise error
        for given, found in zip(inputs, reply[1], strict=True):
            if given.tobytes() != found.tobytes():  # the program works in place
                given[...] = found
        return reply[0]


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not any("gpu" in name for name in item.fixturenames)]


def main():
    import pytest

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=[target.name for target in CPUS])
    parser.add_argument("--emulated-root", type=lambda name: Path(name).resolve(), metavar="FOLDER")
    arguments, others = parser.parse_known_args()
    target, problem_of = TARGETS[arguments.target], devices.hardware_problem
    patches = {"_host_cpu": lambda: target}
    if arguments.emulated_root:
        patches["load"] = functools.partial(Emulator(arguments.emulated_root).load, devices.load)
        patches["hardware_problem"] = lambda x: None if x.triple == target.triple else problem_of(x)
    files = " ".join(str(TESTS / f"test_{name}.py") for name in KERNEL_TESTS.split())
    with mock.patch.multiple(devices, **patches):
        return pytest.main(["-q", "-o", f"testpaths={files}", "-k", SELECTION, *others], [sys.modules[__name__]])


if __name__ == "__main__":
    sys.exit(serve() if sys.argv[1:] == ["--serve"] else main())
