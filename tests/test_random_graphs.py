"""Random chains of views, broadcasts, reductions and contractions, against ONNX Runtime."""

import pytest
from random_graphs import RandomGraph
from support import check


@pytest.mark.parametrize("seed", range(40))
def test_random_graph(where, seed):
    graph = RandomGraph(seed)
    check(graph.model, where, *graph.calls, tolerance=1e-4)
