"""Graph IR.

    graph  = inputs, named outputs, assumptions about sizes
    tensor = Input | Constant | Structured(axes, body) | Assembled(pieces)

A structured op gives each element as a scalar expression of its axes (see `scalar`). Views, padding, windows and
gathers are loads with an index map; reductions, scans and contractions are nodes of the body. A scatter is a piece.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import Array, DType
from tilewright.graph import limits, scalar
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.expression import ONE, ZERO, Index, IndexLike, Symbol, as_index, product, variable
from tilewright.indexing.maps import Bound, IndexMap, Shape, extents

_serial_numbers = itertools.count()

REPLACE = "replace"  # the combiner of an update that ignores what was there


class Tensor:
    def __init__(self, name: str, dtype: DType, shape: Shape) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape
        self.rank = len(shape)
        limits.RANK.check(self.rank, "a tensor")
        limits.ELEMENTS.check(math.prod(1 if n.constant is None else n.constant for n in shape), "a tensor")

    @cached_property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return ()

    def read(self, indices: Iterable[Index], bounds: Iterable[Bound] = ()) -> Scalar:
        """The element at `indices`, or zero where a bound fails."""
        return Load(self, IndexMap(tuple(indices)).restrict(bounds), ())


class Input(Tensor):
    pass


class Constant(Tensor):
    def __init__(self, array: Array, name: str = "constant") -> None:
        super().__init__(name, DType.of(array.dtype), tuple(map(as_index, array.shape)))
        self.array = np.asarray(array, order="C")

    def read(self, indices: Iterable[Index], bounds: Iterable[Bound] = ()) -> Scalar:
        if self.array.size == 1:
            return scalar.masked(scalar.literal(self.array.reshape(()), self.dtype), tuple(bounds))
        return super().read(indices, bounds)


class Structured(Tensor):
    def __init__(self, axes: tuple[Symbol, ...], body: Scalar, name: str = "") -> None:
        super().__init__(name, body.dtype, extents(axes))
        self.axes, self.body = axes, body
        self.inlined: tuple[str, ...] = ()  # the names of the ops that passes have put into its body

    @property
    def sources(self) -> tuple[str, ...]:
        return *self.inlined, self.name

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(map(tensor_of, scalar.loads(self.body))))

    @property
    def is_view(self) -> bool:
        """Whether an element costs nothing to compute, so that readers look straight through."""
        if isinstance(self.body, Load):
            return not self.body.lookups and not self.body.map.is_intricate
        return not self.body.children

    def remade(self, op: Structured, replaced: Callable[[Tensor], Tensor]) -> Structured:
        """`op`, which computes the same from replaced tensors, with any marks that this one has."""
        return op

    def element(self, at: IndexMap) -> Scalar:
        return scalar.masked(scalar.substitute(self.body, dict(zip(self.axes, at.indices, strict=True))), at.bounds)

    def read(self, indices: Iterable[Index], bounds: Iterable[Bound] = ()) -> Scalar:
        return self.element(IndexMap(tuple(indices), tuple(bounds))) if self.is_view else super().read(indices, bounds)


class Piece(NamedTuple):
    """The element of `tensor` at `axes` is that of the whole at `place`, or with a combiner is combined with it.

    A scatter binds variables of `place` to the elements of other tensors at `axes`. One out of range drops the update.
    """

    tensor: Tensor
    axes: tuple[Symbol, ...]
    place: tuple[Index, ...]
    lookups: tuple[tuple[Symbol, Tensor], ...] = ()
    combiner: str | None = None

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.tensor, *(tensor for _, tensor in self.lookups)

    def reading(self, tensors: Mapping[Tensor, Tensor]) -> Piece:
        lookups = tuple((symbol, tensors.get(tensor, tensor)) for symbol, tensor in self.lookups)
        return self._replace(tensor=tensors.get(self.tensor, self.tensor), lookups=lookups)


class Assembled(Tensor):
    """Pieces that cover the tensor, each computed straight into its place. Only one with a combiner overlaps others."""

    def __init__(self, dtype: DType, shape: Shape, pieces: tuple[Piece, ...], name: str = "") -> None:
        super().__init__(name, dtype, shape)
        self.pieces = pieces

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return tuple(operand for piece in self.pieces for operand in piece.operands)

    def transposed(self, order: Sequence[int]) -> Tensor:
        shape = tuple(self.shape[axis] for axis in order)
        if self.pieces[-1].combiner:  # a second scatter would copy all that the first may leave in place
            return compute(shape, lambda at: self.read(at[order.index(axis)] for axis in range(self.rank)))
        pieces = tuple(piece._replace(place=tuple(piece.place[axis] for axis in order)) for piece in self.pieces)
        return Assembled(self.dtype, shape, pieces)


@dataclass
class Graph:
    inputs: tuple[Input, ...]
    outputs: dict[str, Tensor]
    assumptions: list[Index] = field(default_factory=list)  # each is nonnegative, or the graph does not apply
    # Outputs, by name, that are computed into the memory of an input of their shape and type, and are not returned.
    overwrites: dict[str, Input] = field(default_factory=dict, kw_only=True)

    def tensors(self) -> list[Tensor]:
        return in_order(self.outputs.values())

    def transform(self, rule: Callable[[Structured], Tensor], bodies: Mapping[Tensor, Scalar] | None = None) -> Graph:
        """Apply `rule` to every op, after its operands. `bodies` first gives some of the ops new ones."""
        results: dict[Tensor, Tensor] = {}
        _rebuild(self.outputs.values(), results, lambda _, op: rule(op), bodies or {})
        return dataclasses.replace(self, outputs={name: results.get(x, x) for name, x in self.outputs.items()})

    def replace(self, replacements: Mapping[Tensor, Tensor]) -> Graph:
        """With other tensors in the place of some. What only those read is gone."""
        results = dict(replacements)

        def replaced(tensor: Tensor) -> Tensor:
            _rebuild([tensor], results, lambda old, new: old.remade(new, replaced), {})
            return results.get(tensor, tensor)

        return dataclasses.replace(self, outputs={name: replaced(tensor) for name, tensor in self.outputs.items()})

    def returned(self) -> Graph:
        """As its callers see it."""
        outputs = {name: tensor for name, tensor in self.outputs.items() if name not in self.overwrites}
        return Graph(self.inputs, outputs, self.assumptions)


def _rebuild(
    roots: Iterable[Tensor],
    results: dict[Tensor, Tensor],
    rule: Callable[[Structured, Structured], Tensor],
    bodies: Mapping[Tensor, Scalar],
) -> None:
    """Adds to `results` what each tensor becomes. `rule` gets each op as it was, and as it reads the new tensors."""

    def redirect(node: Scalar) -> Scalar:
        if not isinstance(node, Load) or (source := results.get(tensor_of(node), node.source)) is node.source:
            return node
        return scalar.cast(Load(source, node.map, node.lookups), node.dtype)

    for tensor in in_order(roots, skipped=results):
        if isinstance(tensor, Structured):
            body = scalar.rewrite(bodies.get(tensor, tensor.body), redirect)
            op = rule(tensor, tensor if body is tensor.body else Structured(tensor.axes, body, tensor.name))
            if isinstance(op, Structured) and op is not tensor:
                op.inlined = _inlined(tensor, bodies)
            results[tensor] = op
        elif isinstance(tensor, Assembled):
            pieces = tuple(piece.reading(results) for piece in tensor.pieces)
            results[tensor] = Assembled(tensor.dtype, tensor.shape, pieces, tensor.name)


def _inlined(op: Structured, bodies: Mapping[Tensor, Scalar]) -> tuple[str, ...]:
    """With the ops that lie between it and what its new body reads."""
    if op not in bodies:
        return op.inlined
    read = dict.fromkeys(map(tensor_of, scalar.loads(bodies[op])))
    between = in_order(op.operands, skipped=ChainMap[Tensor, Any](read, bodies))  # type: ignore[arg-type]
    return *(name for x in between if isinstance(x, Structured) for name in x.sources), *op.inlined


def tensor_of(load: Load) -> Tensor:
    assert isinstance(load.source, Tensor)
    return load.source


def in_order(roots: Iterable[Tensor], skipped: Container[Tensor] = ()) -> list[Tensor]:
    """The roots and all that they read, each tensor after its operands."""
    ordered: list[Tensor] = []
    seen: set[Tensor] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            ordered.append(tensor)
        elif tensor not in seen and tensor not in skipped:
            seen.add(tensor)
            stack += [(tensor, True), *((operand, False) for operand in reversed(tensor.operands))]
    return ordered


def origin_of(value: Scalar) -> str:
    """For a message: " from 'ids'", if integer ops alone lead to the value from inputs of that name."""
    found = dict.fromkeys(map(tensor_of, scalar.loads(value)))
    waiting = list(found)
    while waiting:
        if not (tensor := waiting.pop()).dtype.is_float:
            waiting += (operand for operand in tensor.operands if operand not in found)
            found.update(dict.fromkeys(tensor.operands))
    names = dict.fromkeys(repr(x.name) for x in found if isinstance(x, Input) and x.name and not x.dtype.is_float)
    return f" from {' and '.join(names)}" if names else ""


def new_loops(shape: Iterable[IndexLike]) -> tuple[Symbol, ...]:
    return tuple(variable(f"i{next(_serial_numbers)}", extent) for extent in shape)


def positions(loops: Iterable[Symbol]) -> tuple[Index, ...]:
    """The loops as indices. One that runs once is zero, so that it never shows up in a map."""
    return tuple(ZERO if loop.extent is ONE else loop for loop in loops)


def compute(shape: Sequence[IndexLike], element: Callable[[tuple[Index, ...]], Scalar]) -> Structured:
    axes = new_loops(shape)
    return Structured(axes, element(positions(axes)))


def stored(value: Scalar, loops: Sequence[Symbol], name: str) -> Load:
    """A load of `value` from a new op, which has an axis for each of the loops."""
    op = compute(extents(loops), lambda at: scalar.substitute(value, dict(zip(loops, at, strict=True))))
    op.name = name
    return Load(op, IndexMap(positions(loops)), ())


def name_new_ops(result: Tensor, name: str) -> None:
    """A node may make several ops, and any of them may become a kernel that reports and errors speak of."""
    waiting = [result]
    while waiting:
        if not (tensor := waiting.pop()).name:
            tensor.name = name
            waiting += tensor.operands
