"""MIOpen driver lines: how they are read, and what they compute."""

import numpy as np
import pytest

import tilewright
from tilewright.benchmark import measure
from tilewright.frontends.miopen.lines import is_line, read_commands_file
from tilewright.frontends.miopen.parser import parse_line

LINE = "convbfp16 -n 2 -c 4 -H 6 -W 5 -k 8 -F 1"


def shapes(line):
    problem = parse_line(line)
    return tuple({name: x.stored_shape for name, x in side.items()} for side in (problem.inputs, problem.outputs))


def test_defaults_are_the_drivers():
    x, weight, y = (100, 3, 32, 32), (32, 3, 3, 3), (100, 32, 30, 30)
    assert shapes("conv") == (
        {"input": x, "weight": weight, "output_gradient": y},
        {"output": y, "input_gradient": x, "weight_gradient": weight},
    )
    assert shapes("gemm") == ({"a": (256, 256), "b": (256, 256)}, {"output": (256, 256)})


@pytest.mark.parametrize(
    ("flags", "inputs", "outputs"),
    [
        ("-F 1", "input weight", "output"),
        ("-F 2", "weight output_gradient", "input_gradient"),
        ("-F 4", "input output_gradient", "weight_gradient"),
        ("-F 3", "input weight output_gradient", "output input_gradient"),
        ("-F 5", "input weight output_gradient", "output weight_gradient"),
        ("-F 6", "input weight output_gradient", "input_gradient weight_gradient"),
        ("-F 7", "input weight output_gradient", "output input_gradient weight_gradient"),
        ("-F 1 -b 1", "input weight bias", "output"),
        ("-F 2 -b 1", "weight output_gradient", "input_gradient bias_gradient"),
        ("-F 4 -b 1", "input output_gradient", "weight_gradient bias_gradient"),
    ],
)
def test_directions_add_up_and_take_only_what_they_need(flags, inputs, outputs):
    assert [list(side) for side in shapes(f"conv {flags}")] == [inputs.split(), outputs.split()]


@pytest.mark.parametrize(
    ("flags", "x", "weight", "y"),
    [
        ("-H 9 -W 8 -y 2 -u 2 -q 1 -j 2 -g 2", (2, 4, 9, 8), (6, 2, 2, 3), (2, 6, 4, 6)),
        ("-H 9 -W 8 -I NHWC -f CHWN", (2, 9, 8, 4), (4, 3, 3, 6), (2, 6, 7, 6)),
        ("-H 5 -W 4 -m trans -u 2 -Y 1 -p 1 -g 2", (2, 4, 5, 4), (4, 3, 3, 3), (2, 6, 10, 6)),
        ("-H 5 -W 4 -Y 1 --in_d 7 -g 0", (2, 4, 5, 4), (6, 4, 3, 3), (2, 6, 3, 2)),
        ("-H 7 -W 8 -x 4 -u 2 -p 9 -z same", (2, 4, 7, 8), (6, 4, 3, 4), (2, 6, 4, 7)),
        ("-H 7 -W 8 -p 2 -q 2 -z valid", (2, 4, 7, 8), (6, 4, 3, 3), (2, 6, 5, 6)),
        ("-H 7 -W 8 -l 2 -p 1 -z same", (2, 4, 7, 8), (6, 4, 3, 3), (2, 6, 5, 6)),
        ("-_ 3 -! 5 -H 4 -W 3 -# 2", (2, 4, 5, 4, 3), (6, 4, 3, 3, 3), (2, 6, 2, 2, 1)),
        ("-! 5 -H 4 -W 3 -O NDHWC", (2, 4, 5, 4, 3), (6, 4, 3, 3, 3), (2, 3, 2, 1, 6)),
        ("-_ 1 -H 9 -y 2", (2, 4, 9), (6, 4, 2), (2, 6, 8)),
        ("-_ 1 -H 1 -W 9 -x 4", (2, 4, 9), (6, 4, 4), (2, 6, 6)),
        ("-W 9 -I NWC", (2, 9, 4), (6, 4, 3), (2, 6, 7)),
    ],
)
def test_convolution_shapes(flags, x, weight, y):
    assert shapes(f"conv -n 2 -c 4 -k 6 -F 1 {flags}") == ({"input": x, "weight": weight}, {"output": y})


