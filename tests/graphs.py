"""Compiling a function of Graph IR tensors, with no front end between."""

from support import assert_all_close

from tilewright import devices
from tilewright.api import build_model
from tilewright.dtypes import DType
from tilewright.graph.interpreter import interpret
from tilewright.graph.ir import Graph, Input, Tensor
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import as_index, size
from tilewright.pipeline import Options


def graph_of(function, *arrays, dynamic=False):
    """With `dynamic`, axes of one length, other than 1, share a size."""

    def extent(length):
        return size(f"n{length}") if dynamic and length != 1 else as_index(length)

    inputs = tuple(Input(f"x{n}", DType.of(x.dtype), tuple(map(extent, x.shape))) for n, x in enumerate(arrays))
    with collect_assumptions() as assumptions:
        results = function(*inputs)
    results = [results] if isinstance(results, Tensor) else results
    return Graph(inputs, {f"y{n}": result for n, result in enumerate(results)}, assumptions)


def compiled(where, graph, split="auto", **options):
    target, device = devices.resolve(where["target"], where.get("device"))
    return build_model(
        lambda _: graph, Options(target, simulated=device == devices.SIMULATOR, split=split, **options), device
    )


def check(where, function, *arrays, expected=None, dynamic=False, split="auto", tolerance=None):
    """The compiled graph agrees with the interpreter, and both with `expected`. Returns the model."""
    graph = graph_of(function, *arrays, dynamic=dynamic)
    model, interpreted = compiled(where, graph, split), interpret(graph, arrays)
    assert_all_close(model(*arrays), expected or interpreted, tolerance)
    assert_all_close(interpreted, expected or interpreted, tolerance)
    return model
