"""The printer and the verifier of Graph IR."""

from collections import Counter
from collections.abc import Callable, Iterable

from tilewright.arithmetic import COMPARISONS, OPERATIONS
from tilewright.dtypes import DType
from tilewright.errors import verify_that
from tilewright.graph import scalar
from tilewright.graph.folds import Aggregate, Scan, Search
from tilewright.graph.ir import Assembled, Constant, Graph, Input, Piece, Structured
from tilewright.graph.scalar import Apply, Check, Contract, IndexValue, Literal, Load, Reduction, Scalar, Source, Within
from tilewright.indexing.expression import Symbol
from tilewright.indexing.maps import extents


def format_loops(loops: Iterable[Symbol]) -> str:
    return ", ".join(f"{loop} < {loop.extent}" for loop in loops)


def format_scalar(root: Scalar, name_of: Callable[[Source], str] = lambda source: source.name) -> str:
    """One line. A value with several users is named once, after `where`."""
    users = Counter(child for node in scalar.walk(root) for child in node.children)
    texts: dict[Scalar, str] = {}
    shared: list[str] = []
    for node in scalar.walk(root):
        operands = ", ".join(texts[child] for child in node.children)
        match node:
            case Literal():
                text = str(node.value)
            case IndexValue():
                text = f"index({node.index})"
            case Within():
                text = " and ".join(map(str, node.bounds))
            case Load():
                text = f"{name_of(node.source)}{node.map}"
                text += "".join(f"{{{symbol} = {texts[value]}}}" for symbol, value in node.lookups)
            case Apply():
                text = f"{node.dtype if node.operation == 'cast' else node.operation}({operands})"
            case Check():
                text = f"check({operands})"
            case Scan():
                text = f"scan_{node.combiner}({format_loops(node.loops)}, up to {node.last}: {operands})"
            case Search():
                text = f"search({format_loops([node.position])}: {operands})"
            case Reduction():
                kind = "contract" if isinstance(node, Contract) else f"reduce_{node.combiner}"
                text = f"{kind}({format_loops(node.loops)}: {operands})"
                text += f"[{node.part}]" if isinstance(node, Aggregate) else ""
            case _:
                text = f"{node}({operands})" if operands else str(node)
        if users[node] > 1 and node.children:
            shared.append(f"v{len(shared)} = {text}")
            text = f"v{len(shared) - 1}"
        texts[node] = text
    return texts[root] + (" where " + "; ".join(shared) if shared else "")


def _format_piece(piece: Piece, names: dict[Source, str]) -> str:
    lookups = "".join(f"{{{symbol} = {names[tensor]}}}" for symbol, tensor in piece.lookups)
    combiner = f" by {piece.combiner}" if piece.combiner else ""
    return f"{names[piece.tensor]}{list(piece.axes)} at {list(piece.place)}{lookups}{combiner}"


def format_graph(graph: Graph) -> str:
    tensors = list(dict.fromkeys([*graph.inputs, *graph.tensors()]))
    names: dict[Source, str] = {tensor: f"%{number}" for number, tensor in enumerate(tensors)}
    lines = [f"assume {assumption} >= 0" for assumption in graph.assumptions]
    for tensor in tensors:
        if isinstance(tensor, Structured):
            definition = f"[{format_loops(tensor.axes)}] = {format_scalar(tensor.body, names.__getitem__)}"
        elif isinstance(tensor, Assembled):
            pieces = (_format_piece(piece, names) for piece in tensor.pieces)
            definition = f"{list(tensor.shape)} = assemble({'; '.join(pieces)})"
        else:
            definition = f"{list(tensor.shape)} = {'constant' if isinstance(tensor, Constant) else 'input'}"
        lines.append(f"{names[tensor]}: {tensor.dtype}{definition}  # {tensor.name!r}")
    lines += (f"output {name!r} = {names[tensor]}" for name, tensor in graph.outputs.items())
    return "\n".join([*lines, *(f"{name!r} overwrites {names[tensor]}" for name, tensor in graph.overwrites.items())])


def verify_scalar(root: Scalar, in_scope: Iterable[Symbol]) -> None:
    unbound = {symbol for symbol in root.symbols if not symbol.is_size} - set(in_scope)
    verify_that(not unbound, f"{unbound} are used outside their loops")
    for node in scalar.walk(root):
        types = [child.dtype for child in node.children]
        if isinstance(node, Load):
            verify_that(len(node.map.indices) == len(node.source.shape), f"{node.map} has the wrong rank")
        elif isinstance(node, Contract):
            is_of_floats = types[0] is types[1] and types[0].computed is node.dtype
            verify_that(is_of_floats or set(types) == {DType.INT8, DType.UINT8}, f"a contraction of {types}")
        elif isinstance(node, Apply) and node.operation not in ("cast", "bitcast"):
            verify_that(node.operation in OPERATIONS, f"unknown operation {node.operation}")
            if node.operation == "select":
                verify_that(types.pop(0) is DType.BOOL, "select needs a condition")
            else:
                verify_that(types[0] is types[0].computed, f"{node.operation} on {types[0]}, which is only stored")
            result = DType.BOOL if node.operation in COMPARISONS else types[0]
            verify_that(len(set(types)) == 1 and node.dtype is result, f"{node.operation} of {types} is {node.dtype}")


def verify_graph(graph: Graph) -> None:
    sizes = {symbol for tensor in graph.inputs for extent in tensor.shape for symbol in extent.symbols}
    for name, old in graph.overwrites.items():
        new = graph.outputs[name]
        verify_that((new.dtype, new.shape) == (old.dtype, old.shape), f"{name!r} does not fit in {old.name!r}")
    for tensor in graph.tensors():
        verify_that(all(extent.symbols <= sizes for extent in tensor.shape), f"no input gives {tensor.shape}")
        verify_that(not isinstance(tensor, Input) or tensor in graph.inputs, f"{tensor.name!r} is not an input")
        if isinstance(tensor, Structured):
            verify_scalar(tensor.body, tensor.axes)
        elif isinstance(tensor, Assembled):
            for piece in tensor.pieces:
                fits = all(extents(piece.axes) == x.shape for x in piece.operands) and len(piece.place) == tensor.rank
                verify_that(fits, f"a piece of {tensor.name!r} does not fit its place")
