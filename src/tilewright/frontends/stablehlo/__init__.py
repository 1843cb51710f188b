"""StableHLO, from files and from JAX. Only `reader` and `exported` need jaxlib."""

import os
import sys
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.content import Importable
from tilewright.saved.contents import Portable

SUFFIXES = ".mlir", ".mlirbc", ".stablehlo"


def is_source(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return str(os.fspath(source)).lower().endswith(SUFFIXES)
    return (export := sys.modules.get("jax.export")) is not None and isinstance(source, export.Exported)


def require_jax() -> None:
    try:
        import jax  # noqa: F401
    except ImportError as error:
        raise Error(f"StableHLO and JAX programs need JAX; run pip install 'tilewright[jax]' ({error})") from None


def read(source: Any) -> Importable:
    require_jax()
    from tilewright.frontends.stablehlo.sources import read_exported, read_file, restore

    if isinstance(source, Portable):
        return restore(source)
    return read_file(source) if isinstance(source, str | os.PathLike) else read_exported(source)
