"""Compiles PyTorch's OpInfo entries in strict mode, and compares results and gradients with eager mode.

    python suites/opinfo.py --jobs 8 --write-docs     every entry; a second run continues where the first stopped
    python suites/opinfo.py 'nn.functional.*' erfc    these entries, whatever they gave before

Each result is copied inside the compiled function, so that a view too is read by a kernel. A sample that draws random
numbers cannot match eager mode, so its values are compared with PyTorch's for the same draws, and it is counted apart.
"""

import argparse
import contextlib
import copy
import fnmatch
import functools
import itertools
import json
import logging
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import default_partition
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves, tree_map_only

import tilewright
from tilewright.frontends.torch.sampling import SAMPLERS
from tilewright.frontends.torch.seeds import merge_seeds
from tilewright.torch_backend.backend import compile_module

PAGE = Path(__file__).parents[1] / "docs" / "pytorch-operators.md"
HEADING = "### Results"
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 3e-2}
OUTCOMES = {
    "matches": "Match eager mode",
    "random": "Are random, and match PyTorch for the same draws",
    "refused": "Have an op that is not compiled",
    "untraced": "Are not traced by PyTorch as one graph",
    "wrong": "Give a wrong result",
    "crashes": "End in an error",
}
REASONS = {  # by a pattern of the refusal
    "complex": "Use complex numbers",
    "_assert_scalar|_local_scalar_dense|a size does not": "Have a size or a number that depends on data",
    "linalg|cholesky|qr|lu_unpack|triangular": "Factorise a matrix, solve with one or take its exponential",
    "no translation": "Have another op with no translation",
}
ENTRIES = {".".join(filter(None, [x.name, x.variant_test_name])): x for x in common_methods_invocations.op_db}


def observe(function, sample):
    """The results, the arguments after the call, and the gradients."""
    sample = sample.transform(
        lambda x: copy.deepcopy(x.detach()).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
    )
    arguments = [x for x in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(x)]
    torch.manual_seed(0)
    results = tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
    outputs, leaves = ([x for x in xs if torch.is_tensor(x) and x.requires_grad] for xs in (results, arguments))
    if not outputs or not leaves:
        return results, arguments, []
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in outputs]
    return results, arguments, torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)


def with_the_same_draws(module, inputs):
    """A backend that leaves all but the draws to PyTorch."""

    def run(graph, _):
        return make_boxed_func(graph)

    with sdpa_kernel(SDPBackend.MATH):
        return aot_autograd(
            fw_compiler=run,
            inference_compiler=lambda graph, _: run(merge_seeds(graph), _),
            partition_fn=lambda joint, *rest, **named: default_partition(merge_seeds(joint), *rest, **named),
            decompositions=SAMPLERS,
        )(module, inputs)


def judge(entry, sample, options):
    """The outcome for one sample and its reason, or None if eager mode rejects the sample or no graph is captured."""
    graphs = []

    def function(*arguments, **keywords):
        return tree_map_only(torch.Tensor, torch.clone, entry.op(*arguments, **keywords))

    def strict(module, inputs):
        graphs.append(module)
        return compile_module(module, inputs, {"strict": True})

    def through(backend):
        torch.compiler.reset()
        return observe(torch.compile(function, backend=backend, fullgraph=True, dynamic=options.dynamic), sample)

    try:
        expected = observe(function, sample)
    except Exception:
        return None
    is_random = not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    try:
        actual = through(strict)
        # Random values differ from eager mode's, and those of an empty tensor are not defined.
        values = through(with_the_same_draws) if is_random else actual if "empty" in entry.name else expected
    except Exception as error:
        if options.verbose:
            traceback.print_exc()
        if isinstance(error, tilewright.Error) and "cannot be compiled" in str(error):
            return "refused", str(error).partition("\n")[2]
        problem = f"{type(error).__name__}: {error}"
        with contextlib.suppress(Exception):
            through("aot_eager")
            return "crashes", problem
        return "untraced", problem
    compare = functools.partial(torch.testing.assert_close, equal_nan=True)
    tolerance = TOLERANCES.get(options.dtype, 1e-4 if options.dtype.is_floating_point else 1e-5)
    try:
        compare(*(tree_map_only(torch.Tensor, torch.zeros_like, x) for x in (actual, expected)))  # types and shapes
        compare(actual, values, rtol=tolerance, atol=tolerance)
    except AssertionError as error:
        return "wrong", str(error)
    return ("random" if is_random else "matches", "") if graphs else None


