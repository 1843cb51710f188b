"""The command line, as a user types it."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import model_of, normal

import tilewright
from tilewright import benchmark, devices
from tilewright.commands.main import main
from tilewright.dtypes import DType

PRODUCT = "gemm -m 4 -n 5 -k 6"
MODEL = """<ir_version: 8, opset_import: ["": 17]>
    g (float[batch, 3] x, float[3, 2] w, float[batch, 2] shift) => (float[batch, 2] file) {
        product = MatMul(x, w)
        file = Add(product, shift)
    }"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        try:
            found = main(arguments)
        except SystemExit as refusal:
            found = refusal.code
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


@pytest.fixture
def fixed_times(monkeypatch):
    """A call takes 2 us, and a peer's 8 us and then 2 us."""
    peer_seconds = iter([8e-6, 2e-6])
    monkeypatch.setattr(benchmark, "time_model", lambda _, __, peers: [2e-6, *(next(peer_seconds) for _ in peers)])


def test_module_entry_point():
    environment = os.environ | {"PYTHONPATH": str(Path(tilewright.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-m", "tilewright", "run", "no.onnx"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "tilewright: cannot read 'no.onnx': No such file or directory\n")


def test_targets(command):
    rows = {row["name"]: row for row in json.loads(command("targets", "--json").out)["targets"]}
    assert rows["cpu"]["runs_here"]
    assert rows["cpu-neon"]["runs_here"] != rows["cpu-avx2"]["runs_here"]
    assert all(row["runs_here"] != bool(row["problem"]) for row in rows.values())
    assert [line.split()[0] for line in command("targets").out.splitlines()] == list(rows)


def test_compile(command):
    assert "input   x: float32[batch, 3]" in command("compile", "model.onnx").out
    document = json.loads(command("compile", "model.onnx", "--size", "batch=7", "--dump", "stages", "--json").out)
    assert document["outputs"] == [{"name": "file", "dtype": "float32", "shape": [7, 2]}]
    assert Path("stages/times.txt").exists()


def test_compile_passes_split_on(command):
    def launches(split):
        return json.loads(command("compile", "gemm -m 16 -n 16 -k 4096", "--split", split, "--json").out)["launches"]

    assert launches("4")[0]["workgroup_count"] > launches("off")[0]["workgroup_count"]


def test_run_with_files(command):
    x, w, shift = (np.arange(6, dtype=np.float32).reshape(shape) for shape in [(2, 3), (3, 2), (3, 2)])
    np.savez("some.npz", x=x)
    np.save("w.npy", w)
    np.save("other.npy", shift[:2])
    files = "--input", "some.npz", "--input", "w.npy", "--input", "shift=other.npy"
    assert "minimum 10, mean 24.25, maximum 43" in command("run", "model.onnx", *files, "--output", "out.npz").out
    np.testing.assert_array_equal(np.load("out.npz")["file"], x @ w + shift[:2])


def test_random_inputs_are_seeded_and_fit_the_given_ones(command):
    np.save("x.npy", np.ones((5, 3), np.float32))
    first, again, other = (
        json.loads(command("run", "model.onnx", "--input", "x.npy", "--seed", seed, "--json").out) for seed in "001"
    )
    assert first == again != other
    assert [(x["shape"], x["random"]) for x in first["inputs"]] == [([5, 3], False), ([3, 2], True), ([5, 2], True)]


def test_run_takes_and_saves_bfloat16_as_float32(command):
    np.savez("in.npz", a=np.float32([[1, 2]]), b=np.float32([[3, np.nan], [4, 0]]))
    printed = command("run", "gemmbfp16 -m 1 -n 2 -k 2", "--input", "in.npz", "--output", "out.npz", "--json")
    assert json.loads(printed.out)["outputs"][0]["not_finite"] == 1
    np.testing.assert_array_equal(np.load("out.npz")["output"], np.float32([[11, np.nan]]), strict=True)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["compile", "conv -r 1"], 1, "--pad_val"),
        (["compile", "conv", "-n", "3"], 2, "goes in quotes"),
        (["compile", PRODUCT, "--split", "0"], 2, "use auto, off"),
        (["compile", PRODUCT, "--target", "tpu"], 1, "no target 'tpu'"),
        (["compile", "model.onnx", "--size", "batch"], 2, "as in batch=8"),
        (["compile", "model.onnx", "--size", "length=3"], 1, "no dynamic size 'length'"),
        (["run", PRODUCT, "--input", "no.npy"], 1, "cannot read 'no.npy'"),
        (["run", PRODUCT, "--input", "model.onnx"], 1, "not a whole .npy"),
        (["run", PRODUCT, "--input", "data.npy"], 1, "write NAME=FILE.npy"),
        (["run", PRODUCT, "--input", "a=data.npy"], 1, "input 'a' has type float64"),
        (["run", PRODUCT, "--input", "a=data.npy", "--input", "a=data.npy"], 1, "given twice"),
        (["run", PRODUCT, "--output", "no/out.npz"], 1, "cannot write 'no/out.npz'"),
        (["run", "model.onnx", "--output", "model.onnx"], 1, "write to another file"),
        (["bench"], 1, "either a SOURCE or --commands-file"),
        (["bench", "--commands-file", "no.txt"], 1, "cannot read 'no.txt'"),
        (["bench", "--commands-file", os.devnull], 1, "has no commands"),
        (["bench", "model.onnx", "--csv", "./model.onnx"], 1, "write to another file"),
        (["bench", PRODUCT, "--csv", "no/out.csv"], 1, "cannot write 'no/out.csv'"),
        (["bench", PRODUCT, "--every", "0"], 2, "1 or more"),
        (["bench", PRODUCT, "--device", "sim"], 1, "add --check-only"),
        (["bench", PRODUCT, "--against", "onnxruntime"], 1, "compared against torch"),
    ],
)
def test_errors(command, arguments, status, message):
    np.save("data.npy", np.ones((4, 6)))
    printed = command(*arguments, status=status)
    assert message in printed.err.splitlines()[-1]
    assert not printed.out


