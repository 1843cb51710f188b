"""Timing configs. Where a test needs a certain winner, kernels really run, but their times are made up."""

import gc
import itertools
import json
import math
import random
import time

import numpy as np
import pytest
import torch
from clocked_gpu import ClockedGpu
from driver_lines import check_product
from support import check, model_of, normal

import tilewright
from tilewright.commands.main import main
from tilewright.tuning import search
from tilewright.tuning.contest import OutOfTimeError, contest
from tilewright.tuning.file import Measured, read_entries
from tilewright.tuning.trial import Trial

PRODUCT = "gemm -m 100 -n 130 -k 200 -u 0 -v 1"
DYNAMIC = model_of(lambda b, x: b.Softmax(x), normal(4, 8), dynamic=True)


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNING", str(tmp_path / "tuning.toml"))
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    monkeypatch.setattr(search, "_MOST_CONFIGS", 4)
    monkeypatch.setattr(search, "_AT_ONCE", 2)
    return tmp_path / "tuning.toml"


@pytest.fixture
def times(monkeypatch):
    """By config. Each new one takes half as long as the one before."""
    known = {}

    def timers(_, contenders):
        seconds = [known.setdefault(x.config, 1e-4 / 2 ** len(known)) for x in contenders]
        return [lambda x=x: x for x in seconds]

    monkeypatch.setattr(Trial, "timers", timers)
    return known


def noisy_contest(speeds, generator):
    def timers_for(numbers):
        return [lambda x=speeds[n]: 1e-3 * x * generator.lognormvariate(0, 0.1) for n in numbers]

    return contest(timers_for, len(speeds), math.inf, generator)


def test_noise_does_not_win_and_a_real_gain_does():
    generator = random.Random(0)
    assert sum(bool(noisy_contest([1] * 7, generator).winner) for _ in range(1000)) <= 2
    verdicts = [noisy_contest([1, 1, 0.7, 1.1], generator) for _ in range(100)]
    assert all(x.winner == 2 and 1.1 < x.gain < 1.6 for x in verdicts)
    assert not contest(lambda numbers: [lambda n=n: 1 - n / 50 for n in numbers], 2, math.inf, generator).winner
    with pytest.raises(OutOfTimeError):
        contest(lambda numbers: [time.time for _ in numbers], 2, time.perf_counter(), generator)


@pytest.mark.parametrize("delays", [(1, 0), (0, 1), (1, 0, 0, 1), (0, 1, 1, 0)])
def test_interruptions_that_come_in_a_rhythm_make_no_winner(delays):
    ticks, generator = itertools.cycle(delays), random.Random(0)

    def timers_for(numbers):
        return [lambda: 1e-3 * generator.uniform(1, 1.1) + 7e-3 * next(ticks)] * len(numbers)

    assert not any(contest(timers_for, 2, math.inf, generator).winner for _ in range(100))


def test_real_timings_are_kept_and_not_taken_twice(path, capsys):
    assert main(["tune", PRODUCT, "--json"]) == 0
    printed, (entry,) = capsys.readouterr(), read_entries(path)
    (row,) = json.loads(printed.out)["dispatches"]
    assert (row["key"], row["problems"], row["measured"]["tried"], entry.measured.untried) == (entry.key, [], 4, 0)
    assert 1 < entry.measured.microseconds <= entry.measured.heuristic_microseconds < 1e5
    assert "2 of 4 configs tried" in printed.err
    check_product(100, 130, 200, command="gemm", tune=True)
    assert (capsys.readouterr().err, read_entries(path)) == ("", (entry,))


def test_the_winner_serves_this_compile_and_later_ones(times, monkeypatch):
    usual = tilewright.compile(PRODUCT).program.kernels[0].name
    tuned = check_product(100, 130, 200, command="gemm", tune=True).program.kernels[0].name
    (later,) = tilewright.explain(PRODUCT).dispatches
    assert (later.config, later.config_origin, later.kernels[0].name) == (list(times)[-1], "tuned", tuned)
    assert tuned != usual
    monkeypatch.setenv("TILEWRIGHT_THREADS", "77")
    assert tilewright.explain(PRODUCT).dispatches[0].config_origin == "heuristics"


