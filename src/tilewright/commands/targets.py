"""List the targets, and whether this machine can run each."""

import argparse
from typing import Any

from tilewright import devices
from tilewright.commands.options import add_json_option, as_json
from tilewright.errors import Error
from tilewright.targets import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def execute(parsed: argparse.Namespace) -> int:
    rows = list(map(_describe, [*devices.ALIASES, *TARGETS]))
    if parsed.json:
        print(as_json({"targets": rows}))
        return 0
    for row in rows:
        status = "runs here" if row["runs_here"] else f"does not run here: {row['problem']}"
        alias = f"{devices.ALIASES[row['name']]}; " if row["name"] in devices.ALIASES else ""
        print(f"{row['name']:<11} {alias}{status}" + (f" as {row['target']}" if alias and row["runs_here"] else ""))
    return 0


def _describe(name: str) -> dict[str, Any]:
    try:
        target, _ = devices.resolve(name, None)
    except Error as error:
        return {"name": name, "target": None, "runs_here": False, "problem": str(error)}
    problem = devices.hardware_problem(target)
    return {"name": name, "target": target.name, "runs_here": problem is None, "problem": problem}
