"""AMD's machine code links, spills nothing, and has the right instructions in its hot loop."""

import itertools
import re
import sys

import numpy as np
import pytest
from support import model_of, normal

import tilewright
from tilewright import pipeline
from tilewright.backends import compiler
from tilewright.config.swizzles import read_conflicts

CHIPS = "gfx942", "gfx950", "gfx1100", "gfx1201"
WEIGHT_GRADIENT = "convbfp16 -n 16 -c 96 -H 48 -W 32 -k 96 -y 3 -x 1 -p 1 -q 0 -F 4 -I NHWC -f NHWC -O NHWC"


def _square(size):
    return f"gemmbfp16 -m {size} -n {size} -k {size} -v 1 -C 0"


@pytest.fixture
def schedules(monkeypatch):
    """Those of the contractions that are compiled."""
    seen, schedules_of = [], pipeline.schedules_of

    def watch(*arguments):
        found = schedules_of(*arguments)
        seen.extend(x for x in found if x.dispatch.contraction)
        return found

    monkeypatch.setattr(pipeline, "schedules_of", watch)
    return seen


@pytest.mark.parametrize("target", CHIPS)
def test_code_objects_are_linked_and_spill_nothing(target):
    rows = model_of(lambda b, x: b.Tanh(b.Softmax(x)), normal(3, 5, dtype=np.float16), dynamic=True)
    heads = [normal(48, 256, 64, dtype=np.float16)] * 3
    attention = model_of(lambda b, q, k, v: b.MatMul(b.Softmax(b.MatMul(q, b.Transpose(k, perm=[0, 2, 1]))), v), *heads)
    for source in _square(4096), WEIGHT_GRADIENT, rows, attention:
        for kernel in tilewright.compile(source, target=target).program.kernels:
            assert (kernel.code[:4], kernel.code[16]) == (b"\x7fELF", 3)  # a shared object
            assert f"{kernel.name}.kd".encode() in kernel.code
            assert b".private_segment_fixed_size\0" in kernel.code  # zero, in the MessagePack of its metadata


@pytest.fixture
def as_assembly(monkeypatch):
    compile_job = compiler.compile_job
    monkeypatch.setattr(compiler, "compile_job", lambda job: compile_job(job._replace(assembly=True, is_linked=False)))


def test_a_convolution_issues_all_loads_of_a_step_before_it_waits(as_assembly):
    text = tilewright.compile(WEIGHT_GRADIENT, target="gfx942").program.kernels[0].code.decode()
    runs = [name for name, _ in itertools.groupby(re.findall("buffer_load|vmcnt", text))]
    assert runs == ["buffer_load", "vmcnt"] * 2  # the first step's, and those in the loop


def test_gfx950_keeps_copies_in_flight_across_its_barrier(as_assembly):
    (kernel,) = tilewright.compile(_square(4096), target="gfx950").program.kernels
    (loop,) = (x[: x.rindex("v_mfma")] for x in kernel.code.decode().split("\n.LBB") if "v_mfma" in x)
    copies = len(re.findall(r"buffer_load_dwordx4 .* lds", loop))
    (pending,) = map(int, re.findall(r"vmcnt\((\d+)\)", loop))
    assert pending in (copies, 2 * copies)
    assert "ds_write" not in loop


@pytest.mark.parametrize("size", [512, 1024, 2048, 4096, 8192, 16384])
def test_gfx950_squares_use_direct_copies_and_have_no_conflicts(size, schedules):
    tilewright.compile(_square(size), target="gfx950", device="sim")
    assert schedules
    for schedule in schedules:
        for side, x in enumerate(schedule.operands):
            assert x.is_copied_asynchronously(schedule.target)
            assert read_conflicts(schedule.target, side, x.value.dtype, x.layout, x.minor_axis) == 0


def test_a_smaller_chip_splits_less(schedules):
    for target in "gfx1201", "gfx950":
        tilewright.compile(WEIGHT_GRADIENT, target=target, device="sim")
    assert 1 < schedules[0].config.splits < schedules[-1].config.splits


def test_a_missing_linker_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(tilewright.Error, match=r"tilewright\[amd\]"):
        tilewright.compile(_square(16), target="gfx942")
