"""The CUDA runtime. All but the last test need a Hopper GPU."""

import gc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilewright
from tilewright import devices
from tilewright.runtime import dlpack
from tilewright.targets import SM_90A

needs_gpu = pytest.mark.skipif(devices.hardware_problem(SM_90A) is not None, reason="there is no Hopper GPU")
TABLE = np.random.default_rng(0).standard_normal((500, 256), np.float32)
WEIGHT = np.random.default_rng(1).standard_normal((256, 192), np.float32) / 16


def model_of(nodes, dtype, shape, **constants):
    inputs, outputs = [helper.make_tensor_value_info("x", dtype, shape)], [helper.make_empty_tensor_value_info("y")]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers)
    return tilewright.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), target="cuda")


@pytest.fixture(scope="module")
def classifier():
    nodes = [
        helper.make_node("Gather", ["table", "x"], ["rows"]),
        helper.make_node("MatMul", ["rows", "weight"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["y"]),
    ]
    return model_of(nodes, onnx.TensorProto.INT64, ["count"], table=TABLE, weight=WEIGHT)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch cannot use the GPU")
    return torch


def assert_classified(found, ids):
    weights = np.exp(TABLE[ids].astype(np.float64) @ WEIGHT)
    np.testing.assert_allclose(found, weights / weights.sum(1, keepdims=True), rtol=1e-4)


@needs_gpu
def test_a_replayed_graph_follows_new_addresses(classifier, torch):
    inputs = [torch.randint(500, (301,), device="cuda")[1:] for _ in range(6)]  # also unaligned
    outputs = [classifier(ids)[0] for ids in inputs]
    for ids, output in zip(inputs, outputs, strict=True):
        assert_classified(output.cpu().numpy(), ids.cpu().numpy())


@needs_gpu
def test_a_call_waits_for_earlier_work_on_its_stream(classifier, torch):
    ids = torch.zeros(300, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (3, 7, 11):
            torch.cuda._sleep(10_000_000)
            ids.fill_(value)
            assert_classified(classifier(ids)[0].cpu().numpy(), np.full(300, value))


@needs_gpu
def test_it_works_inside_the_callers_graph(classifier, torch):
    ids = torch.zeros(77, dtype=torch.int64, device="cuda")
    classifier(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (output,) = classifier(ids)
    ids.copy_(torch.arange(77))
    graph.replay()
    assert_classified(output.cpu().numpy(), np.arange(77))


@needs_gpu
def test_a_queued_fault_is_raised_by_the_next_call(classifier, torch):
    good = torch.arange(9, device="cuda")
    classifier(good + 499)
    torch.cuda.synchronize()
    with pytest.raises(tilewright.Error, match="out of range"):
        classifier(good)
    assert_classified(classifier(good)[0].cpu().numpy(), np.arange(9))


@needs_gpu
def test_another_librarys_array_is_read_in_place(classifier):
    ids = pytest.importorskip("cupy").arange(40)
    assert_classified(classifier(ids)[0], np.arange(40))
    with pytest.raises(tilewright.Error, match="input 'x' must be row-major"):
        classifier(ids[::2])


@needs_gpu
def test_a_dropped_model_frees_its_memory():
    from tilewright.runtime import cuda, gpu_driver

    model = model_of([helper.make_node("Neg", ["x"], ["y"])], onnx.TensorProto.FLOAT, [1000])
    model(np.zeros(1000, np.float32))
    address = model._executable._sessions[0].memory.address
    del model
    gc.collect()
    with cuda.open_device().current(), pytest.raises(tilewright.Error, match="NOT_FOUND"):
        gpu_driver.call(cuda.driver.cuMemGetAddressRange, address)


@needs_gpu
def test_offsets_widen_for_more_than_two_billion_elements(torch):
    model = model_of([helper.make_node("Neg", ["x"], ["y"])], onnx.TensorProto.INT8, ["count"])
    x = torch.randint(-100, 100, (2**31 + 77,), dtype=torch.int8, device="cuda")
    assert torch.equal(model(x)[0], -x)


def test_dlpack_gives_the_address_and_the_order():
    array = np.zeros((4, 1, 6), np.float32)
    views = array, array[1:], array[..., ::2], array.T
    found = [dlpack.borrow(view, on_gpu=False) for view in views]
    assert [x.address - array.ctypes.data for x in found] == [0, 24, 0, 0]
    assert [x.is_row_major for x in found] == [True, True, False, False]
