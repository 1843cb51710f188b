"""Runs the node tests of the installed onnx package, with all inputs given at run time.

    python suites/onnx_nodes.py [--target T] [--device sim] [--jobs N] [--every N] [--quiet] [PATTERN ...]

A test is right, refused with a `tilewright.Error`, or wrong; a crash is wrong too. Any wrong one gives exit status 1.
"""

import argparse
import functools
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import tilewright
from tilewright.errors import VerificationError
from tilewright.program import CALL_SEED
from tilewright.simulator.memory import SimulationError

RIGHT, RANDOM, REFUSED, WRONG = "right", "random", "refused", "wrong"


@functools.cache
def cases():
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None)}


def _arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _comparable(array):
    """NumPy cannot compare the narrowest types within a tolerance."""
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.kind not in "biu" and array.dtype.itemsize == 1 else array


def _compare(case, model, inputs, expected):
    outputs = model(*inputs)
    found, wanted = ([(np.shape(x), np.asarray(x).dtype) for x in side] for side in (outputs, expected))
    assert found == wanted, f"the outputs are {found}, not {wanted}"
    try:
        Runner.assert_similar_outputs(*(list(map(_comparable, x)) for x in (expected, outputs)), case.rtol, case.atol)
    except AssertionError:
        if any(x.name == CALL_SEED for x in model.program.inputs):  # the stored values are one draw of NumPy's
            return RANDOM
        raise
    return RIGHT


def run_case(name, **where):
    """The verdict, and the reason for it."""
    case = cases()[name]
    try:
        model = tilewright.compile(case.model, **where)
        return min(_compare(case, model, *map(_arrays, data)) for data in case.data_sets), ""
    except (AssertionError, SimulationError, VerificationError) as error:
        return WRONG, " ".join(str(error).split())[:400]
    except tilewright.Error as error:
        return REFUSED, " ".join(str(error).split())[:400]
    except Exception:
        return WRONG, traceback.format_exc(limit=-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="regular expressions that select tests by name")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--device")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run only each Nth test")
    parser.add_argument("--quiet", action="store_true", help="list only the wrong ones")
    options = parser.parse_args()
    names = [name for name in sorted(cases()) if re.search("|".join(options.patterns), name)][:: options.every]
    run, counts = functools.partial(run_case, target=options.target, device=options.device), Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(run, names, chunksize=4) if options.jobs > 1 else map(run, names)
        for name, (verdict, reason) in zip(names, results, strict=True):
            counts[verdict] += 1
            if verdict == WRONG or (verdict != RIGHT and not options.quiet):
                print(f"{verdict:<8}{name}: {reason}", flush=True)
    totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in (RIGHT, RANDOM, REFUSED, WRONG))
    print(f"onnx {onnx.__version__}, {len(names)} tests: {totals} ({counts[RIGHT] / max(len(names), 1):.1%} right)")
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
