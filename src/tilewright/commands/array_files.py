"""Inputs from .npy and .npz files, and outputs to .npz."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from tilewright.commands.options import writing
from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.program import Signature


def split_argument(argument: str) -> tuple[str | None, str]:
    """FILE or NAME=FILE."""
    name, joined, path = argument.partition("=")
    return (name, path) if joined and not os.path.exists(argument) else (None, argument)


def read_inputs(arguments: Iterable[str], signatures: Sequence[Signature]) -> dict[str, Array]:
    types = {signature.name: signature.dtype for signature in signatures}
    inputs: dict[str, Array] = {}
    for argument in arguments:
        for name, array in _read(*split_argument(argument), list(types)).items():
            if name not in types:
                raise Error(
                    f"{argument!r} gives {name!r}, but the model takes {', '.join(map(str, signatures)) or 'nothing'}; "
                    "write NAME=FILE.npy, or name the arrays of an .npz after the inputs"
                )
            if name in inputs:
                raise Error(f"input {name!r} is given twice")
            inputs[name] = _as_bfloat16(array) if types[name] is DType.BFLOAT16 else array
    return inputs


def _read(name: str | None, path: str, input_names: Sequence[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return {name or (input_names[0] if len(input_names) == 1 else Path(path).stem): content}
            if name and name not in content:
                raise Error(f"{path!r} has no array {name!r}; it has {list(content)}")
            return {key: np.asarray(content[key]) for key in ([name] if name else content)}
    except OSError as error:
        raise Error(f"cannot read {path!r}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise Error(f"{path!r} is not a whole .npy or .npz file of numbers; write it with numpy.save") from None


def _as_bfloat16(array: Array) -> Array:
    """The format has no such type. NumPy saves it as two raw bytes, and most people hold it in float32."""
    if array.dtype == np.dtype("V2"):
        return array.view(DType.BFLOAT16.numpy)
    return array.astype(DType.BFLOAT16.numpy) if array.dtype == np.float32 else array


def widened(array: Array) -> Array:
    """As float32, if NumPy itself does not have its type."""
    return array.astype(np.float32) if hasattr(ml_dtypes, array.dtype.name) else array


def write_outputs(path: str, outputs: Mapping[str, Array]) -> None:
    """Not by `np.savez`, which would take an output named "file" for its own argument."""
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, widened(array))
