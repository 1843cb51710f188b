"""Random chains of views, broadcasts, reductions and contractions, against ONNX Runtime and PyTorch."""

import pytest
from random_graphs import RandomGraph
from random_programs import check_program
from support import check


@pytest.mark.parametrize("seed", range(40))
def test_random_graph(where, seed):
    graph = RandomGraph(seed)
    check(graph.model, where, *graph.calls, tolerance=1e-4)


@pytest.mark.parametrize("seed", [*range(60), 31128])  # the last has a product with no depth
def test_random_program(where, seed):
    check_program(seed, where)
