"""Markdown tables, and what they were measured on."""

import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import cpuinfo
import onnxruntime
import torch

from tilewright.runtime.pool import thread_count


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def replace_table(page: Path, name: str, table: str) -> None:
    """The one between the markers that bear this name."""
    section = f"<!-- {name} -->\n{table}\n<!-- /{name} -->"
    old = page.read_text("utf-8") if page.exists() else ""
    new, count = re.subn(f"<!-- {name} -->.*?<!-- /{name} -->", lambda _: section, old, flags=re.DOTALL)
    page.write_text(new if count else f"{old}\n{section}\n", "utf-8")


def row(*cells: str) -> Sequence[str]:
    """Shown at once, as a whole table takes minutes."""
    print(*cells, sep=" | ", file=sys.stderr, flush=True)
    return cells


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f}"


def summary(speedups: Sequence[float]) -> str:
    return f"Geometric mean {statistics.geometric_mean(speedups):.2f}x, least {min(speedups):.2f}x."


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}."
    threads = "1 thread" if thread_count() == 1 else f"{thread_count()} threads"
    return f"{cpuinfo.get_cpu_info()['brand_raw']}, {threads}, ONNX Runtime {onnxruntime.__version__}."
