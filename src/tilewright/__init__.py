"""Tilewright compiles tensor programs to its own kernels for NVIDIA GPUs and CPUs."""

from typing import TYPE_CHECKING, Any

from tilewright.errors import Error
from tilewright.model import Model, Outputs

if TYPE_CHECKING:
    from tilewright.api import compile  # noqa: A004

__all__ = ["Error", "Model", "Outputs", "compile"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """The compiler is imported on first use, as running a model does not need it."""
    if name != "compile":
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    from tilewright import api

    return api.compile
