"""Parses StableHLO with jaxlib, and copies it into blocks. What cannot be translated is reported all at once."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.frontends.stablehlo.blocks import Block, Operation, Type
from tilewright.frontends.stablehlo.idioms import with_softmaxes
from tilewright.frontends.stablehlo.operators import TRANSLATORS
from tilewright.graph import limits

_BYTECODE = b"ML\xefR"
_MOST_LOCATIONS = 5
_RECORDS = (
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
)
_WORDS = stablehlo.ComparisonDirectionAttr, stablehlo.ComparisonTypeAttr, stablehlo.FftTypeAttr, stablehlo.TransposeAttr
_TYPES = {
    "i1": DType.BOOL,
    "bf16": DType.BFLOAT16,
    **{f"f{bits}": DType(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{sign}i{bits}": DType(f"{sign}int{bits}") for sign in ("u", "") for bits in (8, 16, 32, 64)},
}
_SPELLINGS = {dtype: spelling for spelling, dtype in _TYPES.items()}
_ADVICE = "docs/stablehlo.md lists the ops. From JAX, export with platforms=['tilewright'] to avoid most custom calls"

stablehlo.register_stablehlo_passes()


def read_main(content: bytes, label: str) -> Block:
    """`content` is text or bytecode, and `label` says where it came from."""
    with mlir.make_ir_context() as context:
        try:
            module = parse_module(context, content, label)
            _run_pass(module, "stablehlo-legalize-deprecated-ops{fail-on-unused=false}")
        except (ir.MLIRError, ValueError) as error:
            raise Error(f"{label} is not StableHLO that jaxlib can read: {error}") from None
        return with_softmaxes(_Reader(module, label).main(), {})


def parse_module(context: Any, content: bytes, label: str) -> Any:
    context.allow_unregistered_dialects = True
    if content.startswith(_BYTECODE):
        return stablehlo.deserialize_portable_artifact(context, content)
    limits.BRACKETS.check(_bracket_depth(content), label)
    return ir.Module.parse(content.decode())


def _bracket_depth(text: bytes) -> int:
    """jaxlib's parser recurses until its stack overflows."""
    codes = np.frombuffer(re.sub(rb'"(?:[^"\\\n]++|\\.)*+"|//.*|->', b"", text), np.uint8)
    brackets = codes[np.isin(codes, list(b"([{<>}])"))]
    return int(np.where(np.isin(brackets, list(b"([{<")), 1, -1).cumsum().max(initial=0))


def _run_pass(module: Any, name: str) -> None:
    passmanager.PassManager.parse(f"builtin.module(func.func({name}))").run(module.operation)


@functools.cache
def expansion(name: str, operands: tuple[Type, ...], result: Type) -> Block | None:
    """How jaxlib writes an elementwise CHLO op in StableHLO. It is asked about scalars, which serves every shape."""
    *taken, given = (
        f"tensor<complex<{_SPELLINGS[x.dtype]}>>" if x.parts == 2 else f"tensor<{_SPELLINGS[x.dtype]}>"
        for x in (*operands, result)
    )
    names = [f"%x{number}" for number in range(len(taken))]
    arguments = ", ".join(map("{}: {}".format, names, taken))
    call = f'"{name}"({", ".join(names)}) : ({", ".join(taken)}) -> {given}'
    try:
        module = ir.Module.parse(f"func.func @main({arguments}) -> {given} {{ %y = {call} return %y : {given} }}")
        _run_pass(module, "chlo-legalize-to-stablehlo")
    except ir.MLIRError:
        return None
    return None if "chlo." in str(module) else _Reader(module, name).main()


