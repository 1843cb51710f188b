"""Integer expressions for sizes, indices and addresses.

An `Index` is a polynomial over atoms: symbols, floor quotients, remainders, extrema and exclusive-ors. It is
kept in a normal form and interned, so `a is b` tests equality. A symbol is either a *size*, known only when the
model is called, or a *variable* with a range. Ranges let division cancel, which is what makes views free:

    row, column = Symbol("row", batch), Symbol("column", length)
    (row * length + column) // length is row

Divisors are positive and mention only sizes. Proofs are sound but incomplete: "no" means "not shown".
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tilewright.indexing.interning import Interned

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
IndexLike: TypeAlias = "Index | int"
Range: TypeAlias = "tuple[Index, Index] | None"
Substitution: TypeAlias = "Mapping[Symbol, Index]"

_serial_numbers = itertools.count()
_remembered = functools.lru_cache(maxsize=1 << 15)  # ranking configs asks the same questions again and again


class Index(metaclass=Interned):
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.offset = terms[0][1] if terms and not terms[0][0] else 0
        self.constant: int | None = self.offset if not terms or not terms[-1][0] else None

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in self.atoms))

    @cached_property
    def variables(self) -> frozenset[Symbol]:
        return frozenset(symbol for symbol in self.symbols if not symbol.is_size)

    @cached_property
    def intricacy(self) -> int:
        """How many quotients, remainders and the like it has when written out."""
        return sum(1 + x.left.intricacy + x.right.intricacy for x in self.atoms if isinstance(x, Binary))

    @cached_property
    def alignment(self) -> int:
        """The greatest number known to divide the value; 0 for zero."""
        return math.gcd(*(coefficient for _, coefficient in self.terms))

    def __add__(self, other: IndexLike) -> Index:
        return _add(self, other)

    def __mul__(self, other: IndexLike) -> Index:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: IndexLike) -> Index:
        return _divide(self, as_index(divisor))[0]

    def __mod__(self, divisor: IndexLike) -> Index:
        return _divide(self, as_index(divisor))[1]

    def coefficient(self, atom: Index) -> Index:
        """What multiplies `atom` in the terms that have it as a factor."""
        return _collect((rest, c) for monomial, c in self.terms if (rest := _without(monomial, (atom,))) is not None)

    @_remembered
    def stride(self, variable: Symbol) -> Index | None:
        """The step per unit of `variable`, or None if the step is not the same everywhere."""
        step = self.coefficient(variable)
        return None if step.variables or variable in (self - step * variable).symbols else step

    def substitute(self, values: Substitution) -> Index:
        if self.symbols.isdisjoint(values):
            return self
        terms: list[tuple[Monomial, int]] = []
        for monomial, coefficient in self.terms:
            factors = [atom.substitute(values) for atom in monomial]
            value = factors[0] if len(factors) == 1 else product(factors)
            terms += [(part, scale * coefficient) for part, scale in value.terms]
        return recombine(_collect(terms))

    def evaluate(self, values: Mapping[Symbol, Any]) -> Any:
        """The value, given an integer or an integer array for each symbol."""
        result: Any = 0
        for monomial, coefficient in self.terms:
            term: Any = coefficient
            for atom in monomial:
                term = term * atom.evaluate(values)
            result = result + term
        return result

    @cached_property
    def range(self) -> Range:
        """The least and greatest value over all variables, in terms of sizes."""
        if not self.variables:
            return self, self
        least = greatest = ZERO
        for monomial, coefficient in self.terms:
            low = high = ONE
            for atom in monomial:
                if atom.range is None or (len(monomial) > 1 and not atom.is_nonnegative):
                    return None
                low, high = low * atom.range[0], high * atom.range[1]
            if coefficient < 0:
                low, high = high, low
            least, greatest = least + low * coefficient, greatest + high * coefficient
        return least, greatest

    @cached_property
    def is_nonnegative(self) -> bool:
        if all(c > 0 and all(atom.is_nonnegative for atom in monomial) for monomial, c in self.terms):
            return True
        if self.variables:
            return self.range is not None and self.range[0].is_nonnegative
        return any(estimate.is_nonnegative for estimate in self._underestimates())

    def _underestimates(self) -> Iterator[Index]:
        for atom in self.atoms:
            factor = self.coefficient(atom)
            if factor.constant is not None:
                for limit in atom.limits(above=factor.constant < 0):
                    yield self + factor * (limit - atom)

    def is_below(self, extent: IndexLike) -> bool:
        return (extent - self - 1).is_nonnegative

    def is_within(self, extent: IndexLike) -> bool:
        return self.is_nonnegative and self.is_below(extent)

    @cached_property
    def text(self) -> str:
        parts = []
        for monomial, coefficient in sorted(self.terms, key=lambda term: not term[0]):
            factors = [atom.text for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ") or "0"

    def __repr__(self) -> str:
        return self.text


class Atom(Index):
    """A factor that the polynomial arithmetic does not look into."""

    def __init__(self) -> None:
        super().__init__((((self,), 1),))
        # Ordering by text keeps generated code the same from one process to the next.
        self.order = (self.text, next(_serial_numbers))

    def limits(self, above: bool) -> tuple[Index, ...]:
        """Simpler expressions known to be at least (`above`) or at most this one."""
        return ()


class Symbol(Atom):
    """A variable in `range(extent)`, or a nonnegative size if the extent is None."""

    def __init__(self, name: str, extent: Index | None) -> None:
        self.name = self.text = name
        self.is_size = extent is None
        self.extent = ZERO if extent is None else extent
        self.symbols = frozenset({self})
        self.range = (self, self) if extent is None else (ZERO, extent - 1)
        self.is_nonnegative = True
        super().__init__()

    def substitute(self, values: Substitution) -> Index:
        return values.get(self, self)

    def evaluate(self, values: Mapping[Symbol, Any]) -> Any:
        return values[self]


class Binary(Atom):
    """`left` and `right` under "//", "%", "min", "max" or "xor"."""

    def __init__(self, operator: str, left: Index, right: Index) -> None:
        self.operator, self.left, self.right = operator, left, right
        self.symbols = left.symbols | right.symbols
        if operator.isalpha():
            self.text = f"{operator}({left}, {right})"
        else:
            operands = (side.text if side.text.isalnum() else f"({side})" for side in (left, right))
            self.text = "(" + f" {operator} ".join(operands) + ")"
        super().__init__()

    def substitute(self, values: Substitution) -> Index:
        if self.symbols.isdisjoint(values):
            return self
        return _BUILDERS[self.operator](self.left.substitute(values), self.right.substitute(values))

    def evaluate(self, values: Mapping[Symbol, Any]) -> Any:
        left, right = self.left.evaluate(values), self.right.evaluate(values)
        match self.operator:
            case "//" | "%":
                right = right + (right == 0)  # only an empty tensor has a zero divisor
                return left // right if self.operator == "//" else left % right
            case "xor":
                return left ^ right
            case "min":
                return np.minimum(left, right)
        return np.maximum(left, right)

    @cached_property
    def range(self) -> Range:
        if not self.variables:
            return self, self
        if self.operator == "%":
            return ZERO, self.right - 1
        left, right = self.left.range, self.right.range
        if left is None or right is None:
            return None
        if self.operator == "xor":
            greatest = maximum(left[1], right[1]).constant
            return None if greatest is None else (ZERO, as_index((1 << greatest.bit_length()) - 1))
        build = _BUILDERS[self.operator]
        return build(left[0], right[0]), build(left[1], right[1])

    @cached_property
    def is_nonnegative(self) -> bool:
        if self.operator == "max":
            return self.left.is_nonnegative or self.right.is_nonnegative
        return self.operator == "%" or (
            self.left.is_nonnegative and (self.operator == "//" or self.right.is_nonnegative)
        )

    def limits(self, above: bool) -> tuple[Index, ...]:
        return (self.left, self.right) if self.operator == ("min" if above else "max") else ()


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else _constant(int(value))


@functools.lru_cache(maxsize=4096)
def _constant(value: int) -> Index:
    return Index((((), value),) if value else ())


def size(name: str) -> Symbol:
    return Symbol(name, None)


def variable(name: str, extent: IndexLike) -> Symbol:
    return Symbol(name, as_index(extent))


def product(factors: Iterable[IndexLike]) -> Index:
    return functools.reduce(Index.__mul__, factors, ONE)


def total(addends: Iterable[IndexLike]) -> Index:
    return _collect(term for addend in addends for term in as_index(addend).terms)


def ceil_divide(value: IndexLike, divisor: IndexLike) -> Index:
    return (as_index(value) + divisor - 1) // divisor


def round_up(value: IndexLike, multiple: int) -> Index:
    return ceil_divide(value, multiple) * multiple


def minimum(left: IndexLike, right: IndexLike) -> Index:
    return _extremum("min", as_index(left), as_index(right))


def maximum(left: IndexLike, right: IndexLike) -> Index:
    return _extremum("max", as_index(left), as_index(right))


def exclusive_or(left: Index, right: Index) -> Index:
    """Both sides must be nonnegative."""
    if left.constant is not None and right.constant is not None:
        return as_index(left.constant ^ right.constant)
    return left + right if ZERO in (left, right) else Binary("xor", left, right)


def _extremum(operator: str, left: Index, right: Index) -> Index:
    for low, high in (left, right), (right, left):
        if (high - low).is_nonnegative:
            return low if operator == "min" else high
    return Binary(operator, *sorted((left, right), key=str))


def recombine(index: Index) -> Index:
    """Put digits back together: `x // 8 * 8 + x % 8` is `x`, and `x // 8 % 4 * 8 + x % 8` is `x % 32`."""
    divisions = [atom for atom in index.atoms if isinstance(atom, Binary) and atom.operator in ("//", "%")]
    for low, high in itertools.permutations(divisions, 2):
        if low.operator != "%":
            continue
        quotient = low.left // low.right
        if high is quotient:
            whole = low.left
        elif high.operator == "%" and high.left is quotient:
            whole = low.left % (low.right * high.right)
        else:
            continue
        weight = index.coefficient(low)
        if not weight.variables and index.coefficient(high) is weight * low.right:
            combined = index + weight * (whole - low - high * low.right)
            if len(combined.atoms) < len(index.atoms) or low not in combined.atoms:
                return recombine(combined)
    return index


@_remembered
def _add(left: Index, right: IndexLike) -> Index:
    return _collect(left.terms + as_index(right).terms)


@_remembered
def _multiply(left: Index, right: IndexLike) -> Index:
    pairs = itertools.product(left.terms, as_index(right).terms)
    return _collect((_ordered(x + y) if x and y else x + y, a * b) for (x, a), (y, b) in pairs)


def _ordered(monomial: Monomial) -> Monomial:
    return tuple(sorted(monomial, key=lambda atom: atom.order))


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Index:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (len(term[0]), [atom.order for atom in term[0]]))
    elif kept and kept[0][1] == 1 and len(kept[0][0]) == 1:
        return kept[0][0][0]
    return Index(tuple(kept))


def _without(monomial: Monomial, factors: Iterable[Index]) -> Monomial | None:
    rest: list[Any] = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _long_division(value: Index, divisor: Index) -> tuple[Index, Index]:
    """A quotient and a rest with `value == quotient * divisor + rest`; the rest may have any magnitude."""
    leading, scale = divisor.terms[-1]
    quotient = ZERO
    while True:
        step = _collect(
            (rest, coefficient // scale)
            for monomial, coefficient in value.terms
            if (coefficient % scale == 0 or not monomial) and (rest := _without(monomial, leading)) is not None
        )
        if step is ZERO:
            return quotient, value
        quotient, value = quotient + step, value - step * divisor


def _factors(value: Index, divisor: Index) -> Iterator[Index]:
    """Proper factors of `divisor` that it shares with a term of `value`, the largest first."""
    shared = {
        (
            tuple(atom for atom in dict.fromkeys(monomial) if all(atom in term for term, _ in divisor.terms)),
            math.gcd(coefficient, divisor.alignment),
        )
        for monomial, coefficient in value.terms
        if monomial
    }
    for term in sorted(shared, key=lambda term: (-len(term[0]), -term[1], str(term[0]))):
        if (factor := _collect([term])) not in (ONE, divisor):
            yield factor


@_remembered
def _divide(value: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor in (ZERO, ONE):
        return value, ZERO
    whole, rest = _long_division(value, divisor)
    if rest is ZERO or rest.is_within(divisor):
        return whole, rest
    if rest.constant == -1:
        return whole - 1, divisor - 1
    for factor in _factors(rest, divisor):
        high, low = _long_division(rest, factor)
        if low is ZERO or low.is_within(factor):
            quotient, remainder = _divide(high, _long_division(divisor, factor)[0])
            return whole + quotient, remainder * factor + low
    if isinstance(rest, Binary) and rest.operator == "//":
        return whole + rest.left // (rest.right * divisor), Binary("%", rest, divisor)
    if isinstance(rest, Binary) and rest.operator == "%":
        count, left_over = _long_division(rest.right, divisor)
        if left_over is ZERO:
            return whole + rest.left // divisor % count, rest.left % divisor
    return whole + Binary("//", rest, divisor), Binary("%", rest, divisor)


ZERO, ONE = as_index(0), as_index(1)
_BUILDERS = {"//": Index.__floordiv__, "%": Index.__mod__, "min": minimum, "max": maximum, "xor": exclusive_or}