@pytest.mark.parametrize("fault", [lambda y: y.put(7777, 0), lambda y: y.put(-1, np.nan)])
def test_a_config_with_a_wrong_result_is_left_out(times, path, monkeypatch, capsys, fault):
    check = Trial.check

    def spoiled(trial, contender, reference):
        run = contender.run
        contender.run = lambda inputs: [fault(y) or y for y in run(inputs)]
        check(trial, contender, reference)

    monkeypatch.setattr(Trial, "check", spoiled)
    tilewright.compile(PRODUCT, tune=True)
    assert capsys.readouterr().err.count("is left out: wrong result") == 4
    assert read_entries(path)[0].config is None


def test_an_interrupted_run_keeps_what_it_found_and_the_next_goes_on(times, path, monkeypatch, capsys):
    def interrupt_later(*arguments):
        if read_entries(path):
            raise KeyboardInterrupt
        return contest(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(search, "contest", interrupt_later)
        assert main(["tune", PRODUCT]) == 130
    (kept,) = read_entries(path)
    assert (kept.config, kept.measured.tried, kept.measured.gain) == (list(times)[2], 2, 4)
    assert "(4.00x)" in capsys.readouterr().out
    assert main(["tune", PRODUCT]) == 0
    (final,) = read_entries(path)
    assert (final.config, final.measured.tried, final.measured.gain) == (list(times)[4], 4, 16)


def test_the_budget_ends_a_search(times, path, capsys):
    tilewright.compile(PRODUCT, tune=1e-9)
    assert "out of time" in capsys.readouterr().err
    assert (times, read_entries(path)) == ({}, ())


def test_dynamic_sizes_are_tuned_where_asked(times, path):
    rows, columns = tilewright.explain(DYNAMIC).sizes
    calls = [normal(3, 5)], [normal(20, 70)], [normal(300, 70)]
    check(DYNAMIC, {}, *calls, tune=True, tune_at={rows: 20, columns: 60})
    assert [entry.results for entry in read_entries(path)] == [(1024, 2047)]
    origins = [tilewright.explain(DYNAMIC, at={rows: n, columns: 1}).dispatches[0] for n in (1023, 1024, 2047, 2048)]
    assert [x.config_origin for x in origins] == ["heuristics", "tuned", "tuned", "heuristics"]
    with pytest.raises(tilewright.Error, match="there is no dynamic size 'bacth'"):
        tilewright.compile(DYNAMIC, tune=True, tune_at={"bacth": 2})


def test_no_size_is_made_up_that_comes_from_data(times, path):
    x = normal(40, 30)
    check(model_of(lambda b, x: b.NonZero(b.Relu(b.MatMul(x, b.weight(30, 50)))), x), {}, [x], tune=True)
    assert {entry.results for entry in read_entries(path)} == {None}


def test_torch_compile_tunes_at_the_sizes_of_the_call(times, tmp_path):
    options, x = {"tune": 30, "tuning_file": tmp_path / "own.toml"}, torch.from_numpy(normal(40, 70))
    compiled = torch.compile(lambda x: x.softmax(1), backend="tilewright", dynamic=True, options=options)
    torch.testing.assert_close(compiled(x), x.softmax(1))
    (entry,) = read_entries(options["tuning_file"])
    assert (entry.results, entry.config) == ((2048, 4095), list(times)[-1])


def test_cuda_is_timed_by_events_and_by_clock_kernels(monkeypatch, path):
    gc.collect()
    ClockedGpu(monkeypatch)
    line, options = "gemmbfp16 -m 32 -n 32 -k 64 -v 1", {"target": "cuda", "measure": True}
    (usual,), (tuned,) = (tilewright.explain(line, tune=x, **options).dispatches for x in (False, True))
    assert [usual.measured_seconds, tuned.measured_seconds] == pytest.approx([20e-6, 5e-6])
    assert (tuned.config.occupancy, read_entries(path)[0].measured) == (4, Measured(4, 5, 20, 4, 0))
    gc.collect()
