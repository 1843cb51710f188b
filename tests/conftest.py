import dataclasses
import os

import pytest

from tilewright import api, devices, pipeline
from tilewright.backends.compiler import CompileQueue
from tilewright.config import selection
from tilewright.config.candidates import candidates
from tilewright.targets import SM_90A, TARGETS

pytest.register_assert_rewrite("mutation", "support", "torch_support")
os.environ["TILEWRIGHT_VERIFY"] = "1"
for name in ("TILEWRIGHT_TARGET", "TILEWRIGHT_DEVICE", "TILEWRIGHT_DUMP", "TILEWRIGHT_TUNING"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["TILEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_addoption(parser):
    parser.addoption("--gpu", default=SM_90A.name, choices=TARGETS, help="the GPU target of tests that any should pass")
    parser.addoption("--gpu-only", action="store_true", help="run only those tests")
    parser.addoption("--simulate", action="store_true", help="use the simulator even if the GPU is there")


def pytest_collection_modifyitems(config, items):
    def is_for_any_gpu(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return "any_gpu" in item.fixturenames or parameters.get("where") == "gpu"

    if config.getoption("gpu_only"):
        items[:] = filter(is_for_any_gpu, items)


def _on(name, request):
    """A GPU's kernels run on it if it is there, and otherwise in the simulator."""
    target, device = devices.resolve(name, None)
    is_simulated = request.config.getoption("simulate") or devices.hardware_problem(target)
    return {"target": name, "device": "sim" if is_simulated else device}


@pytest.fixture
def gpu(request):
    return _on(SM_90A.name, request)


@pytest.fixture
def any_gpu(request):
    return _on(request.config.getoption("gpu"), request)


@pytest.fixture(params=["sm_80", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def lockstep_gpu(request):
    """One for each matrix instruction that takes its operands from registers."""
    return _on(request.param, request)


@pytest.fixture(params=["cpu", "gpu"])
def where(request):
    """Keyword arguments of `tilewright.compile`."""
    return {"target": "cpu"} if request.param == "cpu" else request.getfixturevalue("any_gpu")


@pytest.fixture
def single_compile(monkeypatch):
    """Fails the test if it compiles twice, as a call does when its sizes break an assumption."""
    remaining = [api.compile_graph]

    def compile_once(*arguments, **keywords):
        assert remaining, "the model was compiled again"
        return remaining.pop()(*arguments, **keywords)

    monkeypatch.setattr(api, "compile_graph", compile_once)


@pytest.fixture
def force(monkeypatch):
    """Compiles contractions with the config that `choose` picks from the legal ones, on a chip of four units."""

    def install(choose, splits=1):
        def select(dispatch, target, split):
            if not dispatch.contraction:
                return selection.select_variants(dispatch, target, split)
            config = choose([schedule.config for schedule in candidates(dispatch, target, splits > 1)])
            return [selection.Variant(dataclasses.replace(config, splits=splits))]

        def resolve(*names, resolve=devices.resolve):
            target, device = resolve(*names)
            return dataclasses.replace(target, units=4), device

        monkeypatch.setattr(pipeline, "select_variants", select)
        monkeypatch.setattr(CompileQueue, "rank", lambda *_: {})
        monkeypatch.setattr(devices, "resolve", resolve)

    return install
