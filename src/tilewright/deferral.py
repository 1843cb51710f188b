"""ONNX models that can be compiled only once they are called.

Two things may be open until then: the form of an input (its rank, the length of a sequence, whether an optional is
there), and the values of small inputs or of sizes that an op needs as constants. Each answer gets a model of its own.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.frontends.onnx.importer import import_model, refuse_unsupported_ops
from tilewright.frontends.onnx.interface import Form, input_signatures, open_inputs
from tilewright.frontends.onnx.stored import OnnxModel
from tilewright.graph.control import ValuesNeededError
from tilewright.graph.ir import Graph
from tilewright.model import Model, Outputs, as_array
from tilewright.program import Program, Signature
from tilewright.runtime import arrays
from tilewright.runtime.remembering import remembered

Build = Callable[[Callable[[Mapping[str, int]], Graph]], Model]
_MOST_MODELS = 32


class Deferred(Model):
    """Its `outputs` and its `program` are empty, as not even the ranks of the results are known."""

    def __init__(self, source: "Source", inputs: tuple[Signature, ...], deciding: Collection[str]) -> None:
        self.program = Program(source.target, inputs, (), (), (), (), (), {})
        self.target, self.device, self.inputs, self.outputs = source.target, source.device, inputs, ()
        self._names, self._source, self._deciding = tuple(x.name for x in inputs), source, deciding
        self._model_for = remembered(self._build, _MOST_MODELS)

    def _build(self, key: Any) -> Model:
        raise NotImplementedError


class _ByForm(Deferred):
    def _build(self, key: tuple[tuple[str, Form], ...]) -> Model:
        return replace(self._source, forms=dict(key)).model()

    def __call__(self, /, *positional: Any, **named: Any) -> Outputs:
        forms: dict[str, Hashable] = {}
        tensors: list[Any] = []
        for x, value in zip(self.inputs, self._in_order(positional, named), strict=True):
            if x.name not in self._deciding:
                tensors.append(value)
            elif value is None:
                forms[x.name] = None
            elif x.outer_type != "sequence":
                tensors.append(value)
                forms[x.name] = len(as_array(value, x).shape)
            elif isinstance(value, list | tuple):
                tensors += value
                forms[x.name] = tuple(len(as_array(y, replace(x, outer_type="")).shape) for y in value)
            else:
                raise Error(f"input {x.name!r} is a sequence; pass a list of arrays")
        return self._model_for(tuple(forms.items()))(*tensors)


class _ByValue(Deferred):
    def __init__(self, source: "Source", needed: ValuesNeededError) -> None:
        super().__init__(source, input_signatures(source.stored.proto, source.sizes, source.forms), needed.inputs)
        self._sizes = needed.sizes

    def _build(self, key: tuple[Any, Any]) -> Model:
        known, sizes, source = *key, self._source
        values = {x.name: np.frombuffer(data, x.outer_type or x.dtype.numpy).reshape(shape) for x, shape, data in known}
        return replace(source, sizes={**source.sizes, **dict(sizes)}, values={**source.values, **values}).model()

    def __call__(self, /, *positional: Any, **named: Any) -> Outputs:
        given = self._in_order(positional, named)
        values = list(map(as_array, given, self.inputs))
        sizes = zip(map(str, self.program.sizes), self.sizes_of(values), strict=True)
        hosted = ((x, arrays.to_host(y)) for x, y in zip(self.inputs, values, strict=True) if x.name in self._deciding)
        known = tuple((x, array.shape, array.tobytes()) for x, array in hosted)
        return self._model_for((known, tuple(pair for pair in sizes if pair[0] in self._sizes)))(*given)


@dataclass(frozen=True)
class Source:
    """A model, and what has been settled about it so far."""

    stored: OnnxModel
    target: str
    device: str
    build: Build
    sizes: Mapping[str, int]
    forms: Mapping[str, Form] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)

    def model(self) -> Model:
        if not self.forms and (names := open_inputs(self.stored.proto)):
            refuse_unsupported_ops(self.stored.proto)
            return _ByForm(self, input_signatures(self.stored.proto, self.sizes, {}), names)
        try:
            return self.build(lambda sizes: import_model(self.stored, {**self.sizes, **sizes}, self.forms, self.values))
        except ValuesNeededError as needed:
            return _ByValue(self, needed)
