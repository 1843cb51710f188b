"""The checks of `bench` must accept a right result, and notice each of the usual faults."""

import numpy as np
import onnx
import pytest

import tilewright
from tilewright.frontends.miopen.parser import parse_line
from tilewright.measurement.inputs import random_inputs
from tilewright.measurement.peers import torch_peers
from tilewright.measurement.reference import sample_results
from tilewright.measurement.verification import verify_graph, verify_problem
from tilewright.runtime.arrays import to_host
from tilewright.sources import import_source, read_source

CHANNELS_LAST = "-I NHWC -f NHWC -O NHWC"


def prepare(line):
    model = tilewright.compile(line, target="cpu")
    return parse_line(line), model, random_inputs(model.inputs)


def without(inputs, position, index):
    changed = [x.copy() for x in inputs]
    changed[position][index] = 0
    return changed


def test_large_inputs_repeat_blocks_of_different_prime_lengths():
    model = tilewright.compile("gemm -m 800 -n 800 -k 800", target="cpu")
    a, b = (x.ravel() for x in random_inputs(model.inputs))
    np.testing.assert_array_equal(a[250_007:], a[:-250_007])
    np.testing.assert_array_equal(b[250_013:], b[:-250_013])
    assert abs(a.std() - 1) < 0.01
    assert abs(np.mean(a * b)) < 0.01


@pytest.mark.parametrize("command", ["conv", "convfp16", "convbfp16"])
@pytest.mark.parametrize(("direction", "weight"), [(1, 1), (2, 0)])
def test_one_dropped_tap_of_one_channel_is_noticed(command, direction, weight):
    problem, model, inputs = prepare(f"{command} -n 2 -c 96 -k 96 -H 9 -W 9 -p 1 -q 1 -F {direction} {CHANNELS_LAST}")
    assert verify_problem(problem, inputs, model(*inputs)) <= 1
    with pytest.raises(tilewright.Error, match="wrong result"):
        verify_problem(problem, inputs, model(*without(inputs, weight, np.s_[50, 2, 2, 50])))


def test_one_dropped_share_of_a_thousand_is_noticed():
    problem, model, inputs = prepare(f"convbfp16 -n 1000 -c 8 -k 8 -H 32 -W 32 -p 1 -q 1 -F 4 {CHANNELS_LAST}")
    assert verify_problem(problem, inputs, model(*inputs)) <= 1
    with pytest.raises(tilewright.Error, match="wrong result: weight_gradient"):
        verify_problem(problem, inputs, model(*without(inputs, 1, 517)))


def test_float32_operands_cut_to_ten_bits_are_noticed():
    problem, model, inputs = prepare("gemm -m 16 -n 16 -k 4096")
    with pytest.raises(tilewright.Error, match="wrong result"):
        verify_problem(problem, inputs, model(*(x.astype(np.float16).astype(np.float32) for x in inputs)))


def test_a_small_result_is_checked_whole():
    problem, _, inputs = prepare("conv -n 3 -c 4 -k 6 -g 2 -H 9 -W 8 -b 1")
    for name, sample in sample_results(problem, dict(zip(problem.inputs, inputs, strict=True))).items():
        assert [list(x) for x in sample.positions] == [list(range(n)) for n in problem.outputs[name].shape]


@pytest.mark.parametrize("command", ["gemm", "gemmfp16", "gemmbfp16"])
def test_a_large_result_is_checked_at_its_corners_and_everywhere_for_nan(command):
    problem, model, inputs = prepare(f"{command} -m 5000 -n 300 -k 8")
    [output] = model(*inputs)
    assert verify_problem(problem, inputs, [output]) <= 1
    corners = [((row, column), 100) for row in (0, 4999) for column in (0, 299)]
    for (row, column), value in [*corners, *(((1234, 123), x) for x in (np.nan, -np.nan, np.inf, -np.inf))]:
        damaged = output.copy()
        damaged[row, column] = value
        with pytest.raises(tilewright.Error, match=rf"output\[{row}, {column}\]"):
            verify_problem(problem, inputs, [damaged])


def test_a_model_is_checked_against_the_interpreter():
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[3] x) => (float[3] y) { y = Sqrt(x) }'
    graph, x = import_source(read_source(onnx.parser.parse_model(text)), {}), np.float32([4, -1, 9])
    assert verify_graph(graph, [x], [np.float32([2, np.nan, 3])]) == 0
    for wrong in ([2, np.nan, 3.001], [2, 0, 3], [np.nan, np.nan, 3]):
        with pytest.raises(tilewright.Error, match="wrong result: y"):
            verify_graph(graph, [x], [np.float32(wrong)])


@pytest.mark.parametrize(
    ("line", "ways"),
    [
        (f"conv -n 2 -c 4 -k 6 -H 5 -W 3 -y 1 -x 1 {CHANNELS_LAST}", 2),
        (f"conv -n 2 -c 4 -k 6 -H 5 -W 3 -y 1 -x 1 -F 4 {CHANNELS_LAST}", 2),
        ("conv -n 2 -c 4 -k 6 -H 7 -W 8 -g 2 -u 2 -j 2 -p 1 -b 1 -F 2", 1),
        ("conv -n 2 -c 4 -k 6 -H 5 -W 4 -g 2 -u 2 -Y 1 -q 1 -b 1 -m trans -I NHWC", 1),
        ("conv -n 2 -c 2 -k 3 -! 4 -H 5 -W 6 -_ 3", 1),
        ("gemmbfp16 -m 3 -n 4 -k 5 -v 1", 1),
        ("gemm -m 3 -n 4 -k 5 -A 2", 1),
        ("gemm -m 3 -n 4 -k 5 -b 2 -C 1 -u 1 -A 2 -B 3", 1),
    ],
)
def test_torch_agrees_with_the_reference(line, ways):
    pytest.importorskip("torch")
    problem, _, inputs = prepare(line)
    peers = torch_peers(problem, "cpu")
    assert len(peers) == ways
    for peer in peers.values():
        assert verify_problem(problem, inputs, list(map(to_host, peer(*inputs)))) <= 1
