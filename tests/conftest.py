import os

import pytest

from tilewright import api, devices
from tilewright.targets import SM_90A, TARGETS

pytest.register_assert_rewrite("mutation", "support", "torch_support")
os.environ["TILEWRIGHT_VERIFY"] = "1"
for name in ("TILEWRIGHT_TARGET", "TILEWRIGHT_DEVICE", "TILEWRIGHT_DUMP"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["TILEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_addoption(parser):
    parser.addoption("--gpu", default=SM_90A.name, choices=TARGETS, help="the GPU target of tests that any should pass")


def _on(name):
    """A GPU's kernels run on it if it is there, and otherwise in the simulator."""
    target, device = devices.resolve(name, None)
    return {"target": name, "device": "sim" if devices.hardware_problem(target) else device}


@pytest.fixture
def gpu():
    return _on(SM_90A.name)


@pytest.fixture(params=[name for name, target in TARGETS.items() if target.works_in_lockstep and target.matrix])
def other_gpu(request):
    return _on(request.param)


@pytest.fixture(params=["cpu", "gpu"])
def where(request):
    """Keyword arguments of `tilewright.compile`."""
    return {"target": "cpu"} if request.param == "cpu" else _on(request.config.getoption("gpu"))


@pytest.fixture
def single_compile(monkeypatch):
    """Fails the test if it compiles twice, as a call does when its sizes break an assumption."""
    remaining = [api.compile_graph]

    def compile_once(*arguments, **keywords):
        assert remaining, "the model was compiled again"
        return remaining.pop()(*arguments, **keywords)

    monkeypatch.setattr(api, "compile_graph", compile_once)
