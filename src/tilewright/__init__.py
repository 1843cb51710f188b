"""Tilewright compiles tensor programs to its own kernels for GPUs and CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright.errors import Error
from tilewright.model import Model, Outputs

if TYPE_CHECKING:
    from tilewright import onnx_backend
    from tilewright.api import compile  # noqa: A004
    from tilewright.config.lowering import LoweringConfig
    from tilewright.explanation.explaining import explain
    from tilewright.jax_backend import jit
    from tilewright.loading import load

__all__ = ["Error", "LoweringConfig", "Model", "Outputs", "compile", "explain", "jit", "load", "onnx_backend"]
__version__ = "0.1.0"
_HOMES = {
    "LoweringConfig": "config.lowering",
    "compile": "api",
    "explain": "explanation.explaining",
    "jit": "jax_backend",
    "load": "loading",
    "onnx_backend": "onnx_backend",
}


def __getattr__(name: str) -> Any:
    """The compiler is imported on first use, as running a model does not need it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    home = importlib.import_module(f"tilewright.{_HOMES[name]}")
    return home if name == _HOMES[name] else getattr(home, name)
