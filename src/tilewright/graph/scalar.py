"""Scalar expressions: the body of a structured op.

Nodes are interned, so a body is a DAG in which equal values are shared. Reductions are nodes too, which makes
fusion plain substitution. A softmax fused into one op reads

    exp(x[i, j] - m) / reduce(add, k, exp(x[i, k] - m))    where m = reduce(maximum, l, x[i, l])

Every node is safe to evaluate anywhere: a load carries its own bounds, and gives zero outside them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, TypeAlias

import numpy as np

from tilewright.arithmetic import COMPARISONS, calculate
from tilewright.dtypes import Array, DType
from tilewright.indexing import expression
from tilewright.indexing.expression import ZERO, Index, Substitution, Symbol, as_index
from tilewright.indexing.interning import Interned
from tilewright.indexing.maps import Bound, Bounds, IndexMap, Shape, open_bounds, symbols_of

ScalarLike: TypeAlias = "Scalar | float"
Transform: TypeAlias = "Callable[[Scalar], Scalar]"


class Source(Protocol):
    """What a load reads: a tensor, or after dispatch creation a flat buffer."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...


class Scalar(metaclass=Interned):
    dtype: DType

    @property
    def children(self) -> tuple[Scalar, ...]:
        return ()

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The sizes and the free variables."""
        return self._inherited_symbols()

    @cached_property
    def descendants(self) -> tuple[Scalar, ...]:
        """Each once, children first. The passes ask for those of the same roots again and again."""
        found: dict[Scalar, None] = {}
        stack = [(self, iter(self.children))]
        while stack:
            for child in stack[-1][1]:
                if child not in found:
                    stack.append((child, iter(child.children)))
                    break
            else:
                found[stack.pop()[0]] = None
        return tuple(found)[:-1]

    @cached_property
    def depth(self) -> int:
        """The length of the longest chain of reductions in which each needs the one before."""
        return max((child.depth for child in self.children), default=0) + isinstance(self, Reduction)

    def _inherited_symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(child.symbols for child in self.children))

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        """This node with its children transformed, and `values` put into its own indices."""
        return self

    def __add__(self, other: ScalarLike) -> Scalar:
        return apply("add", self, other)

    def __sub__(self, other: ScalarLike) -> Scalar:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Scalar:
        return apply("subtract", other, self)

    def __mul__(self, other: ScalarLike) -> Scalar:
        return apply("multiply", self, other)

    def __truediv__(self, other: ScalarLike) -> Scalar:
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Scalar:
        return apply("divide", other, self)

    def __neg__(self) -> Scalar:
        return apply("negate", self)

    def __lt__(self, other: ScalarLike) -> Scalar:
        return apply("less", self, other)

    def __gt__(self, other: ScalarLike) -> Scalar:
        return apply("less", other, self)

    def __and__(self, other: Scalar) -> Scalar:
        return apply("and", self, other)

    def __or__(self, other: Scalar) -> Scalar:
        return apply("or", self, other)

    def __invert__(self) -> Scalar:
        return apply("xor", self, True)

    def equals(self, other: ScalarLike) -> Scalar:
        return apply("equal", self, other)


@dataclass(eq=False)
class Literal(Scalar):
    dtype: DType
    bits: bytes  # not a number, or 0.0 and -0.0 would be interned as one

    @property
    def value(self) -> Array:
        return np.frombuffer(self.bits, self.dtype.numpy).reshape(())


@dataclass(eq=False)
class IndexValue(Scalar):
    index: Index
    dtype = DType.INT64

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.index.symbols

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return index_value(self.index.substitute(values))


@dataclass(eq=False)
class Within(Scalar):
    """Whether all the bounds hold."""

    bounds: Bounds
    dtype = DType.BOOL

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.bounds)

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return within(bound.substitute(values) for bound in self.bounds)


@dataclass(eq=False)
class Load(Scalar):
    """One element. A gather binds variables of its map to computed values, which must lie in their ranges."""

    source: Source
    map: IndexMap
    lookups: tuple[tuple[Symbol, Scalar], ...]

    def __post_init__(self) -> None:
        self.dtype = self.source.dtype

    @property
    def children(self) -> tuple[Scalar, ...]:
        return tuple(value for _, value in self.lookups)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return (self.map.symbols | self._inherited_symbols()) - {symbol for symbol, _ in self.lookups}

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        lookups = tuple((symbol, transform(value)) for symbol, value in self.lookups)
        return Load(self.source, self.map.substitute(values) if values else self.map, lookups)


@dataclass(eq=False)
class Apply(Scalar):
    """An operation of `tilewright.arithmetic`."""

    operation: str
    dtype: DType
    operands: tuple[Scalar, ...]

    def __post_init__(self) -> None:
        _ = self.symbols, self.depth  # now, from the operands' own: left until asked for, a long chain would recurse

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.operands

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return _fold(self.operation, self.dtype, tuple(map(transform, self.operands)))


@dataclass(eq=False)
class Check(Scalar):
    """The value of `condition`. Where it is false and the bounds hold, the call ends in an error."""

    condition: Scalar
    bounds: Bounds
    message: str
    dtype = DType.BOOL

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.condition,)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.condition.symbols | symbols_of(self.bounds)

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return check(transform(self.condition), self.message, (bound.substitute(values) for bound in self.bounds))


class Reduction(Scalar):
    """A node that binds loops of its own."""

    combiner: str
    loops: tuple[Symbol, ...]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return (self._inherited_symbols() | symbols_of(loop.extent for loop in self.loops)) - set(self.loops)

    def over(self, loops: tuple[Symbol, ...], transform: Transform) -> Reduction:
        raise NotImplementedError

    def rebuild(self, transform: Transform, values: Substitution) -> Scalar:
        return self.over(self.loops, transform)


@dataclass(eq=False)
class Reduce(Reduction):
    combiner: str
    loops: tuple[Symbol, ...]
    operand: Scalar

    def __post_init__(self) -> None:
        self.dtype = self.operand.dtype

    @property
    def children(self) -> tuple[Scalar, ...]:
        return (self.operand,)

    def over(self, loops: tuple[Symbol, ...], transform: Transform) -> Reduction:
        return Reduce(self.combiner, loops, transform(self.operand))


@dataclass(eq=False)
class Contract(Reduction):
    """The sum of `left * right` in float32, or for bytes in int32. The operands keep the types that hardware needs."""

    loops: tuple[Symbol, ...]
    left: Scalar
    right: Scalar
    combiner = "add"

    def __post_init__(self) -> None:
        self.dtype = DType.FLOAT32 if self.left.dtype.is_float else DType.INT32

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.left, self.right

    def over(self, loops: tuple[Symbol, ...], transform: Transform) -> Reduction:
        return Contract(loops, transform(self.left), transform(self.right))

    def as_reduce(self) -> Reduce:
        return Reduce("add", self.loops, cast(self.left, self.dtype) * cast(self.right, self.dtype))


def literal(value: float | Array, dtype: DType) -> Literal:
    return Literal(dtype, calculate("cast", dtype, np.asarray(value)).tobytes())


def index_value(index: Index) -> Scalar:
    return IndexValue(index) if index.constant is None else literal(index.constant, DType.INT64)


def index_of(value: Scalar) -> Index | None:
    """The index that an integer scalar is known to equal."""
    if isinstance(value, Literal) and not value.dtype.is_float:
        return as_index(int(value.value))
    return value.index if isinstance(value, IndexValue) else None


def within(bounds: Iterable[Bound]) -> Scalar:
    bounds = open_bounds(bounds)
    if any(bound.never_holds for bound in bounds):
        return FALSE
    return Within(bounds) if bounds else TRUE


def check(condition: Scalar, message: str, bounds: Iterable[Bound] = ()) -> Scalar:
    return TRUE if condition is TRUE else Check(condition, open_bounds(bounds), message)


def apply(operation: str, *operands: ScalarLike) -> Scalar:
    """Python numbers take the type of the other operands."""
    dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Scalar))
    scalars = tuple(operand if isinstance(operand, Scalar) else literal(operand, dtype) for operand in operands)
    return _fold(operation, DType.BOOL if operation in COMPARISONS else dtype, scalars)


def select(condition: Scalar, chosen: ScalarLike, otherwise: ScalarLike) -> Scalar:
    return apply("select", condition, chosen, otherwise)


def cast(value: Scalar, dtype: DType) -> Scalar:
    return _fold("cast", dtype, (value,))


def bitcast(value: Scalar, dtype: DType) -> Scalar:
    return _fold("bitcast", dtype, (value,))


def _fold(operation: str, dtype: DType, operands: tuple[Scalar, ...]) -> Scalar:
    first = operands[0]
    if operation == "cast":
        if first.dtype is dtype:
            return first
        was_widened = isinstance(first, Apply) and first.operation == "cast" and first.dtype is dtype.computed
        if was_widened and first.children[0].dtype is dtype:
            return first.children[0]
    if operation == "select" and isinstance(first, Literal):
        return operands[1 if first.value else 2]
    values = [operand.value for operand in operands if isinstance(operand, Literal)]
    if len(values) == len(operands):
        return literal(calculate(operation, dtype, *values), dtype)
    if len(operands) == 2 and first.dtype is DType.INT64:
        left, right = map(index_of, operands)
        if left and right and (folded := _fold_sizes(operation, left, right)):
            return folded
    return Apply(operation, dtype, operands)


def _fold_sizes(operation: str, left: Index, right: Index) -> Scalar | None:
    """Arithmetic on sizes stays symbolic, so that a computed shape can be the shape of a tensor."""
    if operation in COMPARISONS:
        above, below = right.is_below(left), left.is_below(right)
        holds, fails = {
            "equal": (left is right, above or below),
            "less": (below, (left - right).is_nonnegative),
            "less_equal": ((right - left).is_nonnegative, above),
        }[operation]
        return TRUE if holds else FALSE if fails else None
    if left.variables or right.variables:
        return None
    if operation == "divide" and left.is_nonnegative and right.is_nonnegative and right is not ZERO:
        return index_value(left // right)
    return index_value(_SIZE_ARITHMETIC[operation](left, right)) if operation in _SIZE_ARITHMETIC else None


_SIZE_ARITHMETIC: dict[str, Callable[[Index, Index], Index]] = {
    "add": Index.__add__,
    "subtract": Index.__sub__,
    "multiply": Index.__mul__,
    "minimum": expression.minimum,
    "maximum": expression.maximum,
}
TRUE, FALSE = literal(True, DType.BOOL), literal(False, DType.BOOL)


def walk(*roots: Scalar) -> Iterable[Scalar]:
    """Every node once, children first."""
    nodes = [node for root in roots for node in (*root.descendants, root)]
    return nodes if len(roots) == 1 else dict.fromkeys(nodes)


def loads(*roots: Scalar) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]


def reductions(*roots: Scalar) -> list[Reduction]:
    return [node for node in walk(*(root for root in roots if root.depth)) if isinstance(node, Reduction)]


def rewrite(root: Scalar, rule: Transform) -> Scalar:
    """Apply `rule` to every node, after its children."""
    results: dict[Scalar, Scalar] = {}
    for node in walk(root):
        changed = tuple(map(results.__getitem__, node.children)) != node.children
        results[node] = rule(node.rebuild(results.__getitem__, {}) if changed else node)
    return results[root]


def _rebuild(root: Scalar, settled: Callable[[Scalar], Scalar | None], values: Substitution) -> Scalar:
    """From the nodes that are settled upwards. Without recursion, as a chain of ops may be long."""
    results: dict[Scalar, Scalar] = {}
    stack = [(root, False)]
    while stack:
        node, has_children = stack.pop()
        if has_children:
            results[node] = node.rebuild(results.__getitem__, values)
        elif node not in results:
            if (result := settled(node)) is None:
                stack += (node, True), *((child, False) for child in node.children)
            else:
                results[node] = result
    return results[root]


def replace(root: Scalar, replacements: dict[Scalar, Scalar]) -> Scalar:
    """Swap whole nodes, outermost first."""
    return _rebuild(root, replacements.get, {}) if replacements else root


def substitute(root: Scalar, values: Substitution) -> Scalar:
    return _rebuild(root, lambda node: node if node.symbols.isdisjoint(values) else None, values)


def with_lookups(root: Scalar, lookups: tuple[tuple[Symbol, Scalar], ...]) -> Scalar:
    """Each load that uses one of the variables binds it."""

    def rule(node: Scalar) -> Scalar:
        if not isinstance(node, Load):
            return node
        return Load(node.source, node.map, (*node.lookups, *(x for x in lookups if x[0] in node.map.symbols)))

    return rewrite(root, rule) if lookups else root


def restrict(root: Scalar, bounds: Bounds) -> Scalar:
    """`root` where the bounds hold. Elsewhere its value is arbitrary, but it reads and reports nothing."""

    def rule(node: Scalar) -> Scalar:
        if isinstance(node, Load):
            return Load(node.source, node.map.restrict(bounds), node.lookups)
        return check(node.condition, node.message, node.bounds + bounds) if isinstance(node, Check) else node

    return rewrite(root, rule) if bounds else root


def masked(root: Scalar, bounds: Bounds, fill: float = 0) -> Scalar:
    """`root` where the bounds hold, and `fill` elsewhere."""
    root = restrict(root, bounds)
    return root if fill == 0 and isinstance(without_casts(root), Load) else select(within(bounds), root, fill)


def without_casts(value: Scalar) -> Scalar:
    while isinstance(value, Apply) and value.operation == "cast":
        value = value.operands[0]
    return value
