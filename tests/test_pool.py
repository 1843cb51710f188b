"""The CPU's threads: how many there are, and that they sleep, wake and share."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import networks
import numpy as np
import pytest
from support import assert_all_close, model_of, normal, reference

import tilewright
from tilewright.runtime import cpu, pool

X = normal(2000, 48)
V1 = "cpu/{}cpu.cfs_quota_us", "cpu/{}cpu.cfs_period_us"


def _version_1(folder, quota):
    return {name.format(folder): f"{number}\n" for name, number in zip(V1, (quota, 100000), strict=True)}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000\n"}, 8),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/pod/a:b", {"pod/cpu.max": "100000 50000\n", "pod/a:b/cpu.max": "400000 100000\n"}, 2),
        ("2:cpuset:/\n1:cpu,cpuacct:/job", _version_1("", -1) | _version_1("job/", 400000), 4),
        ("1:cpu,cpuacct:/docker/unseen\n0::/", _version_1("", 200000), 2),
    ],
)
def test_threads_fit_the_affinity_and_the_quota(tmp_path, monkeypatch, memberships, files, expected):
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(pool, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(pool, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.delenv("TILEWRIGHT_THREADS", raising=False)
    assert pool.thread_count() == expected


@pytest.fixture
def crowded(monkeypatch):
    """A model, and the workers of a pool of its own, which are more than most machines have cores for."""
    monkeypatch.setenv("TILEWRIGHT_THREADS", "7")
    monkeypatch.setattr(pool, "_idle_pools", {})
    proto = model_of(lambda b, x: b.Softmax(networks.linear(b, b.Softmax(x, axis=0), 48, 48)), X)
    model, before = tilewright.compile(proto, target="cpu"), set(threading.enumerate())
    assert_all_close(model(X), reference(proto)(X))
    return model, [x for x in set(threading.enumerate()) - before if x.name.startswith("tilewright-")]


def _times_slept(workers):
    """Once all of them sleep."""
    for _ in range(3000):
        time.sleep(0.02)
        texts = [Path(f"/proc/self/task/{x.native_id}/status").read_text() for x in workers]
        if all("(sleeping)" in text for text in texts):
            return [int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for text in texts]
    pytest.fail("the workers never sleep")


def test_idle_workers_sleep_until_the_next_call(crowded):
    model, workers = crowded
    assert len(workers) == 6
    _times_slept(workers)
    before = _times_slept(workers)
    assert _times_slept(workers) == before
    model(X)
    assert all(np.greater(_times_slept(workers), before))


def test_workers_keep_off_the_core_of_the_caller(crowded):
    cores = os.sched_getaffinity(0)
    (allowed,) = {frozenset(os.sched_getaffinity(x.native_id)) for x in crowded[1]}
    assert allowed <= cores
    assert len(allowed) == max(1, len(cores) - 1)


def test_no_wake_is_lost(crowded):
    """Callers come and go at about the time when workers fall asleep."""
    model, expected = crowded[0], crowded[0](X)[0]

    def call(pause):
        time.sleep(pause)
        return np.array_equal(model(X)[0], expected)

    for callers in (1, 8):
        with ThreadPoolExecutor(callers) as threads:
            assert all(threads.map(call, np.linspace(0, 4e-4, 400)))


def test_a_refused_thread_costs_only_time(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    monkeypatch.setattr(pool, "_idle_pools", {})
    model = tilewright.compile(model_of(lambda b, x: b.Neg(x), X), target="cpu")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_all_close(model(X), [-X])


def test_code_outlives_its_linker(crowded):
    model, expected = crowded[0], crowded[0](X)
    for _ in range(2 * cpu._LIBRARIES_PER_LINKER):
        cpu.link(model.program.host_code[1:], "pool_work")
    gc.collect()
    assert_all_close(model(X), expected, tolerance=0)
