"""A StableHLO program as a saved model keeps it: a portable artifact, with the bytes of its large constants apart."""

from collections.abc import Iterator, Mapping

from jax.interpreters import mlir
from jaxlib.mlir import passmanager
from jaxlib.mlir.dialects import stablehlo

from tilewright.dtypes import Array
from tilewright.frontends.stablehlo.blocks import Block
from tilewright.frontends.stablehlo.reader import parse_module
from tilewright.saved.weights import Weight

_LEAST_BYTES = 4096


def as_bytecode(content: bytes) -> bytes:
    """StableHLO promises to read old bytecode, but not old text."""
    version = stablehlo.get_version_from_compatibility_requirement(stablehlo.StablehloCompatibilityRequirement.WEEK_4)
    with mlir.make_ir_context() as context:
        module = parse_module(context, content, "the program")
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        return bytes(stablehlo.serialize_portable_artifact(module, version, allow_other_dialects=True))


def _constants(block: Block) -> Iterator[Array]:
    for operation in block.operations:
        if operation.name == "constant":
            yield operation.attributes["value"]
        for region in operation.regions:
            yield from _constants(region)


def cut_out_constants(content: bytes, main: Block) -> tuple[bytes, dict[str, Weight]]:
    """The rest, and each constant under the offset that it had."""
    found = {content.find(x.tobytes()): x for x in _constants(main) if x.nbytes >= _LEAST_BYTES}
    pieces, weights, end = [], {}, 0
    for start in sorted(found):
        if start >= end:
            pieces.append(content[end:start])
            weights[str(start)], end = Weight.of(found[start]), start + found[start].nbytes
    return b"".join([*pieces, content[end:]]), weights


def joined(rest: bytes, weights: Mapping[str, Weight]) -> bytes:
    content, taken = bytearray(), 0
    for start in sorted(weights, key=int):
        content += rest[taken : (taken := taken + int(start) - len(content))] + weights[start].unpacked().tobytes()
    return bytes(content + rest[taken:])