def test_long_flags_equal_short_ones():
    short = "-n 2 -c 4 -k 6 -g 2 -b 1 -F 3 -m trans -_ 3 -I NDHWC -f NDHWC -O NDHWC -! 7 -H 8 -W 9 -@ 1 -y 2 -x 4"
    short += " -# 2 -u 3 -v 4 -$ 1 -p 2 -q 3 -^ 4 -l 3 -j 2 -% 1 -Y 2 -X 3"
    long = """--batchsize 2 --in_channels 4 --out_channels=6 --group_count 2 --bias 1 --forw 3 --mode trans
        --spatial_dim 3 --in_layout NDHWC --fil_layout NDHWC --out_layout NDHWC --in_d 7 --in_h 8 --in_w 9
        --fil_d 1 --fil_h 2 --fil_w 4 --conv_stride_d 2 --conv_stride_h 3 --conv_stride_w 4 --pad_d 1 --pad_h 2
        --pad_w 3 --dilation_d 4 --dilation_h 3 --dilation_w 2
        --trans_output_pad_d 1 --trans_output_pad_h 2 --trans_output_pad_w 3"""
    assert parse_line(f"conv {short}") == parse_line(f"conv {long}")
    assert parse_line("gemm -m 2 -n 3 -k 4 -b 5 -A 2 -B -1 -u 1 -C 1") == parse_line(
        "gemm --a_h 2 --b_w 3 --a_w 4 --batch_count 5 --alpha 2 --beta -1 --transA 1 --transB 0 --isColMajor 1"
    )


@pytest.mark.parametrize(
    "pasted",
    [
        f"./bin/MIOpenDriver {LINE} -t 1",
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver {LINE} -m conv -g 1 -t 1 -S 85",
        f"[rank0]: it's a conv - MIOpen(HIP): Command [LogCmdFindConvolution] /opt/rocm/bin/MIOpenDriver {LINE}",
        f'srun -n 1 "C:\\Program Files\\MIOpenDriver.exe" {LINE}',
        f"$ python driver.py {LINE} --iter 100 -V 0 -w 1 -s 1 -C /cache -S -1",
        f"\t{LINE}  # the first layer -n 9\r\n",
        f"{LINE} \\\n  '-#' 1 -r 0 --in_cast_type -1",
        LINE.replace(" ", "\N{NO-BREAK SPACE}"),
        LINE.replace("-n 2", "-n 7 -n 2"),
    ],
)
def test_pasted_lines(pasted):
    assert is_line(pasted)
    assert parse_line(pasted) == parse_line(LINE)


@pytest.mark.parametrize(
    "path", ["model.onnx", "conv.onnx", "models/conv", "my model -v2.onnx", "a - b.onnx", "first conv", ""]
)
def test_paths_are_not_lines(path):
    assert not is_line(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convint8 -n 1 -m conv -F 1", "'convint8' is not a supported command"),
        ("conv -r 1", "--pad_val.*change the result"),
        ("conv --in_cast_type fp8", "--in_cast_type.*change the result"),
        ("conv -Z 1", "--tensor_vect.*change the result"),
        ("conv -d x.bin", "--in_data.*pass the data as an input"),
        ("conv --batch_size 2", "did you mean --batchsize"),
        ("gemm -H 2", "'-H' is not a flag"),
        ("conv -n 2 3", "'3' is not a flag"),
        ("conv \N{EN DASH}n 2 -c 3", "n' is not a flag"),
        ("conv -c 2 -n", "-n needs a value"),
        ("conv -n -c 2", "-n needs a value"),
        ("conv -n 0", "-n .*'0'.*from 1"),
        ("conv -n 1.5", "whole number"),
        ("conv -p -1", "-p .*from 0"),
        ("conv -F 8", "from 0 to 7"),
        ("gemm -F 2", "from 0 to 1"),
        ("gemm -A nan", "finite number"),
        ("conv -m deconv", "conv or trans"),
        ("conv -g 2", "-g 2 must divide both -c 3"),
        ("conv -H 2", "along H.*no output"),
        ("conv -I NHWC -f NDHWC", "--fil_layout.*letters NCHW"),
        ("conv -_ 3 -I NHWC", "--in_layout.*letters NCDHW"),
        ("conv -_ 1 -H 5 -W 5", "both -H and -W"),
        ("conv -n 2000000000 -c 2000000000", "no memory holds"),
        ("conv -I 'NHWC", "no closing quotation"),
    ],
)
def test_errors_name_the_flag_and_the_line(line, message):
    with pytest.raises(tilewright.Error, match=message) as raised:
        tilewright.compile(line, target="cpu")
    assert repr(line) in str(raised.value)


@pytest.mark.parametrize("split", ["on", 0, -1, True, 2.0, "4", None])
def test_split_is_checked(split):
    with pytest.raises(tilewright.Error, match="use auto, off, high-parallelism, low-parallelism or a whole number"):
        tilewright.compile(LINE, split=split)


