"""Element types."""

from __future__ import annotations

import enum
import importlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.errors import Error

Array = NDArray[Any]


def numpy_type(name: str) -> np.dtype[Any]:
    """ml_dtypes takes longer to import than a saved model takes to start, so it waits until one of its types is met."""
    scalar: type[np.generic] = getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name)
    return np.dtype(scalar)


class DType(enum.Enum):
    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    def __init__(self, name: str) -> None:
        self.bytes: int = 2 if name == "bfloat16" else np.dtype(name).itemsize
        self.is_float = "float" in name
        self.is_signed = name.startswith("int")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_type(self.value)

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        name = np.dtype(dtype).name
        try:
            return DType(name)
        except ValueError:
            raise Error(f"type {name} is not supported; use one of {', '.join(map(str, DType))}") from None

    @property
    def computed(self) -> DType:
        """The type that arithmetic on this one happens in. 16-bit floats are only stored."""
        return DType.FLOAT32 if self.is_float and self.bytes == 2 else self

    def __str__(self) -> str:
        return str(self.value)
