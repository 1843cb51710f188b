"""A compiled model, as users call it."""

from __future__ import annotations

import functools
import itertools
import operator
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from tilewright.arithmetic import calculate
from tilewright.errors import Error
from tilewright.indexing.expression import Index, Symbol
from tilewright.program import CALL_SEED, Program, Signature
from tilewright.runtime import arrays
from tilewright.runtime.advice import describe_sizes
from tilewright.runtime.binding import Binding, Executable
from tilewright.runtime.control import BrokenAssumptionError
from tilewright.runtime.remembering import remembered
from tilewright.saved.contents import Contents, write

_SHAPE = operator.attrgetter("shape")
_MOST_BINDINGS = 256
_MOST_SPECIALIZATIONS = 8


class Outputs(tuple[Any, ...]):
    """A call's results in the model's order. They can also be indexed by name."""

    names: tuple[str, ...]

    def __new__(cls, values: Iterable[Any], names: tuple[str, ...]) -> Self:
        outputs = super().__new__(cls, values)
        outputs.names = names
        return outputs

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self), self.names

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self.names:
                raise Error(f"there is no output {key!r}; the outputs are {list(self.names)}")
            key = self.names.index(key)
        return super().__getitem__(key)


class Model:
    """Call it with the inputs, by position or by name. It is safe to call from several threads."""

    contents: Callable[[], Contents]  # set by whoever knows the source

    def __init__(
        self,
        program: Program,
        device: str,
        load: Callable[[Program], Executable],
        specialize: Callable[[Mapping[str, int], Mapping[str, int]], Model],
        computed: Collection[str] = (),
    ) -> None:
        """`specialize` compiles for given sizes of inputs, and computed ones. Those in `computed` are fixed already."""
        self.specialize, self._computed = specialize, computed
        self.program, self.target, self.device = program, program.target, device
        self.inputs, self.outputs = tuple(x for x in program.inputs if x.name != CALL_SEED), program.outputs
        self._output_names = tuple(x.name for x in self.outputs)
        self._has_outer_types = any(x.outer_type for x in self.outputs)
        self._calls = itertools.count()
        self._load = remembered(load, 1)
        self._names = tuple(signature.name for signature in self.inputs)
        self._binding = functools.lru_cache(_MOST_BINDINGS)(functools.partial(Binding, program))
        self._specialized = remembered(lambda *fixed: specialize(*map(dict, fixed)), _MOST_SPECIALIZATIONS)

    @functools.cached_property
    def _executable(self) -> Executable:
        """Loaded by the first call, so that compiling for a device needs no such device."""
        return self._load(self.program)

    def __call__(self, /, *positional: Any, **named: Any) -> Outputs:
        return self._run(list(map(as_array, self._in_order(positional, named), self.inputs)), next(self._calls))

    def _run(self, values: list[Any], call_number: int, entropy: int | None = None) -> Outputs:
        """A call that starts again must draw the same random numbers, as the sizes that it fixes came from them."""
        binding = self._binding(sizes := self.sizes_of(values))
        if not binding.applies:
            return self._for_sizes(binding)._run(values, call_number, entropy)
        seed = []
        if len(values) < len(self.program.inputs):
            entropy = secrets.randbits(63) if entropy is None else entropy
            seed.append(arrays.beside(np.array([call_number, entropy], np.int64), values))
        try:
            results = self._executable.run(binding, values + seed)
        except BrokenAssumptionError as broken:
            if not sizes and all(name in self._computed for name in broken.sizes):
                raise Error(f"the model does not work with these inputs: {broken}") from None
            computed = tuple(broken.sizes.items())
        except (MemoryError, RuntimeError) as error:
            arrays.report_exhaustion(error)
            raise
        else:
            if not self._has_outer_types:
                return Outputs(results, self._output_names)
            outputs = dict(_nested(zip(results, self.outputs, strict=True)))
            return Outputs(outputs.values(), tuple(outputs))
        return self._for_sizes(binding, computed)._run(values, call_number, entropy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `tilewright.load`. It replaces an older one whole, or not at all."""
        if not isinstance(path, str | os.PathLike):
            raise Error(f"cannot save to a {type(path).__name__}; pass a path")
        write(path, self.contents())

    def prepare(self, sizes: tuple[int, ...]) -> tuple[Executable, Binding]:
        """What runs at these values of `program.sizes`. The binding's program may be one compiled for them alone."""
        if (binding := self._binding(sizes)).applies:
            return self._executable, binding
        model = self._for_sizes(binding)
        return model.prepare(tuple(map(binding, model.program.sizes)))

    def _in_order(self, positional: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        if not named and len(positional) == len(self._names):
            return list(positional)
        if not positional and tuple(named) == self._names:
            return list(named.values())

        def refuse(problem: str) -> Error:
            return Error(f"{problem}; the model takes {', '.join(map(str, self.inputs)) or 'no inputs'}")

        if len(positional) > len(self._names):
            raise refuse(f"{len(positional)} inputs were given")
        given = dict(zip(self._names, positional, strict=False))
        for name in named:
            if name not in self._names:
                raise refuse(f"there is no input {name!r}")
            if name in given:
                raise refuse(f"input {name!r} was given both by position and by name")
        given |= named
        if missing := [name for name in self._names if name not in given]:
            raise refuse(f"input {missing[0]!r} is missing")
        return [given[name] for name in self._names]

    @functools.cached_property
    def _sizes_at(self) -> Callable[..., tuple[int, ...]]:
        return functools.lru_cache(_MOST_BINDINGS)(functools.partial(_sizes, self.inputs, self.program.sizes))

    def sizes_of(self, values: list[Any]) -> tuple[int, ...]:
        return self._sizes_at(*map(_SHAPE, values))

    def _for_sizes(self, binding: Binding, computed: tuple[tuple[str, int], ...] = ()) -> Model:
        """Where a size of 0 or 1 is at fault, only that is fixed, so that one more compile serves all the others."""
        units = tuple(size for size in binding.suspects if binding(size) < 2)
        for fixed in dict.fromkeys([units or self.program.sizes, self.program.sizes]):
            try:
                return self._specialized(tuple((size.name, binding(size)) for size in fixed), computed)
            except Error as error:
                problem = str(error)
        raise Error(f"the model does not work with {describe_sizes(binding, computed)} ({problem})")

    def __repr__(self) -> str:
        return (
            f"<Model for {self.target}: ({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})>"
        )


def _nested(results: Iterator[tuple[Any, Signature]]) -> Iterator[tuple[str, Any]]:
    for y, x in results:
        if x.outer_type == "sequence":
            yield x.name, None if y < 0 else [next(results)[0] for _ in range(int(y))]
        else:
            yield x.name, arrays.from_stored(y, x.outer_type) if x.outer_type else y


def _sizes(inputs: tuple[Signature, ...], symbols: tuple[Symbol, ...], *shapes: tuple[int, ...]) -> tuple[int, ...]:
    found: dict[Index, tuple[int, str]] = {}
    for shape, signature in zip(shapes, inputs, strict=True):
        if len(shape) != len(signature.shape):
            raise _mismatch(signature, shape, f"has rank {len(shape)}", f"rank {len(signature.shape)}")
        for axis, (size, extent) in enumerate(zip(shape, signature.shape, strict=True)):
            is_dynamic = isinstance(extent, Symbol)
            expected, source = found.setdefault(extent, (size, signature.name)) if is_dynamic else (extent.offset, "")
            if size != expected:
                reason = f", which is the {extent} of input {source!r}" if is_dynamic else ""
                raise _mismatch(signature, shape, f"has size {size} on axis {axis}", f"{expected}{reason}")
    return tuple(found[symbol][0] for symbol in symbols)


def _mismatch(signature: Signature, shape: tuple[int, ...], found: str, expected: str) -> Error:
    return Error(
        f"input {signature.name!r} of shape {list(shape)} {found}; the model takes {signature}, so use {expected}"
    )


def as_array(value: Any, signature: Signature) -> Any:
    """An array must have the model's type. Python numbers take that type, if they fit it."""
    if arrays.is_plain(value) and value.dtype is signature.dtype.numpy and not signature.outer_type:
        return value
    value = arrays.to_stored(value, signature.outer_type) if signature.outer_type else value
    is_python = isinstance(value, list | tuple | int | float) and not hasattr(value, "dtype")
    try:
        value = value if arrays.is_on_gpu(value) else arrays.to_host(value)
    except (TypeError, ValueError, BufferError, MemoryError, RuntimeError) as error:
        raise Error(f"input {signature.name!r} is not an array that the host can read: {error}") from None
    if is_python and value.dtype.kind in "biuf":
        converted = calculate("cast", signature.dtype, value)
        value = converted if signature.dtype.is_float or (converted == value).all() else value
    if value.dtype != signature.dtype.numpy and (name := str(value.dtype).removeprefix("torch.")) != str(
        signature.dtype
    ):
        raise Error(
            f"input {signature.name!r} has type {name}; the model takes {signature}, "
            f"so convert it to {signature.outer_type or signature.dtype}"
        )
    return value