class _Reader:
    def __init__(self, module: Any, label: str) -> None:
        self._label = label
        self._functions = {x.sym_name.value: x for x in module.body.operations if x.operation.name == "func.func"}
        self._numbers: dict[Any, int] = {}
        self._new_numbers = itertools.count()
        self._unsupported: dict[str, dict[str, None]] = defaultdict(dict)

    def main(self) -> Block:
        public = [name for name, x in self._functions.items() if "private" not in str(x.sym_visibility)]
        if "main" not in self._functions and len(public) != 1:
            raise Error(f"{self._label} must have a function @main, or just one public function; it has {public}")
        name = "main" if "main" in self._functions else public[0]
        bodies = {name: function.regions[0] for name, function in self._functions.items()}
        limits.check_expansion(bodies[name], bodies, _callees_and_regions)
        block = self._function(name)
        if self._unsupported:
            lines = (f"  {what}: {_listed(places)}" for what, places in self._unsupported.items())
            raise Error("\n".join([f"{self._label} has ops or types that are not supported:", *lines, _ADVICE]))
        return block

    def _function(self, name: str, arguments: Sequence[int] | None = None) -> Block:
        if name not in self._functions or self._functions[name].is_external:
            raise Error(f"function @{name} of {self._label} has no body")
        return self._block(self._functions[name].body, arguments)

    def _block(self, region: Any, given: Sequence[int] | None = None) -> Block:
        """`given` has the numbers of the arguments, if they are values of a caller."""
        *body, end = (view.operation for view in region.blocks[0].operations)
        if end.name not in ("func.return", "stablehlo.return"):
            self._unsupported[end.name][_location(end)] = None
        values = list(region.blocks[0].arguments)
        arguments = dict(zip(self._define(values, given), (self._type(x, _location(x)) for x in values), strict=True))
        operations = tuple(operation for op in body for operation in self._operations(op))
        return Block(arguments, operations, tuple(self._numbers[x] for x in end.operands))

    def _define(self, values: Any, given: Sequence[int] | None = None) -> Sequence[int]:
        numbers = given or [next(self._new_numbers) for _ in values]
        self._numbers.update(zip(values, numbers, strict=True))
        return numbers

    def _type(self, value: Any, location: str) -> Type:
        is_tensor = isinstance(value.type, ir.RankedTensorType)
        spelling = str(value.type.element_type) if is_tensor else ""
        part = spelling.removeprefix("complex<").removesuffix(">")
        if part not in _TYPES or value.type.encoding is not None:
            self._unsupported[f"type {value.type if part in _TYPES or not is_tensor else spelling}"][location] = None
            return Type(DType.BOOL, 0, ())
        return Type(_TYPES[part], 1 if part == spelling else 2, tuple(n if n >= 0 else None for n in value.type.shape))

    def _operations(self, op: Any) -> tuple[Operation, ...]:
        name, location = op.name.removeprefix("stablehlo."), _location(op)
        operands, types = tuple(self._numbers[x] for x in op.operands), [self._type(x, location) for x in op.results]
        is_known = op.name.startswith(("stablehlo.", "chlo.", "func."))
        attributes: dict[str, Any]
        if name in ("constant", "chlo.constant", "arith.constant"):
            name, attributes = "constant", {"value": _elements(op, types[0])}
            if attributes["value"] is None and types[0].parts:
                self._unsupported["a constant that is not dense"][location] = None
        else:
            attributes = {key: _attribute(op.attributes[key]) for key in op.attributes} if is_known else {}
        if name == "composite" and attributes["name"].startswith("chlo.") and attributes["name"] in TRANSLATORS:
            name, attributes = attributes["name"], attributes.get("composite_attributes", {})
        if name in ("func.call", "composite"):
            callee = self._function(attributes.get("callee") or attributes["decomposition"], operands)
            self._define(op.results, callee.results)
            return callee.operations
        regions = [self._block(x) for x in op.regions if x.blocks]
        if name == "custom_call":
            name = f"@{attributes['call_target_name']}"
            regions += map(self._function, attributes.get("called_computations", []))
        elif name.startswith("chlo.") and (expanded := self._expand(name, op, types, attributes)):
            name, regions = "map", [expanded]
        if name not in TRANSLATORS:
            self._unsupported[f"custom call {name}" if name.startswith("@") else op.name][location] = None
        results = dict(zip(self._define(op.results), types, strict=True))
        return (Operation(name, operands, results, attributes, tuple(regions), location),)

    def _expand(self, name: str, op: Any, results: list[Type], attributes: dict[str, Any]) -> Block | None:
        *operands, result = (
            x._replace(shape=()) for x in (*(self._type(x, _location(op)) for x in op.operands), *results)
        )
        is_translated = name in TRANSLATORS and all(x.parts == 1 for x in operands)
        return None if is_translated or attributes or len(results) != 1 else expansion(name, tuple(operands), result)


def _callees_and_regions(region: Any) -> Iterator[tuple[str, list[Any]]]:
    for op in (op for block in region.blocks for op in block.operations):
        callees = (op.attributes[key].value for key in ("callee", "decomposition") if key in op.attributes)
        yield next(callees, ""), list(op.regions)


def _listed(places: Collection[str]) -> str:
    more = f" and {len(places) - _MOST_LOCATIONS} more" if len(places) > _MOST_LOCATIONS else ""
    return ", ".join(itertools.islice(places, _MOST_LOCATIONS)) + more


def _location(owner: Any) -> str:
    """The innermost line of source, or else a name."""
    text = str(owner.location)
    if place := re.search(r'"([^"]*)":(\d+):', text):
        return f"line {place[2]}" if place[1] == "-" else f"{place[1]}:{place[2]}"
    return text.removeprefix("loc(").removesuffix(")").strip('"')


def _attribute(attribute: Any) -> Any:
    """Lists, dictionaries, words and numbers. None stands for a kind that no translator reads."""
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseIntElementsAttr | ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return np.array(attribute).reshape(-1).tolist()
    if isinstance(attribute, ir.ArrayAttr):
        return list(map(_attribute, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: _attribute(entry.attr) for entry in attribute}
    for kind in _RECORDS:
        if kind.isinstance(attribute):
            return {key: getattr(kind(attribute), key) for key in vars(kind) if "_dim" in key or key.endswith("_map")}
    return next((kind(attribute).value for kind in _WORDS if kind.isinstance(attribute)), None)


def _elements(op: Any, result: Type) -> Array | None:
    """A last axis holds the parts. A constant whose elements are all alike has no other axis."""
    if result.parts == 1 and result.dtype is not DType.BFLOAT16:
        if not isinstance(value := op.attributes["value"], ir.DenseElementsAttr):
            return None
        array = np.asarray(value)
        return np.array(array[(0,) * array.ndim] if value.is_splat and array.size else array)[..., None]
    # jaxlib shows complex numbers and bfloat16 only as text: all the bytes in hexadecimal, or number by number.
    if not result.parts or not (
        found := re.search(r"dense<([^>]*)>", op.clone(ip=False).get_asm(assume_verified=True))
    ):
        return None
    if found[1].startswith('"'):
        array = np.frombuffer(bytes.fromhex(found[1][3:-1]), result.dtype.numpy)
    else:
        array = np.array(
            [_number(word, result.dtype) for word in re.findall(r"[-+.\w]+", found[1])], result.dtype.numpy
        )
    return array if array.size == result.parts else array.reshape([*(n or 0 for n in result.shape), result.parts])


def _number(word: str, dtype: DType) -> Any:
    return np.array(int(word, 16), f"u{dtype.bytes}").view(dtype.numpy) if word.startswith("0x") else float(word)
