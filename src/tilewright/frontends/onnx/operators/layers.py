"""Products, convolutions and pooling."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from tilewright.errors import Error
from tilewright.frontends.onnx.node import TRANSLATORS, Node, translates
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops import arranging, contractions, convolutions, determinants, einsum, elementwise, views
from tilewright.graph.ops.elementwise import arithmetic, cast
from tilewright.graph.ops.norms import power_of_size, root
from tilewright.graph.ops.windows import Window, average_pool, max_pool, max_pool_positions
from tilewright.graph.scalar import Scalar, apply, index_value
from tilewright.graph.sizes import assume_equal, assume_nonnegative
from tilewright.indexing.expression import ONE, Index, as_index, maximum, product
from tilewright.indexing.maps import linearize

TRANSLATORS |= {"MatMul": lambda node: cast(contractions.matmul(node[0], node[1]), node[0].dtype)}


def swapped_if(x: Tensor, swaps: bool) -> Tensor:
    return arranging.move_axis(x, x.rank - 1, x.rank - 2) if swaps and x.rank > 1 else x


@translates("Gemm")
def _gemm(node: Node) -> Tensor:
    if node[1].rank != 2 or (node[0].rank != 2 and node.opset < 29):
        raise Error(f"the operands have ranks {node[0].rank} and {node[1].rank}; use matrices, or MatMul")
    left, right = (swapped_if(node[n], node.attribute(name, 0)) for n, name in enumerate(["transA", "transB"]))
    alpha, beta = (node.attribute(name, 1.0) for name in ("alpha", "beta"))
    result = contractions.scale_and_add(contractions.matmul(left, right), alpha, node.optional(2), beta)
    return cast(result, left.dtype)


@translates("Einsum")
def _einsum(node: Node) -> Tensor:
    equation = node.attribute("equation").replace(" ", "").replace("...", "*")
    given, arrow, output = equation.partition("->")

    def labels(text: str, rank: int) -> list[Hashable]:
        """The axes of an ellipsis are numbered from its end, as they broadcast."""
        before, ellipsis, after = text.partition("*")
        result: list[Hashable] = [*before, *range(len(text) - 1 - rank, 0)][: None if ellipsis else len(before)]
        if len(result := [*result, *after]) != rank or not all(x.isalpha() for x in before + after):
            raise Error(f"the term {text.replace('*', '...')!r} does not fit a tensor of rank {rank}")
        return result

    if len(texts := given.split(",")) != len(node.operands):
        raise Error(f"the equation has {len(texts)} terms for {len(node.operands)} inputs")
    terms = [einsum.Term(x, labels(text, x.rank)) for x, text in zip(node.operands, texts, strict=True)]
    if not arrow:
        output = "*" + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    if any(output.count(x) > 1 or x not in given + "*" for x in output):
        raise Error(f"each label of the output {output!r} must occur once there, and also in an input")
    unnamed = {label for term in terms for label in term.labels if isinstance(label, int)}
    return einsum.einsum(terms, labels(output, len(output) + (len(unnamed) - 1) * ("*" in output)))


@translates("Det")
def _determinant(node: Node) -> Tensor:
    elementwise.require_floats(x := node[0])
    problem = f"the input is {list(x.shape)}; it must hold square matrices"
    if x.rank < 2:
        raise Error(problem)
    assume_equal(x.shape[-1], x.shape[-2], problem)
    return determinants.determinant(x, node.label)


def padding_of(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def stated_windows(node: Node, taps: Sequence[Index], rank: int) -> list[Window]:
    """As the attributes give them, for `rank` spatial axes."""
    strides, dilations = (node.attribute(name, [1] * len(taps)) for name in ("strides", "dilations"))
    pads = list(map(as_index, node.attribute("pads", [0] * 2 * len(taps))))
    if not rank == len(taps) == len(strides) == len(dilations) == len(pads) / 2:
        raise Error(f"the input {list(node[0].shape)}, strides, dilations and pads must fit {len(taps)} spatial axes")
    round_up = bool(node.attribute("ceil_mode", 0))
    return [Window(*x, round_up) for x in zip(taps, strides, dilations, pads[:rank], pads[rank:], strict=True)]


def windows_of(node: Node, taps: Sequence[Index]) -> list[Window]:
    windows, padding = stated_windows(node, taps, node[0].rank - 2), padding_of(node)
    if padding.startswith("SAME"):
        lengths = node[0].shape[2:]
        return [w.padded_to_keep_size(n, padding == "SAME_UPPER") for w, n in zip(windows, lengths, strict=True)]
    return windows


def kernel_of(node: Node) -> list[Index]:
    return list(map(as_index, node.attribute("kernel_shape")))


def covered(window: Window, count: Index) -> Index:
    """The length that so many windows span, with their padding."""
    return (count - 1) * window.stride + window.span


@translates("Conv")
def _convolution(node: Node) -> Tensor:
    windows = windows_of(node, node[1].shape[2:])
    return convolutions.convolution(node[0], node[1], node.optional(2), windows, node.attribute("group", 1))


@translates("ConvTranspose")
def _transposed_convolution(node: Node) -> Tensor:
    x, weight, padding = node[0], node[1], padding_of(node)
    taps = [as_index(node.static(size, "a size of the filter")) for size in weight.shape[2:]]
    stated = stated_windows(node, taps, x.rank - 2)
    extras, wanted = node.attribute("output_padding", [0] * len(stated)), node.attribute("output_shape", [])
    if len(extras) != len(stated) or 0 < len(wanted) < len(stated):
        raise Error(f"output_padding and output_shape must have one size for each of {len(stated)} spatial axes")
    windows, space = [], []
    for axis, (window, count, extra) in enumerate(zip(stated, x.shape[2:], extras, strict=True)):
        whole, before = covered(window, count) + extra, window.before
        length = whole - window.before - window.after
        if wanted or padding.startswith("SAME"):
            length = as_index(wanted[axis - len(stated)]) if wanted else count * window.stride
            excess = maximum(whole - length, 0)
            before = excess // 2 if padding == "SAME_UPPER" else excess - excess // 2
        node.static(before, "the padding")
        assume_nonnegative(length, f"the padding is more than the {whole} that the windows cover")
        windows.append(dataclasses.replace(window, before=before, after=whole - extra - before - length))
        space.append(length)
    return convolutions.input_gradient(x, weight, node.optional(2), windows, node.attribute("group", 1), space)


@translates("AveragePool")
def _average_pool(node: Node) -> Tensor:
    return average_pool(node[0], windows_of(node, kernel_of(node)), bool(node.attribute("count_include_pad", 0)))


@translates("MaxPool")
def _max_pool(node: Node) -> list[Tensor]:
    x, windows = node[0], windows_of(node, kernel_of(node))
    if not node.wants(1):
        return [max_pool(x, windows)]
    order = [0, 1, *range(2, x.rank)[:: -1 if node.attribute("storage_order", 0) else 1]]
    stored = max_pool_positions(views.transpose(x, order), [windows[axis - 2] for axis in order[2:]])
    places, image = views.transpose(stored, order), product(x.shape[2:])
    indices = compute(places.shape, lambda at: places.read(at) + index_value(linearize(at[:2], x.shape[:2]) * image))
    return [max_pool(x, windows), indices]


def _window_sums(x: Tensor, function: Callable[[Scalar], Scalar], windows: Sequence[Window]) -> Tensor:
    return average_pool(arithmetic(function, cast(x, x.dtype.computed)), windows, count_padding=True, divisor=1)


@translates("LpPool")
def _norm_pool(node: Node) -> Tensor:
    x, order = node[0], node.attribute("p", 2)
    return cast(root(_window_sums(x, power_of_size(order), windows_of(node, kernel_of(node))), order), x.dtype)


@translates("LRN")
def _local_response(node: Node) -> Tensor:
    x, size = node[0], as_index(node.attribute("size"))
    alpha, beta, bias = node.attribute("alpha", 1e-4), node.attribute("beta", 0.75), node.attribute("bias", 1.0)
    windows = [Window(size, before=(size - 1) // 2, after=size // 2), *[Window(ONE)] * (x.rank - 2)]
    sums = arranging.row(_window_sums(arranging.with_unit_axis(x, 1), power_of_size(2), windows), 0, axis=1)
    divisor = arithmetic(lambda total: apply("power", total * (alpha / size.offset) + bias, beta), sums)
    return cast(arithmetic(Scalar.__truediv__, cast(x, sums.dtype), divisor), x.dtype)
