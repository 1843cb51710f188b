"""Runs the tests of products, convolutions, attention, reductions and whole networks for every GPU target.

    python suites/gpu_targets.py [TARGET ...]

Each target runs in the simulator, and again on its hardware if this machine has it. Other options go to pytest.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from tilewright import devices
from tilewright.targets import TARGETS

TESTS = Path(__file__).parent.parent / "tests"
FILES = "contractions", "convolutions", "attention", "splitting", "operators", "networks"


def passes(name, is_simulated, options):
    print(f"{name}, {'in the simulator' if is_simulated else 'on its hardware'}", flush=True)
    files = (TESTS / f"test_{file}.py" for file in FILES)
    choice = "--gpu", name, "--gpu-only", *["--simulate"] * is_simulated
    return subprocess.run([sys.executable, "-m", "pytest", "-q", *choice, *files, *options]).returncode == 0


def main():
    gpus = [name for name, target in TARGETS.items() if not target.is_cpu]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=", ".join(gpus))
    arguments, options = parser.parse_known_args()
    names = arguments.names or gpus
    runs = [(x, True) for x in names] + [(x, False) for x in names if not devices.hardware_problem(TARGETS[x])]
    results = [passes(*run, options) for run in runs]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
