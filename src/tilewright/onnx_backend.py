"""The standard `onnx.backend` interface. Pass this module wherever a backend is expected."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tilewright import api, devices
from tilewright.errors import Error
from tilewright.frontends.onnx.importer import refuse_unsupported_ops
from tilewright.model import Model, Outputs
from tilewright.targets.nvidia import NVIDIA_GPUS

_TARGETS = {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}


class Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> Outputs:
        """`inputs` is a sequence, a mapping by name, or a lone array."""
        if isinstance(inputs, Mapping):
            return self.model(**inputs)
        return self.model(*inputs) if isinstance(inputs, Sequence) else self.model(inputs)


class Backend(base.Backend):
    """Keyword arguments are those of `tilewright.compile`. Others, which test runners pass, are ignored."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _TARGETS.get(device) == "cpu" or (
            device in _TARGETS and not all(map(devices.hardware_problem, NVIDIA_GPUS))
        )

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            refuse_unsupported_ops(model)
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if device not in _TARGETS:
            raise Error(f"there is no device {device!r}; use CPU or CUDA")
        options = {name: value for name, value in kwargs.items() if name in (api.compile.__kwdefaults__ or {})}
        return Prepared(api.compile(model, **{"target": _TARGETS[device], **options}))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> Outputs:
        names = [name for name in node.input if name]
        if len(inputs) != len(names):
            raise Error(f"{len(inputs)} inputs were given; the node takes {names}")
        arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
