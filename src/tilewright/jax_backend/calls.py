"""Exports a JAX function for the arguments that it is called with, and passes pytrees to and from the model."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from tilewright import api
from tilewright.errors import Error
from tilewright.frontends.stablehlo.sources import PLATFORM, is_key
from tilewright.runtime.arrays import is_on_gpu, to_host
from tilewright.runtime.remembering import remembered

_MOST_MODELS = 64
_is_exporting = ContextVar("is_exporting", default=False)


@jax.tree_util.register_static
class _Static(tuple[type, Any]):
    """An argument that is part of the tree's structure. Its type tells 1 from 1.0."""


def compiling_on_call(
    function: Callable[..., Any], static: set[int | str], options: dict[str, Any]
) -> Callable[..., Any]:
    def compile_for(tree: Any, types: tuple[Any, ...], _has_64_bits: bool) -> Callable[[list[Any]], Any]:
        @functools.wraps(function, assigned=["__name__"], updated=[])
        def unwrapped(*positional: Any, **named: Any) -> Any:
            return function(*map(_value_of, positional), **{key: _value_of(x) for key, x in named.items()})

        positional, named = tree.unflatten(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in types)
        exported = _export(unwrapped, positional, named)
        model = api.compile(exported, **options) if exported.out_avals else lambda *_: ()
        return lambda leaves: exported.out_tree.unflatten(map(_from_model, model(*leaves), exported.out_avals))

    compiled = remembered(compile_for, _MOST_MODELS)

    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        if _is_exporting.get():
            return function(*positional, **named)

        def marked(value: Any, *keys: int | str) -> Any:
            return value if static.isdisjoint(keys) else _as_static(value)

        arguments = [marked(x, n, n - len(positional)) for n, x in enumerate(positional)]
        leaves, tree = jax.tree.flatten((arguments, {key: marked(x, key) for key, x in named.items()}))
        types = tuple(map(_type_of, leaves))
        return compiled(tree, types, jax.config.jax_enable_x64)(list(map(_to_model, leaves, types)))

    return call


def _export(function: Callable[..., Any], positional: list[Any], named: dict[str, Any]) -> Any:
    jitted, token = jax.jit(function), _is_exporting.set(True)
    try:
        jitted.trace(*positional, **named)  # the function's own errors pass through from here; JAX keeps the trace
        try:
            return jax.export.export(jitted, platforms=[PLATFORM])(*positional, **named)
        except (NotImplementedError, ValueError) as error:
            raise Error(f"JAX cannot write the function as portable StableHLO: {error}") from error
    finally:
        _is_exporting.reset(token)


def _as_static(value: Any) -> _Static:
    try:
        hash(value)
    except TypeError:
        raise Error(f"a static argument must be hashable, and a {type(value).__name__} is not") from None
    return _Static((type(value), value))


def _value_of(argument: Any) -> Any:
    return argument[1] if isinstance(argument, _Static) else argument


def _type_of(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        raise Error("JAX cannot trace a compiled function; transform it first, as in tilewright.jit(jax.grad(f))")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise Error("an argument has been deleted, or donated to another call")
    try:
        return jax.typeof(to_host(leaf) if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative else leaf)
    except (TypeError, OverflowError) as error:
        raise Error(f"an argument is not an array or a number; name it in static_argnames ({error})") from None


def _to_model(leaf: Any, abstract: Any) -> Any:
    if is_key(abstract):
        return jax.random.key_data(leaf)
    if abstract.dtype == jax.dtypes.float0:
        return np.zeros(abstract.shape, bool)
    return leaf if is_on_gpu(leaf) else np.asarray(leaf, abstract.dtype)


def _from_model(array: Any, abstract: Any) -> Any:
    if abstract.dtype == jax.dtypes.float0:
        return np.zeros(abstract.shape, abstract.dtype)
    array = jax.dlpack.from_dlpack(array) if is_on_gpu(array) else jax.device_put(array)
    return jax.random.wrap_key_data(array, dtype=abstract.dtype) if is_key(abstract) else array
