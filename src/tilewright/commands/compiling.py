"""Compile a source, perhaps save it, and print its signature, its kernels and the time that it took."""

import argparse
import time
from typing import Any

from tilewright import api
from tilewright.commands.options import (
    SOURCE_HELP,
    add_compile_options,
    add_json_option,
    as_json,
    compile_options,
    refuse_overwriting,
)
from tilewright.explanation.facts import number_or_formula
from tilewright.program import Launch, Signature


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("-o", "--output", metavar="FILE.tw", help="save the model, for `run` or `tilewright.load`")
    add_compile_options(parser)
    add_json_option(parser)


def execute(parsed: argparse.Namespace) -> int:
    refuse_overwriting([parsed.output], [parsed.source])
    started = time.perf_counter()
    model = api.compile(parsed.source, **compile_options(parsed))
    seconds, program = time.perf_counter() - started, model.program
    if parsed.output:
        model.save(parsed.output)
    launches = [_launch(launch) for segment in program.segments for launch in segment.launches]
    if parsed.json:
        document = {
            "target": model.target,
            "inputs": list(map(_signature, model.inputs)),
            "outputs": list(map(_signature, model.outputs)),
            "kernels": len(program.kernels),
            "launches": launches,
            "compile_seconds": seconds,
        }
        print(as_json(document))
        return 0
    for role, signatures in (("input", model.inputs), ("output", model.outputs)):
        for signature in signatures:
            print(f"{role:<7} {signature}")
    for row in launches:
        conditions = "".join(f", if {condition}" for condition in row["conditions"])
        print(
            "kernel  {kernel} for {name!r}: workgroups {workgroup_count}, threads {threads}".format(**row) + conditions
        )
    print(f"compiled for {model.target} in {seconds:.2f} s; distinct kernels: {len(program.kernels)}")
    return 0


def _signature(signature: Signature) -> dict[str, Any]:
    return {
        "name": signature.name,
        "dtype": str(signature.dtype),
        "shape": list(map(number_or_formula, signature.shape)),
    }


def _launch(launch: Launch) -> dict[str, Any]:
    return {
        "name": launch.name,
        "kernel": launch.kernel.name,
        "workgroup_count": number_or_formula(launch.kernel.workgroup_count),
        "threads": launch.kernel.threads,
        "conditions": [f"{condition} >= 0" for condition in launch.conditions],
    }
