"""Element types."""

from __future__ import annotations

import enum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.errors import Error

Array = NDArray[Any]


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
        self.numpy: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
        self.bytes: int = self.numpy.itemsize
        self.is_float = "float" in name
        self.is_signed = name.startswith("int")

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
