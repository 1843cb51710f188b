"""`explain` and `bench --trace`."""

import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import Builder, assert_all_close, model_of, normal, reference

import tilewright
from tilewright.commands.main import main
from tilewright.explanation.page import format_page

AWKWARD = '=HYPERLINK("x")', "</pre></title><script>alert(1)</script>", 'a"\n@x = global i8 0 ; \x1b[2J é{}%'
SIZE = '"><img src=x>, %n\n'
HOPPER = {"target": "sm_90a", "device": "sim"}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    b = Builder()
    product = b.MatMul(b.input(AWKWARD[2] * 2, [SIZE, 48]), b.weight(48, 64), name=AWKWARD[1])
    onnx.save(b.model(b.Softmax(b.Relu(product, name=AWKWARD[0]), name=AWKWARD[2])), "model.onnx")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def attention(b, x):
    q, k, v = (b.MatMul(x, b.weight(64, 64, dtype=np.float16), name=name) for name in "qkv")
    weights = b.Softmax(b.MatMul(q, b.Transpose(k, perm=[0, 2, 1]), name="scores"), name="weights")
    return b.Add(b.MatMul(weights, v, name="mixed"), x, name="sum")


def test_source_ops_follow_fusion_stacking_and_chaining():
    explanation = tilewright.explain(model_of(attention, normal(4, 256, 64, dtype=np.float16)), **HOPPER)
    found = [(x.kind, x.source_ops, x.reads) for x in explanation.dispatches]
    assert found == [
        ("contraction", ["q", "k", "v"], ["x0"]),
        ("chain", ["scores", "weights", "mixed", "sum"], [0, "x0"]),
    ]
    assert explanation.dispatches[1].operations == 2 * 2 * 4 * 256 * 256 * 64
    assert "chain_f16_1024x256x64" in Page(format_page(explanation, "attention")).text


def test_json_has_the_figures_of_a_split_product(capsys):
    assert (
        main(["explain", "gemmbfp16 -m 128 -n 256 -k 4096 -v 1", "--target", "sm_90a", "--split", "4", "--json"]) == 0
    )
    (x,) = json.loads(capsys.readouterr().out)["dispatches"]
    (rows, columns), kernel = x["config"]["workgroup"], x["kernels"][0]
    assert (x["name"], x["splits"], x["bank_conflicts"], len(x["kernels"])) == ("output", 4, 0, 2)
    assert x["workgroup_count"] == min(132, 4 * (128 // rows) * -(-256 // columns))
    assert (x["operations"], x["bytes"]) == (2 * 128 * 256 * 4096, 2 * (384 * 4096 + 128 * 256))
    assert 0 < x["floor_seconds"] < x["predicted_seconds"] < 1e-4
    assert x["swizzles"] == ["xor_shuffle<64, 8>"] * 2
    assert 0 < kernel["registers"] <= kernel["register_limit"]
    assert x["config"]["stages"] * (rows + columns) * x["config"]["reduction"] * 2 < x["shared_memory_bytes"] <= 232448


@pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942"])
def test_names_stay_text_in_every_output(target, capsys):
    options = "--target", target, "--at", f"{SIZE}=300"
    assert main(["explain", "model.onnx", *options, "--html", "page.html", "--csv", "rows.csv", "--dump", "dump"]) == 0
    assert main(["explain", "model.onnx", *options]) == 0
    printed, page = capsys.readouterr().out, Page(Path("page.html").read_text("utf-8"))
    assert "\x1b" not in printed
    assert repr(AWKWARD[2]) in printed
    assert all(repr(name) in page.text for name in AWKWARD)

    names, identifiers = {name for name, _ in page.tags}, {x.get("id") for _, x in page.tags}
    assert names.isdisjoint({"script", "img", "link", "iframe"})
    assert all(x["href"][1:] in identifiers and "src" not in x for _, x in page.tags if "href" in x)
    labels = [x["aria-label"] for name, x in page.tags if name == "svg"]
    assert all(any(x.startswith(kind) for x in labels) for kind in ("Roofline", "Dispatch graph", "Registers", "Left"))
    assert all(stage in page.text for stage in ("imported", "fused", "Tile IR", "Thread IR", "LLVM IR", "Assembly"))

    with open("rows.csv", newline="", encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [f"'{AWKWARD[0]}", AWKWARD[2]]
    code = [path.read_text("utf-8") for path in Path("dump").iterdir() if re.search("llvm|code", path.name)]
    assert code
    assert not any(word in text for text in code for word in ("HYPERLINK", "script>", "<img", "@x = global"))


def test_a_model_with_awkward_names_runs():
    model, x = onnx.load("model.onnx"), normal(5, 48)
    assert_all_close(tilewright.compile(model)(x), reference(model)(x))


def test_each_launch_gets_its_own_time():
    def long_and_short(b, x, y):
        return [b.MatMul(x, x), b.Relu(y)]

    explanation = tilewright.explain(model_of(long_and_short, normal(384, 384), normal(8)), measure=True)
    long, short = (x.measured_seconds for x in explanation.dispatches)
    assert long > 20 * short > 0
    assert long > explanation.dispatches[0].floor_seconds / 10


def test_a_trace_has_each_kernel_within_its_dispatch():
    assert main(["bench", "model.onnx", "--size", f"{SIZE}=40", "--trace", "trace.json"]) == 0
    events = [x for x in json.loads(Path("trace.json").read_text())["traceEvents"] if x["ph"] == "X"]
    product, kernel, softmax, _ = events
    assert [product["name"], softmax["name"], product["args"]["source_ops"]] == [
        AWKWARD[0],
        AWKWARD[2],
        [*AWKWARD[1::-1]],
    ]
    assert (kernel["ts"], kernel["dur"]) == (0, product["dur"]) == (product["ts"], softmax["ts"])
    assert softmax["dur"] > 0


def test_the_pieces_of_a_loop_are_explained_but_not_timed():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (int64 count, float[4, 64] x) => (float[4, 64] y) {
            y = Loop(count, "", x) <body = turn (int64 n, bool go, float[4, 64] a) => (bool on, float[4, 64] b) {
                on = Identity(go)
                b = Softmax(a)
            }>
        }""")
    assert any(x.key.startswith("sweep_f32_4x64") for x in tilewright.explain(model).dispatches)
    with pytest.raises(tilewright.Error, match="control flow"):
        tilewright.explain(model, measure=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "model.onnx", "--at", "batch=2"], "there is no dynamic size 'batch'"),
        (["explain", "model.onnx", "--html", "model.onnx"], "already an input"),
        (["explain", "model.onnx", "--device", "sim", "--measure"], "says nothing about time"),
        (["bench", "model.onnx", "--trace", "x.json", "--check-only"], "drop one"),
        (["tune", "model.onnx", "--split", "2"], "tuning chooses the splits itself"),
        (["tune", "model.onnx", "--tuning-file", "model.onnx"], "'.*model.onnx'"),
    ],
)
def test_mistakes(arguments, message, capsys):
    before = Path("model.onnx").read_bytes()
    assert main(arguments) == 1
    assert re.search(message, capsys.readouterr().err)
    assert Path("model.onnx").read_bytes() == before
