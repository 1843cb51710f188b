"""What narrow precisions cost on real text, and the peak memory of a process. Prints a table of docs/cpu.md.

The text is the part of Python's language reference that comes with the interpreter.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import tilewright
from benchmarks import networks
from benchmarks.cpu_models import FOLDER, MODELS, quantized
from benchmarks.tables import markdown, row
from tilewright.measurement.peers import Peer, onnxruntime_peers

_SENTENCES, _PASSAGES, _PASSAGE_TOKENS = 200, 8, 512
_PROSE = " ".join(
    " ".join(paragraph.split())
    for _, text in sorted(topics.items())
    for paragraph in text.split("\n\n")
    if re.match(r"[A-Z].{60,}\n", paragraph)
)


def _contenders(name: str, folder: Path) -> Iterator[tuple[str, Peer]]:
    path, _ = MODELS[name](folder)
    for precision in "f32", "bf16", "int8":
        yield precision, (model := tilewright.compile(path, target="cpu", precision=precision))
    names = [x.name for x in model.inputs]
    yield "ONNX Runtime's dynamic int8", onnxruntime_peers(quantized(path, folder, name), names, "cpu")["onnxruntime"]


def _embeddings(folder: Path) -> Iterator[np.ndarray]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(networks.MINILM)
    sentences = list(dict.fromkeys(re.split(r"(?<=\.) (?=[A-Z])", _PROSE)))[:_SENTENCES]
    ids = [np.array([tokenizer(sentence).input_ids]) for sentence in sentences]
    for _, model in _contenders("minilm", folder):
        means = np.stack([model(x, np.ones_like(x), np.zeros_like(x))[0][0].mean(0) for x in ids])
        yield means / np.linalg.norm(means, axis=1, keepdims=True)


def _perplexities(folder: Path) -> Iterator[tuple[str, float]]:
    ids = transformers.AutoTokenizer.from_pretrained(networks.GPT2)(_PROSE, verbose=False).input_ids
    passages = np.reshape(ids[: _PASSAGES * _PASSAGE_TOKENS], (_PASSAGES, 1, -1))
    past = [x.numpy() for x in networks.gpt2_inputs(1, 1, 0)[1:]]
    for name, model in _contenders("gpt2", folder):
        pairs = (map(torch.from_numpy, (model(x, *past)[0][0, :-1], x[0, 1:])) for x in passages)
        yield name, float(torch.stack([torch.nn.functional.cross_entropy(*pair) for pair in pairs]).mean().exp())


def accuracy_rows(folder: Path) -> Iterator[Sequence[str]]:
    embeddings, perplexities = list(_embeddings(folder)), dict(_perplexities(folder))
    for found, (name, perplexity) in zip(embeddings, perplexities.items(), strict=True):
        cosines, change = (found * embeddings[0]).sum(1), perplexity / perplexities["f32"] - 1
        yield row(name, f"{cosines.mean():.4f}", f"{cosines.min():.4f}", f"{perplexity:.2f} ({change:+.1%})")


_CALLS = {
    "import tilewright": "tilewright.compile(path, target='cpu')(*inputs)",
    "import onnxruntime": "s = onnxruntime.InferenceSession(path); "
    "s.run(None, {x.name: y for x, y in zip(s.get_inputs(), inputs)})",
}


def memory_rows(folder: Path) -> Iterator[Sequence[str]]:
    def megabytes(path: Path, case: str, importing: str) -> str:
        reading = (
            f"path = {str(path)!r}; inputs = pickle.load(open({str(path.with_suffix('.inputs'))!r}, 'rb'))[{case!r}]"
        )
        script = f"import pickle; {importing}; {reading}; {_CALLS[importing]}; print(open('/proc/self/status').read())"
        status = subprocess.check_output([sys.executable, "-c", script], text=True)
        return f"{int(status.partition('VmHWM:')[2].split()[0]) / 1024:.0f}"

    for name in "minilm", "resnet", "gpt2":
        path, cases = MODELS[name](folder)
        yield row(case := list(cases)[-1], *(megabytes(path, case, importing) for importing in _CALLS))


def main() -> None:
    tables = {
        "accuracy": (("Precision", "MiniLM, mean cosine", "Least cosine", "GPT-2, perplexity"), accuracy_rows),
        "memory": (("Model", "Tilewright, MB", "ONNX Runtime, MB"), memory_rows),
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_costs", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    header, rows = tables[options.table]
    print(markdown(header, list(rows(options.folder))))


if __name__ == "__main__":
    main()
