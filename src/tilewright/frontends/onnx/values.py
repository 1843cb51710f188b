"""What a name in an ONNX graph can stand for."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.graph import interpreter, limits
from tilewright.graph.ir import Constant, Graph, Input, Structured, Tensor, in_order
from tilewright.graph.ops.codes import Format
from tilewright.indexing.expression import Symbol
from tilewright.indexing.maps import symbols_of


class Coded(NamedTuple):
    """A tensor of a type that kernels only convert and move."""

    codes: Tensor
    form: Format


Value: TypeAlias = "Tensor | Coded | list[Tensor] | None"  # a list is a sequence, and None an empty optional


def numpy_type(code: int) -> np.dtype[Any]:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"element type {code} is not one that ONNX defines")
    if code == onnx.TensorProto.STRING:
        raise Error("strings are not supported; turn them into numbers before the model")
    return onnx.helper.tensor_dtype_to_np_dtype(code)


def element_type(code: int) -> DType:
    return DType.of(numpy_type(code))


def any_type(code: int) -> DType | Format:
    return Format.of(numpy_type(code)) or element_type(code)


def type_of(value: Tensor | Coded) -> DType | Format:
    return value.form if isinstance(value, Coded) else value.dtype


def tensors_in(value: Value) -> list[Tensor]:
    if isinstance(value, Coded):
        return [value.codes]
    return [value] if isinstance(value, Tensor) else value or []


def constant(array: Array, name: str = "") -> Tensor | Coded:
    form = Format.of(array.dtype)
    return Coded(Constant(array.view(np.uint8), name), form) if form else Constant(array, name)


def sizes_in(x: Tensor) -> set[Symbol]:
    """The dynamic sizes that `x` depends on."""
    sources = in_order([x])
    bodies = (source.body.symbols for source in sources if isinstance(source, Structured))
    return {size for size in symbols_of(n for source in sources for n in source.shape).union(*bodies) if size.is_size}


def folded(x: Tensor) -> Tensor:
    """A constant, if `x` depends on no input and no size, and is not far larger than what it is made of."""
    sources = in_order([x])
    if any(isinstance(source, Input) for source in sources) or sizes_in(x) or not interpreter.is_affordable(sources):
        return x
    return Constant(interpreter.interpret(Graph((), {"": x}), [])[0], x.name)


def array_of(proto: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    if any(extent < 0 for extent in proto.dims):
        raise Error(f"the shape {list(proto.dims)} has a negative size")
    limits.RANK.check(len(proto.dims), "a tensor")
    limits.ELEMENTS.check(math.prod(proto.dims), "a tensor")
    if isinstance(proto, onnx.SparseTensorProto):
        values, indices = array_of(proto.values), array_of(proto.indices)
        dense = np.zeros(tuple(proto.dims), values.dtype)
        try:
            dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = values
        except (IndexError, ValueError) as error:
            raise Error(f"the indices of a sparse tensor do not fit it: {error}") from None
        return dense
    if onnx.external_data_helper.uses_external_data(proto):
        raise Error("its data was not loaded; pass the model's path instead")
    numpy_type(proto.data_type)
    try:
        return numpy_helper.to_array(proto)
    except ValueError as error:
        raise Error(str(error)) from None
