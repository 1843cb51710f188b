"""Interrupts, killed processes, full disks and other users, in the middle of a compile."""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilewright
from tilewright.backends import cache, workers

# LLVM's part of the first compile never ends. The workers say when they have got there.
_STUCK_COMPILE = """
import os, pickle, signal, sys, tilewright
from tilewright.backends import cache, workers
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
stall = f"import os, time; open({sys.argv[1]!r} + f'/{{os.getpid()}}', 'w'); time.sleep(600)"
cache.call_in_worker = lambda *_: workers.call_in_worker("builtins:exec", pickle.dumps((stall,)))
try:
    tilewright.compile("gemm -m 1 -n 1 -k 2", target="cpu")
except (KeyboardInterrupt, tilewright.Error) as error:
    print(repr(error))
cache.call_in_worker = workers.call_in_worker
print(tilewright.compile("gemm -m 1 -n 1 -k 2", target="cpu")([[1, 2]], [[3], [4]])[0].item())
"""


def _wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture
def stuck(tmp_path):
    """The process, and a function that lists its stuck workers. None of them may outlive it."""
    (folder := tmp_path / "workers").mkdir()
    environment = {**os.environ, "TILEWRIGHT_CACHE": str(tmp_path / "cache"), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _STUCK_COMPILE, folder]

    def running():
        return [int(x.name) for x in folder.iterdir() if _is_running(x.name)]

    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            _wait_until(running)
            yield process, running
        finally:
            process.kill()
    _wait_until(lambda: not running())


def test_ctrl_c_ends_a_compile_at_once_and_the_next_one_works(stuck):
    process, _ = stuck
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert process.communicate(timeout=120)[0].split() == ["KeyboardInterrupt()", "11.0"]


def test_workers_end_with_a_killed_parent(stuck):
    process, running = stuck
    process.kill()
    _wait_until(lambda: not running())
    assert process.wait() == -signal.SIGKILL


def test_workers_that_keep_being_killed_are_an_error_and_the_next_compile_works(stuck):
    process, running = stuck

    def kill_workers():
        for pid in running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return process.poll() is not None

    _wait_until(kill_workers)
    error, result = process.communicate()[0].splitlines()
    assert "a compile worker was killed by SIGKILL" in error
    assert result == "11.0"


def test_a_killed_worker_is_replaced(tmp_path):
    once = f"import os; os.path.exists(x := {str(tmp_path / 'met')!r}) or (open(x, 'w'), os.kill(os.getpid(), 9))"
    assert pickle.loads(workers.call_in_worker("builtins:exec", pickle.dumps((once,)))) is None
    assert (tmp_path / "met").exists()


def test_a_worker_may_say_more_than_a_pipe_holds():
    with pytest.raises(tilewright.Error, match=r"status 1\n.*the end$"):
        workers.call_in_worker("sys:exit", pickle.dumps(("x" * (1 << 20) + "the end",)))


@pytest.fixture
def computed(tmp_path, monkeypatch):
    """The arguments that the cache did not have."""
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    calls = []
    monkeypatch.setattr(cache, "call_in_worker", lambda _, x: calls.append(pickle.loads(x)) or x)
    return calls


def _echo(value):
    assert cache.cached_call("", pickle.dumps(value), workers.SCRIPT) == value


def _link_elsewhere(entry, _):
    entry.symlink_to(entry.rename(entry.with_name("elsewhere")))


def _give_away(entry, monkeypatch):
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    else:
        os.chown(entry, 12345, -1)


def _make_a_pipe(entry, _):
    entry.unlink()
    os.mkfifo(entry)


@pytest.mark.parametrize(
    "tamper", [lambda x, _: x.chmod(0o664), lambda x, _: x.chmod(0o646), _link_elsewhere, _give_away, _make_a_pipe]
)
def test_an_entry_that_another_user_could_have_written_is_not_used(tmp_path, monkeypatch, computed, tamper):
    _echo(1)
    _echo(1)
    assert computed == [1]
    tamper(*tmp_path.iterdir(), monkeypatch)
    _echo(1)
    assert computed == [1, 1]


def test_an_entry_serves_only_under_its_own_name(tmp_path, computed):
    _echo(1)
    _echo(2)
    first, second = tmp_path.iterdir()
    first.replace(second)
    _echo(1)
    _echo(2)
    assert sorted(computed) == [1, 1, 2, 2]


def test_a_full_disk_leaves_nothing_behind(tmp_path, computed):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        _echo(bytes(100_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_readers_writers_and_trimmers_need_no_lock(tmp_path, monkeypatch, computed):
    monkeypatch.setattr(cache, "_MOST_BYTES", 300_000)
    monkeypatch.setattr(cache, "_BYTES_PER_TRIM", 1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(_echo, [bytes([number % 7]) * 100_000 for number in range(400)]))
    assert sum(x.stat().st_size for x in tmp_path.iterdir()) <= 300_000


def test_the_default_cache_is_never_below_the_working_directory(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.cache_folder() == Path.home() / ".cache" / "tilewright"
