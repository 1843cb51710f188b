"""Times MiniLM on the CPU from the start of a process to its first result, beside ONNX Runtime.

Each time is the median of fresh processes, with the model's file in the page cache. Memory is the peak resident size.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub

from benchmarks.tables import machine, markdown, row

_SCRIPT = """
import sys, time, numpy as np
source, saved, batch, length = sys.argv[1:]
{start}
ids = np.full((int(batch), int(length)), 2023)
inputs = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
result, ended = run(**inputs)[0], time.monotonic()
run(**inputs), run(**inputs)
print(ended, open("/proc/self/status").read().split("VmHWM:")[1].split()[0], np.abs(result).mean())
"""
_COMPILE = "import tilewright; run = tilewright.compile(source, target='cpu')"
_STARTS = {  # each with whether the cache is empty
    "`compile`, with an empty cache": (_COMPILE, True),
    "`compile`, with its kernels in the cache": (_COMPILE, False),
    "`load`": ("import tilewright; run = tilewright.load(saved)", True),
    "ONNX Runtime": (
        "import onnxruntime; session = onnxruntime.InferenceSession(source); run = lambda **x: session.run(None, x)",
        True,
    ),
}


def _process(start: str, cache: str, *arguments: object) -> tuple[float, float, float]:
    """Its seconds to the result, its peak megabytes, and the result's mean magnitude."""
    command = [sys.executable, "-c", _SCRIPT.format(start=start), *map(str, arguments)]
    started = time.monotonic()
    ended, kilobytes, mean = subprocess.check_output(command, env={**os.environ, "TILEWRIGHT_CACHE": cache}).split()
    return float(ended) - started, int(kilobytes) / 1024, float(mean)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployment", description=__doc__)
    parser.add_argument("--model", help="MiniLM's ONNX file (default: download it)")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    source = arguments.model or huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    rows, means = [], []
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "minilm.tw")
        _process(f"{_COMPILE}; run.save(saved)", folder, source, saved, 1, 1)
        for name, (start, is_cold) in _STARTS.items():
            caches = [tempfile.mkdtemp(dir=folder) if is_cold else folder for _ in range(arguments.repeats + 1)]
            seconds = statistics.median(_process(start, cache, source, saved, 1, 16)[0] for cache in caches[1:])
            _, megabytes, mean = _process(start, caches[0], source, saved, 16, 128)
            rows.append(row(name, f"{seconds:.2f} s", f"{megabytes:.0f} MB"))
            means.append(mean)
        sizes = (
            f"The saved file has {saved.stat().st_size >> 20} MB, and the ONNX file {os.path.getsize(source) >> 20}."
        )
    assert max(means) - min(means) <= 1e-4 * min(means), f"the results differ: {means}"
    print(markdown(("Start", "To the first result, at 1x16", "Peak memory, over three calls at 16x128"), rows))
    print(f"\n{sizes} {machine('cpu')}")


if __name__ == "__main__":
    main()