def test_bench_figures(command, fixed_times):
    printed = command("bench", "--json", "gemm -m 100 -n 100 -k 100")
    [result] = json.loads(printed.out)["results"]
    assert result["teraflops"] == pytest.approx(1)
    assert result["floor_share"] == pytest.approx(result["floor_seconds"] / 2e-6)
    assert printed.err == "[1/1] gemm -m 100 -n 100 -k 100\n"


def test_bench_against_onnxruntime(command):
    printed = command("bench", "model.onnx", "--size", "batch=4", "--against", "onnxruntime", "--json")
    [result] = json.loads(printed.out)["results"]
    assert result["peer"] == "onnxruntime"
    assert result["speedup"] == pytest.approx(result["peer_seconds"] / result["seconds"])
    assert result["teraflops"] * 1e12 * result["seconds"] == pytest.approx(2 * 4 * 3 * 2)


def test_bench_ends_with_the_geometric_mean(command, fixed_times):
    Path("lines.txt").write_text("model.onnx\nmodel.onnx\n")
    first, _, summary = command("bench", "--commands-file", "lines.txt", "--against", "onnxruntime").out.splitlines()
    assert all(part in first for part in ("2.0 us", "TFLOP/s", "of floor", "8.0 us", "4.00x"))
    assert summary == "2 of 2 ok; speed-up over the peer: geometric mean 2.00x, least 1.00x"


def test_a_bad_line_keeps_the_others_and_stays_text(command):
    Path("lines.txt").write_text(f"# shapes\n{PRODUCT}\n=1+1 conv -r 1\n\n{PRODUCT} -v 1\n")
    files = "--csv", "out.csv", "--json", "out.json"
    printed = command("bench", "--commands-file", "lines.txt", "--check-only", *files, status=1)
    assert "lines.txt, line 3: -r (--pad_val)" in printed.err
    assert printed.out.endswith("2 of 3 ok\n")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(row["line"], row["source"], row["error"][:3]) for row in rows] == [
        ("2", PRODUCT, ""),
        ("3", "'=1+1 conv -r 1", "'-r"),
        ("5", f"{PRODUCT} -v 1", ""),
    ]
    document = json.loads(Path("out.json").read_text())
    assert (document["failed"], document["results"][1]["source"]) == (1, "=1+1 conv -r 1")


def test_every_counts_commands_and_not_lines(command):
    Path("lines.txt").write_text("# shapes\n" + f"{PRODUCT}\n\n" * 5)
    printed = command("bench", "--commands-file", "lines.txt", "--every", "2", "--check-only", "--json")
    assert [(x["line"], x["seconds"]) for x in json.loads(printed.out)["results"]] == [(2, None), (6, None), (10, None)]


def test_an_interruption_keeps_what_was_measured(command, monkeypatch):
    def time_model(model, inputs, peers):
        if inputs[0].shape[0] == 9:
            raise KeyboardInterrupt
        return [1e-6]

    monkeypatch.setattr(benchmark, "time_model", time_model)
    Path("lines.txt").write_text(f"{PRODUCT}\n{PRODUCT} -m 9\n{PRODUCT}\n")
    assert "after 1 of 3" in command("bench", "--commands-file", "lines.txt", "--json", "out.json", status=130).err
    assert [x["seconds"] for x in json.loads(Path("out.json").read_text())["results"]] == [1e-6]


def test_a_wrong_result_is_not_timed(command, fixed_times, monkeypatch):
    compile_rightly = benchmark.api.compile
    monkeypatch.setattr(
        benchmark.api, "compile", lambda line, **options: compile_rightly(f"{line} -A 1.001", **options)
    )
    [result] = json.loads(command("bench", PRODUCT, "--json", status=1).out)["results"]
    assert result["error"].startswith("wrong result: output[")
    assert result["seconds"] is None


@pytest.mark.parametrize("source", [PRODUCT, "model.onnx"])
def test_bench_checks_bfloat16_precision_in_the_simulator(command, source):
    options = "--target", "sm_90a", "--device", "sim", "--precision", "bf16", "--check-only"
    row = re.fullmatch(r"ok +error (\S+) \(worst (\S+)\) against f32  (.*)\n", command("bench", source, *options).out)
    assert row[3] == source
    assert all(1e-4 < float(error) < 2e-2 for error in row.groups()[:2]), "a few roundings to 8 bits"


@pytest.mark.skipif(not devices.resolve("cpu", None)[0].dot_for(DType.UINT8, DType.INT8), reason="no int8 dots")
def test_bench_reports_the_error_of_int8_and_fails_a_wild_one(command, monkeypatch):
    onnx.save(model_of(lambda b, x: b.MatMul(x, b.weight(64, 64)), normal(32, 64)), "layer.onnx")
    arguments = "bench", "layer.onnx", "--precision", "int8", "--check-only"
    (row,) = json.loads(command(*arguments, "--json").out)["results"]
    assert 1e-3 < row["precision_error"] < 5e-2
    monkeypatch.setattr(benchmark, "_MOST_PRECISION_ERROR", 1e-3)
    assert "differs from that of float32" in command(*arguments, status=1).err
