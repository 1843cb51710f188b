import pytest

from tilewright.config import split_tables
from tilewright.config.split_tables import PARAMETER_SETS, ArgumentSearch, Convolution, OuterReduction, Product
from tilewright.dispatch.formation import form_dispatches, separate_outputs
from tilewright.dispatch.fusion import fuse
from tilewright.dispatch.storage import choose_storage
from tilewright.dtypes import DType
from tilewright.graph.ir import Graph, Input
from tilewright.graph.ops.reductions import reduce
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import as_index, size
from tilewright.sources import import_source, read_source
from tilewright.targets import SM_90A


@pytest.mark.parametrize(
    ("nest", "high", "low"),
    [
        (OuterReduction((16, 48, 32)), (1, 6, 32), (1, 6, 32)),
        (OuterReduction((1023,)), None, None),
        (Convolution((32, 25, 25), 2376, 256, 9, 1, False), None, None),
        (Convolution((3, 3, 2376), 256, 32, 625, 1, True), None, None),
        (Convolution((12, 235, 363), 56, 56, 9, 4, False), (1, 47, 363), (1, 47, 363)),
        (Convolution((5, 235, 363), 56, 56, 9, 4, False), (1, 235, 363), (1, 47, 363)),
        (Convolution((16, 48, 32), 96, 96, 3, 1, False), (1, 48, 32), (2, 48, 32)),
        (Convolution((3, 3, 4096), 32, 1, 64, 1, True), (3, 3, 32), (3, 3, 32)),  # channels are cut first
        (Product((16, 24, 16), 1, 192, 64), (1, 6, 16), (2, 24, 16)),
        (Product((10, 118, 182), 1, 896, 448), (1, 118, 182), (1, 118, 182)),
        (Product((4096,), 1, 4096, 4096), None, None),
        (Product((65536,), 1, 1000, 1000), (8192,), (8192,)),  # no row applies
        (Product((20011,), 1, 64, 64), (20011,), (20011,)),  # a prime has no shares
        (Product((2**20,), 1, 256, 256), (8192,), None),  # an eighth is more than the largest tile
        (ArgumentSearch((3000,)), (1500,), (1500,)),
        (ArgumentSearch((65537,)), (65537,), (65537,)),
        (ArgumentSearch((1000,)), None, None),
    ],
)
def test_tiles(nest, high, low):
    assert [split_tables.reduction_tiles(nest, name) for name in PARAMETER_SETS] == [high, low]


def only_dispatch(graph):
    graph = fuse(separate_outputs(graph), SM_90A)
    [call] = form_dispatches(graph, choose_storage(graph, SM_90A))
    return call.dispatch


@pytest.mark.parametrize(
    ("flags", "nest", "counts"),
    [
        (
            "-n 5 -c 224 -k 224 -g 4 -H 470 -W 725 -u 2 -v 2 -p 1 -q 1 -F 4",
            Convolution((5, 235, 363), 56, 56, 9, 4, False),
            [5, 25],
        ),
        ("-n 16 -c 64 -k 96 -H 32 -W 32 -F 4", Convolution((16, 30, 30), 96, 64, 9, 1, False), [16, 8]),
        ("-n 2 -c 4096 -k 32 -H 8 -W 8 -p 1 -q 1 -F 1", Convolution((3, 3, 4096), 32, 2, 64, 1, True), [128, 128]),
        ("-n 16 -c 64 -k 192 -H 24 -W 16 -y 1 -x 1 -F 4", Product((6144,), 1, 192, 64), [64, 8]),
        ("-n 16 -c 96 -k 96 -g 96 -p 1 -q 1 -F 4", None, [1, 1]),
    ],
)
def test_convolution_dispatches(flags, nest, counts):
    dispatch = only_dispatch(import_source(read_source(f"convbfp16 {flags} -I NHWC -f NHWC -O NHWC"), {}))
    assert split_tables.describe(dispatch) == nest
    assert [split_tables.split_count(dispatch, name) for name in PARAMETER_SETS] == counts


@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [((4096, 96), 0, 64), ((96, 4096), 1, 1), ((size("rows"), 96), 0, 1), ((4096, size("columns")), 0, 1)],
)
def test_only_static_outer_sums_are_split(shape, axis, count):
    x = Input("x", DType.FLOAT32, tuple(map(as_index, shape)))
    with collect_assumptions():
        graph = Graph((x,), {"y": reduce("add", x, [axis], keep_axes=False)})
    assert split_tables.split_count(only_dispatch(graph), "high-parallelism") == count
