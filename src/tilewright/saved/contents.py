"""What a saved model holds: its source, which every later release can compile, and one release's code for one target.

The portable form is the source in its own standard language, and not Graph IR. Those languages outlast any IR of ours,
and only a front end can read a model anew for a call that breaks an assumption.
"""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tilewright.dtypes import Array
from tilewright.files import PACKAGE, digest_of
from tilewright.program import Program
from tilewright.saved import container, programs
from tilewright.saved.weights import Weight, shared_with

SUFFIX = ".tw"


class Portable(NamedTuple):
    language: str  # "onnx", "torch", "stablehlo" or "miopen"
    graph: bytes  # without the weights
    weights: Mapping[str, Weight] = {}
    details: Mapping[str, Any] = {}  # JSON, for the language's front end


class Contents(NamedTuple):
    source: Portable
    settings: Mapping[str, Any]  # arguments of `compile` that hold for any target
    release: str  # the digest of the package that compiled it
    target: str
    processor: str
    features: str
    program: Program | None  # none for the simulator, for a model that only a call can compile, or of another release


def is_saved(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike) and os.fsdecode(source).lower().endswith(SUFFIX)


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    numbers: dict[int, tuple[int, Array]] = {}

    def number_of(array: Array) -> int:
        return numbers.setdefault(id(array), (len(numbers), array))[0]

    def number_of_bytes(data: bytes) -> int:
        return number_of(np.frombuffer(data, np.uint8))

    source, program = contents.source, contents.program
    weights = shared_with(program.all_constants if program else (), source.weights)
    document = contents._asdict() | {
        "source": source._asdict()
        | {
            "graph": number_of_bytes(source.graph),
            "weights": {name: x._asdict() | {"array": number_of(x.array)} for name, x in weights.items()},
        },
        "program": program and number_of_bytes(json.dumps(programs.encode(program, number_of)).encode()),
    }
    container.write(path, document, [array for _, array in numbers.values()])


def read(path: str | os.PathLike[str]) -> Contents:
    document, arrays = container.read(path)
    source, program = document["source"], None
    weights = {
        name: Weight(arrays[x["array"]], tuple(x["shape"]), tuple(x["order"]), x["panel"])
        for name, x in source["weights"].items()
    }
    if document["program"] is not None and document["release"] == digest_of(PACKAGE):
        program = programs.decode(json.loads(arrays[document["program"]].tobytes()), arrays)
    portable = Portable(source["language"], arrays[source["graph"]].tobytes(), weights, source["details"])
    return Contents(**document | {"source": portable, "program": program})
