"""Host arrays, as kernels want them."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from tilewright.dtypes import Array, DType, numpy_type
from tilewright.errors import Error
from tilewright.mapping import in_pieces, map_of

LINE_BYTES, _SMALL_BYTES = 64, 32 << 10
_DLPACK_CUDA = 2


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Uninitialised memory that starts on a cache line, so that no vector straddles two."""
    count = math.prod(shape) * dtype.bytes
    try:
        raw = np.empty(count + LINE_BYTES, np.uint8)
    except (MemoryError, ValueError):
        raise Error(f"there is not enough memory for {count} bytes; use smaller inputs") from None
    return np.ndarray(shape, dtype.numpy, raw, -address_of(raw) % LINE_BYTES)


def allocator(shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
    """For results. Aligning a small one would take longer than its straddling vectors do."""
    if math.prod(max(1, n) for n in shape) * dtype.bytes <= _SMALL_BYTES:
        return functools.partial(np.empty, shape, dtype.numpy)
    return functools.partial(empty, shape, dtype)


def aligned_bytes(count: int) -> Array:
    return empty((count,), DType.UINT8)


def report_exhaustion(error: Exception) -> None:
    """Raises if `error` says that memory ran out. Handlers of its own type, such as PyTorch's, still catch that."""
    if "MemoryError" in type(error).__name__ or "can't allocate memory" in str(error):
        kind = MemoryError if isinstance(error, MemoryError) else type(error)
        members = {"__module__": Error.__module__, "__reduce__": lambda x: (Error, x.args)}
        both = type(Error.__name__, (Error, kind), members)
        raise both(f"there is not enough memory; use smaller inputs. {error}".strip()) from None


def aligned(array: Array) -> Array:
    """A copy, unless the array is row-major, starts on a cache line, and lies in no file."""
    is_fit = array.flags.c_contiguous and not address_of(array) % LINE_BYTES and not map_of(array)
    return array if is_fit else aligned_copy(array)


def aligned_copy(array: Array) -> Array:
    result = empty(array.shape, DType.of(array.dtype))
    for piece in in_pieces(array):
        result[piece] = array[piece]
    return result


def address_of(array: Array) -> int:
    """The first way is several times as fast, but takes no array that is empty or read-only."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return int(array.ctypes.data)


def is_plain(value: object) -> TypeGuard[Array]:
    """A quick test that most arrays pass, and after which `to_host` has nothing to do."""
    return type(value) is np.ndarray and value.flags.carray and value.dtype.isnative


def is_torch(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if is_torch(value):
        return bool(value.is_cuda)
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA


def to_host(value: Any) -> Array:
    """Without a copy, if the value is a row-major array in host memory."""
    if is_plain(value):
        return value
    if is_torch(value):
        torch, value = sys.modules["torch"], value.detach().cpu().resolve_neg()
        value = (
            value.view(torch.int16).numpy().view(DType.BFLOAT16.numpy)
            if value.dtype == torch.bfloat16
            else value.numpy()
        )
    elif is_on_gpu(value):
        raise Error("an input is on the GPU, but the model is not; copy it to the host, or compile for target='cuda'")
    elif not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        value = np.from_dlpack(value)
    array = np.asarray(value)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def to_stored(value: Any, outer_type: str) -> Any:
    """See `Signature.outer_type`. A value of another type stays as it is."""
    if outer_type != "complex":
        value = (
            np.array(value).astype(numpy_type(outer_type)) if isinstance(value, list | tuple | int | float) else value
        )
        value = to_host(value) if isinstance(value, np.ndarray) else value
        is_coded = str(getattr(value, "dtype", "")).removeprefix("torch.") == outer_type
        return value.view(sys.modules["torch"].uint8 if is_torch(value) else np.uint8) if is_coded else value
    if is_torch(value):
        return sys.modules["torch"].view_as_real(value.resolve_conj()) if value.is_complex() else value
    if is_on_gpu(value) or not np.iscomplexobj(value):
        return value
    return (array := to_host(value))[..., None].view(array.real.dtype)


def from_stored(value: Any, outer_type: str) -> Any:
    if is_torch(value):
        torch = sys.modules["torch"]
        return torch.view_as_complex(value) if outer_type == "complex" else value.view(getattr(torch, outer_type))
    if outer_type == "complex":
        return value.view(np.result_type(value, np.complex64))[..., 0]
    return value.view(numpy_type(outer_type))


def beside(array: Array, others: Sequence[Any]) -> Any:
    """On the GPU, if PyTorch holds one of the others there."""
    device = next((x.device for x in others if is_torch(x) and x.is_cuda), None)
    return array if device is None else sys.modules["torch"].from_numpy(array).to(device)
