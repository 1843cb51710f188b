"""`precision="bf16"`: contractions take bfloat16 operands. All arithmetic and every sum stay in float32."""

from tilewright.dispatch.chain import products_in
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Graph, Structured, Tensor
from tilewright.graph.scalar import Contract, Load, Scalar
from tilewright.targets import Target


def narrow_contractions(graph: Graph, dtype: DType, target: Target) -> Graph:
    """Runs on a fused graph, so only tensors that are stored get rounded."""

    def stays_wide(op: Structured) -> bool:
        return target.is_cpu and bool(products_in(op.body))  # a CPU's chains multiply in float32

    ops = [tensor for tensor in graph.tensors() if isinstance(tensor, Structured)]
    ops = [op for op in ops if not stays_wide(op)]
    contractions = {op: [node for node in scalar.reductions(op.body) if isinstance(node, Contract)] for op in ops}
    operands = {
        side.source
        for nodes in contractions.values()
        for node in nodes
        for side in node.children
        if isinstance(side, Load)
    }
    outputs = set(graph.outputs.values())
    # Graph.transform hands the rule a rebuilt op, which keeps the axes of the original.
    is_operand = {op.axes: op in operands for op in ops if op not in outputs and op.axes}

    def narrow_node(node: Scalar) -> Scalar:
        if isinstance(node, Contract) and node.left.dtype is DType.FLOAT32:
            return node.over(node.loops, lambda operand: scalar.cast(operand, dtype))
        return node

    def narrow_op(op: Structured) -> Tensor:
        body = op.body if stays_wide(op) else scalar.rewrite(op.body, narrow_node)
        if (
            op.dtype is DType.FLOAT32
            and op.axes in is_operand
            and (is_operand[op.axes] or _is_already_rounded(body, dtype))
        ):
            body = scalar.cast(body, dtype)
        return Structured(op.axes, body, op.name)

    return graph.transform(narrow_op)


def _is_already_rounded(body: Scalar, dtype: DType) -> bool:
    """Whether this is a contraction that adds in nothing precise, such as a residual stream or a mask."""
    has_contraction = any(isinstance(node, Contract) for node in scalar.reductions(body))
    return has_contraction and all(
        load.dtype is dtype or isinstance(load.source, Constant) for load in scalar.loads(body)
    )
