"""A sample of each kind of kernel on every GPU target, in the simulator. `suites/gpu_targets.py` runs them all."""

import networks
import numpy as np
import pytest
from driver_lines import check_convolution, check_product
from support import check, model_of, normal

from tilewright.dtypes import DType
from tilewright.targets import TARGETS


@pytest.fixture(params=[name for name, target in TARGETS.items() if not target.is_cpu])
def where(request):
    return {"target": request.param, "device": "sim"}


@pytest.mark.parametrize("command", ["gemm", "gemmbfp16"])
def test_a_product(where, command):
    check_product(35, 40, 77, command=command, **where)


def test_a_convolution_in_all_directions(where):
    check_convolution(1, 16, 24, [(5, 3, 1, 1, 1), (6, 3, 1, 2, 1)], **where)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, None), (np.float16, 4e-3)])
def test_attention(where, dtype, tolerance):
    def attend(b, query, key, value):
        return b.MatMul(b.Softmax(b.Mul(b.MatMul(query, b.Transpose(key, perm=[0, 2, 1])), dtype(0.2))), value)

    arrays = [normal(2, length, 24, seed=seed, dtype=dtype) for seed, length in enumerate([37, 150, 150])]
    model = check(model_of(attend, *arrays), where, arrays, tolerance=tolerance, split="off")
    assert (len(model.program.launches) == 1) == bool(TARGETS[where["target"]].matrix_for(DType.of(arrays[0].dtype)))


@pytest.mark.parametrize("shape", [(5, 7), (70, 301)])
def test_reductions(where, shape):
    def function(b, x):
        return b.ReduceSum(x, [0]), b.ReduceMax(x, [1]), b.ArgMin(x, axis=1), b.Softmax(x), b.CumSum(x, 1)

    check(model_of(function, x := normal(*shape)), where, [x])


def test_a_transformer(where):
    check(networks.encoder(layers=1), where, networks.tokens(2, 13), tolerance=2e-2, precision="bf16")
