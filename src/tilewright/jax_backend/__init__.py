"""`tilewright.jit`. JAX is imported when it is first called."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.stablehlo import require_jax


def jit(
    function: Callable[..., Any],
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    **options: Any,
) -> Callable[..., Any]:
    """Like `jax.jit`: compiles `function` for each new structure, shape and type of its arguments.

    Args:
        function: Takes and gives pytrees of arrays. To differentiate, pass `jax.grad(f)`.
        static_argnums: The positions of arguments that are not arrays. Each new value compiles again.
        static_argnames: The same, by name.
        options: As for `tilewright.compile`.
    """
    require_jax()
    from tilewright.jax_backend.calls import compiling_on_call

    if not callable(function):
        raise Error(f"tilewright.jit takes a function, not a {type(function).__name__}")
    static: set[int | str] = {static_argnums} if isinstance(static_argnums, int) else {*static_argnums}
    static.update([static_argnames] if isinstance(static_argnames, str) else static_argnames)
    for position, parameter in enumerate(inspect.signature(function).parameters.values() if static else ()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and not static.isdisjoint([position, parameter.name]):
            static |= {position, parameter.name}  # either may pass it
    return compiling_on_call(function, static, options)
