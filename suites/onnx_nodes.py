"""Runs the node tests of the installed onnx package, with all inputs given at run time.

    python suites/onnx_nodes.py [--target T] [--device sim] [--jobs N] [--every N] [--dynamic] [--quiet] [PATTERN ...]

A test is right, refused with a `tilewright.Error`, or wrong; a crash is wrong too. Any wrong one gives exit status 1.
Two kinds cannot meet their stored values: those that draw random numbers, and the disputed ones in OTHER_REFERENCES.
"""

import argparse
import copy
import functools
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import tilewright
from tilewright.errors import VerificationError
from tilewright.program import CALL_SEED
from tilewright.simulator.memory import SimulationError

RIGHT, RANDOM, DISPUTED, REFUSED, WRONG = VERDICTS = "right", "random", "disputed", "refused", "wrong"


def _by_onnxruntime(case, inputs):
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {x.name: array for x, array in zip(case.model.graph.input, inputs, strict=True)})


def _log_softmax_step_by_step(case, inputs):
    axis = int(re.search(r"axis_(-?\d)", case.name)[1])
    shifted = inputs[0] - inputs[0].max(axis, keepdims=True)
    return [shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))]


def _exact_attention(case, inputs):
    query, key, value = (x.astype(np.float64) for x in inputs)
    scores = query @ key.swapaxes(-1, -2) / np.sqrt(query.shape[-1])
    weights = np.exp(scores) * (np.tri(*scores.shape[-2:]) if "causal" in case.name else 1)
    return [(weights / weights.sum(-1, keepdims=True) @ value).astype(inputs[0].dtype)]


def _exact_inverse_transform(case, inputs):
    result = np.fft.ifft(inputs[0].astype(np.float64).view(np.complex128), axis=1)
    return [np.ascontiguousarray(result).view(np.float64).astype(np.float32)]


def _zero_where_undefined(case, inputs):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(case.model.graph.output[0].type.tensor_type.elem_type)
    whole, limits = np.trunc(inputs[0]), ml_dtypes.iinfo(dtype)
    return [np.where((whole >= limits.min) & (whole <= limits.max), whole, 0).astype(dtype)]


# Tests whose stored values are at fault, each with another reference that must be met within the test's own tolerance.
OTHER_REFERENCES = {
    # The stored values count the overhang of ceil_mode as padding.
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": _by_onnxruntime,
    # They are those of LogSoftmax. Its expansion rounds the sum to 1, so no faithful evaluation of it gives them.
    "logsoftmax_small_log_probability_.*_expanded": _log_softmax_step_by_step,
    # ONNX leaves a float that does not fit undefined. Its tests store what ml_dtypes gives: 0.7 gives 0, and 0.5 wraps.
    "cast(like)?_FLOAT(16)?_to_U?INT[24]": _zero_where_undefined,
    # Before onnx 1.24, they place the indices in the default shape and not in the given one.
    "maxunpool_export_with_output_shape": _by_onnxruntime,
    # Their own rounding errors are greater than the tolerance.
    "attention_4d_(causal_)?fp16": _exact_attention,
    "dft_inverse": _exact_inverse_transform,
}


@functools.cache
def cases():
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None)}


def _arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _assert_similar(case, found, wanted, compares_values=True):
    if wanted is None or isinstance(wanted, list | tuple):
        assert found is None if wanted is None else len(found) == len(wanted), f"found {found}, not {wanted}"
        for pair in zip(found or [], wanted or [], strict=True):
            _assert_similar(case, *pair, compares_values)
        return
    kinds = [(np.shape(x), np.asarray(x).dtype) for x in (found, wanted)]
    assert kinds[0] == kinds[1], f"found {kinds[0]}, not {kinds[1]}"
    if found.dtype.kind not in "biu" and found.dtype.itemsize == 1:  # NumPy cannot compare these within a tolerance
        found, wanted = found.astype(np.float32), wanted.astype(np.float32)
    if compares_values:
        Runner.assert_similar_outputs([np.asarray(wanted)], [found], case.rtol, case.atol)


def _compare(case, model, inputs, expected):
    outputs = model(*inputs)
    _assert_similar(case, outputs, expected, compares_values=False)
    try:
        _assert_similar(case, outputs, expected)
    except AssertionError:
        if any(x.name == CALL_SEED for x in model.program.inputs):  # the stored values are one draw of NumPy's
            return RANDOM
        for pattern, reference in OTHER_REFERENCES.items():
            if re.search(pattern, case.name):
                _assert_similar(case, outputs, reference(case, inputs))
                return DISPUTED
        raise
    return RIGHT


def _with_dynamic_sizes(model):
    """Each axis of a float input that is longer than 1 gets a size of its own."""
    model = copy.deepcopy(model)
    for kind in (x.type.tensor_type for x in model.graph.input):
        for axis in kind.shape.dim if "FLOAT" in onnx.TensorProto.DataType.Name(kind.elem_type) else ():
            if axis.dim_value > 1:
                axis.ClearField("dim_value")
    return model


def run_case(name, dynamic=False, **where):
    """The verdict, and the reason for it."""
    case = cases()[name]
    try:
        model = tilewright.compile(_with_dynamic_sizes(case.model) if dynamic else case.model, **where)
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
    parser.add_argument("--dynamic", action="store_true", help="compile without knowing the sizes of float inputs")
    parser.add_argument("--quiet", action="store_true", help="list only the wrong ones")
    options = parser.parse_args()
    names = [name for name in sorted(cases()) if re.search("|".join(options.patterns), name)][:: options.every]
    run, counts = (
        functools.partial(run_case, dynamic=options.dynamic, target=options.target, device=options.device),
        Counter(),
    )
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(run, names, chunksize=4) if options.jobs > 1 else map(run, names)
        for name, (verdict, reason) in zip(names, results, strict=True):
            counts[verdict] += 1
            if verdict == WRONG or (verdict != RIGHT and not options.quiet):
                print(f"{verdict:<9}{name}: {reason}", flush=True)
    totals = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS)
    print(f"onnx {onnx.__version__}, {len(names)} tests: {totals} ({counts[RIGHT] / max(len(names), 1):.1%} right)")
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
