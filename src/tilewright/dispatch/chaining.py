"""Keeps the middle of two contractions on chip, by nesting the first inside the second.

    t[i, k] = contract(c: x[i, c], a[k, c])
    u[i, k] = gelu(t[i, k])                   ->    v[i, j] = contract(k: gelu(contract(c: x[i, c], a[k, c])), b[k, j])
    v[i, j] = contract(k: u[i, k], b[k, j])

That is a narrow MLP. With a softmax in the middle it is attention, whose division moves out behind the sum. The
gradients of attention have two products in the middle, which each reader computes again. A middle that must be stored
for any other reader is left alone.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TypeGuard

from tilewright.dispatch.chain import MOST_PRODUCTS, WIDEST, fits, products_in
from tilewright.dispatch.ir import windows_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Graph, Structured, Tensor, compute, new_loops, tensor_of
from tilewright.graph.ops.elementwise import is_nan
from tilewright.graph.ops.views import with_axis
from tilewright.graph.scalar import Apply, Contract, Literal, Load, Reduce, Scalar, select
from tilewright.graph.softmax import Part, Relative, Softmax
from tilewright.indexing.expression import ONE, ZERO, Index
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import Bound, trip_count
from tilewright.targets import Target

_HUGE_MIDDLE = 8  # times as wide as the ends
_LONGEST_MIDDLE = 24  # ops between the two contractions


def chain_contractions(graph: Graph, target: Target, operand_type: DType | None) -> Graph:
    """`operand_type` is what float32 operands may be narrowed to."""
    operands = _Operands(target, None if target.is_cpu else operand_type)
    links: dict[Tensor, _Link] = {
        op: link for op in graph.tensors() if isinstance(op, Structured) and (link := _link(op, operands))
    }
    while True:
        stored = _needed(graph, links)
        if not (spoiled := [op for op in links if op in stored and not stored.isdisjoint(links[op].products)]):
            break
        # Dropping one link may free another to be used, so those whose middle is itself a chain go first.
        for op in [op for op in spoiled if not links.keys().isdisjoint(links[op].products)] or spoiled:
            del links[op]
    if not (bodies := {op: link.body for op, link in links.items() if op in stored}):
        return graph
    return graph.transform(operands.convert, bodies)


@dataclass
class _Operands:
    """Operands go to the matrix unit as they lie in memory, so any narrowing is done before."""

    target: Target
    narrow_type: DType | None

    def type_for(self, dtype: DType) -> DType:
        return self.narrow_type or dtype if dtype is DType.FLOAT32 else dtype

    def __post_init__(self) -> None:
        self._converted = functools.cache(lambda x, dtype: compute(x.shape, lambda at: scalar.cast(x.read(at), dtype)))

    def convert(self, op: Structured) -> Tensor:
        if not products_in(op.body):
            return op

        def stored(side: Scalar) -> Scalar:
            dtype = self.type_for(side.dtype)
            if side.dtype is dtype or not isinstance(side, Load):
                return scalar.cast(side, dtype)
            converted = self._converted(tensor_of(side), dtype)
            converted.name = side.source.name
            return Load(converted, side.map, ())

        body = scalar.rewrite(op.body, lambda x: x.over(x.loops, stored) if isinstance(x, Contract) else x)
        return Structured(op.axes, body, op.name)


@dataclass
class _Link:
    """A new body for an op that sums over `keys`, under construction."""

    keys: Loops
    body: Scalar = scalar.FALSE
    products: set[Tensor] = field(default_factory=set)
    softmaxes: dict[Scalar, Part] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._inlined: dict[Load, Scalar] = {}

    def inline(self, root: Scalar, steps: int = _LONGEST_MIDDLE) -> Scalar:
        """With the ops put in that lead from a product to `root`."""
        for load in scalar.loads(root):
            if load not in self._inlined:
                self._inlined[load] = self._inline_load(load, steps) or load
        return scalar.replace(root, {load: self._inlined[load] for load in scalar.loads(root)})

    def _inline_load(self, load: Load, steps: int) -> Scalar | None:
        op = load.source
        if not steps or not isinstance(op, Structured) or load.lookups or load.map.bounds:
            return None
        if self.keys[-1] not in load.symbols:
            return None
        if isinstance(op, Softmax):
            return self._inline_softmax(op, load, steps)
        nodes = scalar.reductions(op.body)
        if len(nodes) > 1 or not all(isinstance(node, Contract) for node in nodes):
            return None
        element = op.element(load.map)
        if nodes:
            (node,) = scalar.reductions(element)
            if not isinstance(node, Contract) or not (product := self._as_product(node)):
                return None
            self.products.add(op)
            return scalar.replace(element, {node: product})
        inlined = self.inline(element, steps - 1)
        return None if inlined is element else inlined

    def _as_product(self, node: Contract) -> Contract | None:
        """With the operand that stays for all keys on the left."""
        still, moving = sorted(node.children, key=lambda side: self.keys[-1] in side.symbols)
        is_matrix = len(node.loops) == 1 and _fits_a_tile(node.loops[0].extent) and not windows_of(node)
        fits = is_matrix and _is_operand(still) and _is_operand(moving) and still.symbols.isdisjoint(self.keys)
        return Contract(node.loops, still, moving) if fits else None

    def _inline_softmax(self, op: Softmax, load: Load, steps: int) -> Scalar | None:
        others = with_axis(load.map.indices, op.axis)
        is_whole_row = self.keys == (load.map.indices[op.axis],) and self.keys[0].extent is op.shape[op.axis]
        if not is_whole_row or any(self.keys[0] in index.symbols for index in others):
            return None
        score = scalar.cast(op.scores.read(load.map.indices), DType.FLOAT32)
        if (inlined := self.inline(score, steps - 1)) is score:
            return None
        self.softmaxes[Relative(inlined)] = op.part
        return scalar.cast(Relative(inlined), op.dtype)


def _fits_a_tile(length: Index) -> bool:
    """A tile takes all of it, so a bound on a dynamic length is not enough."""
    return 0 < (length.constant or 0) <= WIDEST


def _is_operand(side: Scalar) -> TypeGuard[Load]:
    return isinstance(side, Load) and not side.lookups


def _link(op: Structured, operands: _Operands) -> _Link | None:
    if isinstance(op, Softmax) and op.part in (Part.PEAK, Part.TOTAL):
        return _link_statistic(op, operands)
    nodes = scalar.reductions(op.body)
    if len(nodes) != 1 or not isinstance(node := nodes[0], Contract) or windows_of(node):
        return None
    for middle, value in (node.left, node.right), (node.right, node.left):
        link, columns = _Link(node.loops), trip_count(x for x in op.axes if x not in middle.symbols)
        if _is_operand(middle) and _is_operand(value) and _fits_a_tile(columns):
            weights = link.inline(middle)
            products = [x for x in scalar.reductions(weights) if isinstance(x, Contract)]
            # A gate for a whole image, say, would be computed again for each of its pixels.
            if any(product.size.is_below(tensor_of(middle).size) for product in link.products):
                continue
            if _pays(link, products, value, columns, operands) and (total := _weighted_sum(link, weights, value)):
                link.body = scalar.replace(op.body, {node: total})
                return link
    return None


def _pays(link: _Link, products: list[Contract], value: Scalar, columns: Index, operands: _Operands) -> bool:
    """A middle that is narrower than the ends costs little to store. Without a matrix instruction arithmetic is the
    limit, and fusing only saves memory."""
    types = {operands.type_for(side.dtype) for side in (value, *(product.left for product in products))}
    if not 0 < len(products) <= MOST_PRODUCTS or len(types) > 1:
        return False
    keys, ends = trip_count(link.keys), (columns, *(product.loops[0].extent for product in products))
    if not fits(operands.target, next(iter(types)), ends[1:], ends[:1]):
        return False
    if operands.target.is_cpu and link.softmaxes:
        return True
    if operands.target.is_cpu and any(isinstance(load.source, Constant) for load in scalar.loads(value, *products)):
        return False  # only a contraction of its own has them packed
    if not operands.target.matrix_for(*types):
        return not any(keys.is_below(end * _HUGE_MIDDLE) for end in ends)
    return bool(link.softmaxes) or not any(map(keys.is_below, ends))


def _link_statistic(op: Softmax, operands: _Operands) -> _Link | None:
    link = _Link(new_loops([op.scores.shape[op.axis]]))
    at = with_axis([ZERO if axis.extent is ONE else axis for axis in op.axes], op.axis, *link.keys)
    score = link.inline(op.scores.read(at))
    if not 0 < len(scalar.reductions(score)) <= MOST_PRODUCTS or link.softmaxes or link.keys[0].extent is ONE:
        return None
    products = scalar.reductions(score)
    depths = [product.loops[0].extent for product in products]
    if not fits(operands.target, operands.type_for(products[0].children[0].dtype), depths, []):
        return None
    link.body = (
        Reduce("maximum", link.keys, score) if op.part is Part.PEAK else Reduce("add", link.keys, Relative(score))
    )
    return link


def _weighted_sum(link: _Link, weights: Scalar, value: Scalar) -> Scalar | None:
    if not link.softmaxes:
        return Contract(link.keys, weights, value)
    (relative, part), *others = link.softmaxes.items()
    # Exporters follow a softmax with a test for NaN, to give zeros for a row that is all masked.
    guards = {
        x: x.children[2] for x in scalar.walk(weights) if _replaces_nan(x) and _is_linear(x.children[2], relative)
    }
    weights = scalar.replace(weights, guards)
    if others or not _is_linear(weights, relative):
        return None
    # A row that is all masked has NaN weights. What replaces them by zeros must also come after the division.
    masks = [x for x in scalar.walk(weights) if isinstance(x, Apply) and x.operation == "select"]
    if part is Part.WEIGHTS and not guards and (masks := [x for x in masks if relative in scalar.walk(x)]):
        condition, *sides = masks[-1].operands
        kept = [side for side in sides if not _is_zero(side)]
        if len(kept) > 1 or not condition.symbols.isdisjoint(link.keys):
            return None
        rest = _weighted_sum(link, scalar.replace(weights, {masks[-1]: kept[0]}), value)
        return rest and select(
            condition, *(rest if side is kept[0] else scalar.literal(0, rest.dtype) for side in sides)
        )
    total, weighted = Reduce("add", link.keys, relative), Contract(link.keys, weights, value)
    if guards:
        return select(total > 0, weighted * (1 / total), 0)
    is_empty = total.equals(0) if part is Part.WEIGHTS_OR_ZEROS else ~scalar.within([Bound(ZERO, link.keys[0].extent)])
    return weighted * select(is_empty, 0, 1 / total)


def _is_zero(node: Scalar) -> bool:
    return isinstance(node, Literal) and not node.value


def _replaces_nan(node: Scalar) -> bool:
    if not isinstance(node, Apply) or node.operation != "select":
        return False
    condition, chosen, otherwise = node.operands
    return _is_zero(chosen) and otherwise.dtype.is_float and condition is is_nan(scalar.cast(otherwise, DType.FLOAT32))


def _is_linear(node: Scalar, relative: Scalar) -> bool:
    """Whether scaling `relative` scales `node` alike."""
    if node is relative or _is_zero(node):
        return True
    if not isinstance(node, Apply) or not node.dtype.is_float:
        return False
    varying = [relative in scalar.walk(operand) for operand in node.operands]
    if node.operation == "select":
        return not varying[0] and all(_is_linear(operand, relative) for operand in node.operands[1:])
    allowed = {"cast": [[True]], "multiply": [[True, False], [False, True]], "divide": [[True, False]]}
    return varying in allowed.get(node.operation, []) and _is_linear(node.operands[varying.index(True)], relative)


def _needed(graph: Graph, links: dict[Tensor, _Link]) -> set[Tensor]:
    """The tensors that the outputs would still need."""
    needed = set(graph.outputs.values())
    for tensor in reversed(graph.tensors()):
        if tensor in needed:
            needed.update(map(tensor_of, scalar.loads(links[tensor].body)) if tensor in links else tensor.operands)
    return needed