def test_a_line_has_no_dynamic_sizes():
    with pytest.raises(tilewright.Error, match="no dynamic size 'batch'"):
        tilewright.compile(LINE, sizes={"batch": 2})


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_commands_file(tmp_path, newline):
    lines = ["\ufeff# heading", "", "conv -# 2  # strided", " \t", "gemm -m 2 \\", "  -n 3", "  # last", "gemm"]
    (path := tmp_path / "commands.txt").write_bytes(newline.join(lines).encode())
    assert read_commands_file(path) == [(3, "conv -# 2"), (5, "gemm -m 2 -n 3"), (8, "gemm")]


def test_commands_file_must_be_utf8(tmp_path):
    (path := tmp_path / "commands.txt").write_text("conv", "utf-16")
    with pytest.raises(tilewright.Error, match="save it as UTF-8"):
        read_commands_file(path)


def row(*values):
    return np.array(values, np.float32).reshape(1, 1, -1)


def test_convolution_worked_example():
    model = tilewright.compile("conv -n 1 -c 1 -k 1 -_ 1 -H 4 -y 2 -p 1 -u 2 -b 1", target="cpu")
    results = model(input=row(1, 2, 3, 4), weight=row(10, 1), bias=[0.5], output_gradient=row(1, 2, 3))
    assert [x.ravel().tolist() for x in results] == [[1.5, 23.5, 40.5], [1, 20, 2, 30], [16, 7], [6]]


def test_transposed_worked_example():
    model = tilewright.compile("conv -n 1 -c 1 -k 1 -_ 1 -H 2 -y 3 -u 2 -p 1 -Y 1 -m trans", target="cpu")
    results = model(input=row(1, 2), weight=row(100, 10, 1), output_gradient=row(1, 2, 3, 4))
    assert [x.ravel().tolist() for x in results] == [[10, 201, 20, 2], [12, 234], [4, 7, 10]]


@pytest.mark.parametrize("flags", ["-u 0 -v 0", "-u 1 -v 0", "-u 0 -v 1"])
@pytest.mark.parametrize("column_major", [0, 1])
def test_matrix_product_storage(flags, column_major):
    generator = np.random.default_rng(0)
    a, b, c = (generator.integers(-4, 5, shape).astype(np.float32) for shape in [(2, 3, 5), (2, 5, 4), (2, 3, 4)])
    operands = a.mT if "-u 1" in flags else a, b.mT if "-v 1" in flags else b, c
    model = tilewright.compile(f"gemm -b 2 -m 3 -n 4 -k 5 -A 0.5 -B -2 -C {column_major} {flags}", target="cpu")
    [result] = model(*(x.mT if column_major else x for x in operands))
    np.testing.assert_array_equal(result.mT if column_major else result, 0.5 * a @ b - 2 * c)


def random_line(seed):
    generator = np.random.default_rng(seed)
    letters, groups = "DHW"[seed % 3 :], generator.integers(1, 4)
    words = [generator.choice(["conv", "convfp16", "convbfp16"]), "-m", ["conv", "trans"][seed % 2], "-g", groups]
    words += ["-n", generator.integers(1, 4), "-b", generator.integers(2)]
    for flag in "ck":
        words += [f"-{flag}", groups * generator.integers(1, 6)]
    for flag in "IfO":
        words += [f"-{flag}", generator.choice([f"NC{letters}", f"N{letters}C", f"C{letters}N"])]
    ranges = {"in": (5, 9), "fil": (1, 4), "conv_stride": (1, 3), "dilation": (1, 3), "pad": (0, 3)}
    for letter in letters.lower():
        for name, (least, limit) in (ranges | {"trans_output_pad": (0, 3)}).items():
            words += [f"--{name}_{letter}", generator.integers(least, limit)]
    return " ".join(map(str, words))


@pytest.mark.parametrize("seed", range(12))
def test_random_lines_match_float64(seed):
    assert measure(random_line(seed), check_only=True, target="cpu").error is None


@pytest.mark.parametrize(
    "line",
    [
        "convbfp16 -n 2 -c 16 -H 5 -W 4 -k 8 -p 1 -q 1 -b 1 -I NHWC -f NHWC -O NHWC",
        "convfp16 -n 1 -c 8 -H 3 -W 3 -k 8 -y 2 -x 2 -u 2 -v 2 -m trans -F 1",
        "gemmbfp16 -m 24 -n 16 -k 40 -v 1 -A 2 -B 1",
    ],
)
def test_lines_on_the_gpu(line, gpu):
    assert measure(line, check_only=True, **gpu).error is None
