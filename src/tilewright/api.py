"""`tilewright.compile`."""

import copy
import functools
import numbers
import os
from collections.abc import Mapping
from typing import TypeAlias

import onnx

from tilewright import devices
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.importer import import_model, load_model
from tilewright.model import Model
from tilewright.pipeline import Options, compile_graph
from tilewright.trace import Trace

Source: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto"
PRECISIONS = {"f32": None, "bf16": DType.BFLOAT16}


def compile(  # noqa: A001
    source: Source,
    *,
    target: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    sizes: Mapping[str, int] | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Model:
    """Compile an ONNX model, given as a path or as a `ModelProto`.

    Args:
        target: What to generate code for; `tilewright targets` lists the names. By default, the best device present.
        device: "sim" runs the target's kernels in the simulator. By default they run on the target's hardware.
        precision: "bf16" rounds the operands of float32 contractions to bfloat16.
        sizes: Values for some of the model's dynamic sizes, by name. The model then takes only those.
        dump: A folder that receives the IR after every stage, and each stage's time.
    """
    if precision is not None and precision not in PRECISIONS:
        raise Error(f"there is no precision {precision!r}; use {' or '.join(PRECISIONS)}")
    fixed = dict(sizes or {})
    for name, size in fixed.items():
        if not isinstance(size, numbers.Integral) or size < 0:
            raise Error(f"size {name!r} is {size!r}; it must be a whole number, 0 or more")
    resolved, device = devices.resolve(target, device)
    options = Options(resolved, PRECISIONS[precision or "f32"], simulated=device == devices.SIMULATOR)
    proto = _read(source)

    def build(more_sizes: Mapping[str, int], dump: str | os.PathLike[str] | None = None) -> Model:
        trace = Trace(dump)
        program = compile_graph(import_model(proto, {**fixed, **more_sizes}), options, trace)
        return Model(program, device, functools.partial(devices.load, device), build)

    return build({}, dump)


def _read(source: Source) -> onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        return load_model(source)
    if not isinstance(source, onnx.ModelProto):
        raise Error(f"cannot compile a {type(source).__name__}; pass the path of an ONNX file, or an onnx.ModelProto")
    return copy.deepcopy(source)  # a call with unusual sizes reads it again, whatever the caller has done to it since