def run_entry(options, name):
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    # Entries seed themselves through this, which Dynamo cannot trace.
    common_methods_invocations.wrapper_set_seed = lambda op, *arguments, **keywords: op(*arguments, **keywords)
    entry, worst = ENTRIES[name], None
    torch.manual_seed(0)
    has_gradients = entry.supports_autograd and options.dtype.is_floating_point
    for sample in list(itertools.islice(entry.sample_inputs("cpu", options.dtype, has_gradients), options.samples)):
        if verdict := judge(entry, sample, options):
            worst = max(worst or verdict, verdict, key=lambda x: list(OUTCOMES).index(x[0]))
    outcome, reason = worst or ("untraced", "no sample runs on a CPU")
    return {"name": name, "outcome": outcome, "reason": reason}


def short_reason(record):
    if record["outcome"] != "refused":
        return OUTCOMES[record["outcome"]]
    return next(
        (reason for words, reason in REASONS.items() if re.search(words, record["reason"])), OUTCOMES["refused"]
    )


def write_docs(records):
    counts, groups = Counter(record["outcome"] for record in records), defaultdict(list)
    for record in records:
        if record["outcome"] not in ("matches", "random"):
            groups[short_reason(record)].append(f"`{record['name']}`")
    lines = [HEADING, "", f"With PyTorch {torch.__version__.partition('+')[0]}, of {len(records)} entries:", ""]
    lines += ["| Outcome | Entries |", "| --- | --- |", *(f"| {text} | {counts[x]} |" for x, text in OUTCOMES.items())]
    lines += ["", "| Entries that | Names |", "| --- | --- |"]
    lines += [f"| {reason} | {', '.join(sorted(names))} |" for reason, names in sorted(groups.items())]
    PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + "\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="patterns of entries to run")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--samples", type=int, default=5, help="for each entry")
    parser.add_argument("--dtype", type=functools.partial(getattr, torch), default=torch.float32)
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    parser.add_argument("--results", type=Path, default=Path("build/opinfo.jsonl"), help="delete it to start afresh")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    parser.add_argument("--write-docs", action="store_true", help=f"rewrite the tables of {PAGE.name}")
    options = parser.parse_args()

    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    records = {record["name"]: record for record in map(json.loads, options.results.read_text().splitlines())}
    names = [name for name, entry in ENTRIES.items() if options.dtype in entry.supported_dtypes("cpu")]
    chosen = [name for name in names if any(fnmatch.fnmatchcase(name, x) for x in options.names or ["*"])]
    if not chosen or (options.write_docs and options.names):
        parser.error("name some entries that exist, or none with --write-docs")
    waiting = chosen if options.names else [name for name in chosen if name not in records]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for record in pool.map(functools.partial(run_entry, options), waiting):
            records[record["name"]] = record
            with options.results.open("a") as file:
                print(json.dumps(record), file=file)
            if record["reason"]:
                print(record["outcome"], record["name"], " ".join(record["reason"].split())[:300], flush=True)
    counts = Counter(records[name]["outcome"] for name in chosen)
    print(", ".join(f"{outcome}: {counts[outcome]}" for outcome in OUTCOMES))
    if options.write_docs:
        write_docs([records[name] for name in names])
    return bool(counts["wrong"] or counts["crashes"])


if __name__ == "__main__":
    sys.exit(main())
