"""Compile a source or load a saved model, call it once, and print a summary of its outputs."""

import argparse
import functools
import itertools
from typing import Any

import numpy as np

from tilewright import api
from tilewright.commands.array_files import read_inputs, split_argument, widened, write_outputs
from tilewright.commands.options import (
    SOURCE_HELP,
    add_compile_options,
    add_json_option,
    as_json,
    compile_options,
    refuse_overwriting,
    whole_number,
)
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.indexing.expression import Symbol
from tilewright.loading import load
from tilewright.measurement.inputs import random_inputs
from tilewright.model import Model
from tilewright.saved.contents import is_saved

_FIGURES = "minimum", "mean", "maximum"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="an .npy or .npz file; may be repeated. Inputs that no file gives are random",
    )
    parser.add_argument("--seed", type=functools.partial(whole_number, least=0), default=0, help="of the random inputs")
    parser.add_argument("--output", metavar="FILE", help="save the outputs as .npz")
    add_compile_options(parser)
    add_json_option(parser)


def execute(parsed: argparse.Namespace) -> int:
    refuse_overwriting([parsed.output], [parsed.source, *(split_argument(x)[1] for x in parsed.input)])
    model = _model(parsed)
    given = read_inputs(parsed.input, model.inputs)
    sizes = {
        extent: size
        for x in model.inputs
        if x.name in given
        for extent, size in zip(x.shape, given[x.name].shape, strict=False)  # the call reports a wrong rank
        if isinstance(extent, Symbol)
    }
    missing = [x for x in model.inputs if x.name not in given]
    inputs = given | dict(zip((x.name for x in missing), random_inputs(missing, sizes, parsed.seed), strict=True))
    results = model(**inputs)
    outputs: dict[str, Array] = {}
    for name, result in zip(results.names, results, strict=True):
        if isinstance(result, list):
            outputs |= {f"{name}[{number}]": array for number, array in enumerate(result)}
        elif result is not None:
            outputs[name] = result
    if parsed.output:
        write_outputs(parsed.output, outputs)

    read = [_signature(x.name, inputs[x.name]) | {"random": x.name not in given} for x in model.inputs]
    written = [_signature(name, array) | _statistics(array) for name, array in outputs.items()]
    if parsed.json:
        print(as_json({"target": model.target, "device": model.device, "inputs": read, "outputs": written}))
        return 0
    for row in read:
        print("input   {name}: {dtype}{shape}".format(**row) + ("  random" if row["random"] else ""))
    for row in written:
        figures = [f"{name} {row[name]:.6g}" for name in _FIGURES if row[name] is not None]
        figures += [f"{row['not_finite']} not finite"] if row["not_finite"] else []
        print("output  {name}: {dtype}{shape}  ".format(**row) + ", ".join(figures))
    print(f"ran {model.target} code on {model.device}")
    return 0


def _model(parsed: argparse.Namespace) -> Model:
    options = compile_options(parsed)
    if not is_saved(parsed.source):
        return api.compile(parsed.source, **options)
    target, device = options.pop("target"), options.pop("device")
    if given := [name for name, value in options.items() if value and value != "auto"]:
        raise Error(
            f"a saved model keeps its own {given[0].replace('_', ' ')}; to change it, use `tilewright compile -o`"
        )
    return load(parsed.source, target=target, device=device)


def _signature(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}


def _statistics(array: Array) -> dict[str, Any]:
    """Of the finite elements, or of their magnitudes if they are complex."""
    values = np.abs(array) if np.iscomplexobj(array) else widened(array)
    values = values[np.isfinite(values)]
    figures = [values.min().item(), values.mean(dtype=np.float64).item(), values.max().item()] if values.size else []
    return dict(itertools.zip_longest(_FIGURES, figures)) | {"not_finite": array.size - values.size}
