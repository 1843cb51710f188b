"""Checks Tilewright's results, times it beside its peers, and writes the tables of docs/performance.md.

Each suite that is asked for replaces its own table, between the markers that bear its name.
"""

import argparse
import functools
from pathlib import Path

from benchmarks import functions, models, operations, torch_models
from benchmarks.tables import replace_table

_PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--models", choices=["cuda"], help="time whole models on this device; see cpu_models for CPUs")
    parser.add_argument("--random-weights", action="store_true", help="build the models without downloading them")
    parser.add_argument("--products", type=Path, metavar="FILE", help="gemm lines, beside cuBLAS and Inductor")
    parser.add_argument("--splits", type=Path, metavar="FILE", help="driver lines, under each setting of `split`")
    parser.add_argument("--survey", type=Path, metavar="FILE", help="many driver lines, summed up by direction")
    parser.add_argument("--torch-models", type=Path, metavar="FILE", help="PyTorch models; the table takes its name")
    parser.add_argument("--attention", action="store_true", help="in both directions, beside cuDNN")
    parser.add_argument("--fused", action="store_true", help="small PyTorch functions, beside Inductor")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="time only every Nth line of the survey")
    parser.add_argument("--page", type=Path, default=_PAGE, help="the page that holds the tables")
    arguments = parser.parse_args()

    suites = {
        f"models-{arguments.models}": arguments.models and functools.partial(models.table, arguments.random_weights),
        "attention": arguments.attention and functions.attention_table,
        "fused": arguments.fused and functions.fused_table,
        "products": arguments.products and functools.partial(operations.products_table, arguments.products),
        "splits": arguments.splits and functools.partial(operations.splits_table, arguments.splits),
        "survey": arguments.survey and functools.partial(operations.survey_table, arguments.survey, arguments.every),
    }
    if path := arguments.torch_models:
        suites[path.stem] = functools.partial(torch_models.table, path)
    if not any(suites.values()):
        parser.error("name at least one suite")
    for name, suite in suites.items():
        if suite:
            print(table := suite(), flush=True)
            replace_table(arguments.page, name, table)


if __name__ == "__main__":
    main()
