"""The function bodies by which ONNX defines some of its ops in terms of others."""

from typing import Any

import onnx

from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, full_name, schema_of
from tilewright.frontends.onnx.values import Coded, Value, tensors_in, type_of


def has_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _type_proto(value: Value) -> onnx.TypeProto:
    if value is None or value == []:
        return onnx.TypeProto()
    x = tensors_in(value)[0]
    code = onnx.helper.np_dtype_to_tensor_dtype(type_of(value if isinstance(value, Coded) else x).numpy)
    tensor = onnx.helper.make_tensor_type_proto(code, [str(n) if n.constant is None else n.constant for n in x.shape])
    return onnx.helper.make_sequence_type_proto(tensor) if isinstance(value, list) else tensor


def _version(versions: list[int], opset: int) -> int:
    """A body may be written for a later opset than the op itself."""
    return max((version for version in versions if version <= opset), default=min(versions))


def standard_body(node: Node) -> onnx.FunctionProto:
    schema = schema_of(full_name(node.proto), node.opset)
    if not has_body(schema):
        raise Error("it is not supported")
    if schema.has_context_dependent_function:
        proto = onnx.NodeProto(op_type=node.op, domain=node.proto.domain, output=node.proto.output)
        proto.input.extend(
            "" if value is None else name for name, value in zip(node.proto.input, node.inputs, strict=True)
        )
        for name, attribute in node.attribute_protos.items():
            proto.attribute.append(attribute)
            proto.attribute[-1].name = name
        version = _version(schema.context_dependent_function_opset_versions, node.opset)
        types = [_type_proto(value).SerializeToString() for value in node.inputs]
        try:
            text = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
            raise Error(f"ONNX cannot expand it: {error}") from None
    else:
        text = schema.get_function_with_opset_version(_version(schema.function_opset_versions, node.opset))
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    if not function.node:
        for size in (size for value in node.inputs for x in tensors_in(value) for size in x.shape):
            node.static(size, "a size that ONNX's function body needs")
        raise Error("ONNX has no function body for these attributes and inputs")
    function.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.type)
    return function
