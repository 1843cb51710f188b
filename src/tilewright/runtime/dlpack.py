"""Finds the memory of another library's array through DLPack."""

import ctypes
import math
from typing import Any, NamedTuple

_LEGACY_STREAM = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    address: int
    is_row_major: bool
    device_number: int
    capsule: object  # keeps the memory alive


def borrow(array: Any, on_gpu: bool = True) -> Borrowed:
    """On a GPU, the data is ready once the legacy default stream has drained."""
    capsule = array.__dlpack__(stream=_LEGACY_STREAM if on_gpu else None)
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tensor.shape[: tensor.rank] if tensor.rank else []
    is_row_major = (
        not tensor.strides
        or 0 in shape
        or all(extent == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :]) for axis, extent in enumerate(shape))
    )
    return Borrowed(tensor.data + tensor.byte_offset, is_row_major, tensor.device_id, capsule)
