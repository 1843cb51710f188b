import os

import pytest

from tilewright import api, devices
from tilewright.targets import SM_90A

pytest.register_assert_rewrite("mutation", "support", "torch_support")
os.environ["TILEWRIGHT_VERIFY"] = "1"
for name in ("TILEWRIGHT_TARGET", "TILEWRIGHT_DEVICE", "TILEWRIGHT_DUMP"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["TILEWRIGHT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def _gpu():
    """Hopper kernels run on a Hopper GPU if there is one, and otherwise in the simulator."""
    return {"target": "sm_90a", "device": "sim" if devices.hardware_problem(SM_90A) else "cuda"}


@pytest.fixture
def gpu():
    return _gpu()


@pytest.fixture(params=["cpu", "gpu"])
def where(request):
    """Keyword arguments of `tilewright.compile`."""
    return {"target": "cpu"} if request.param == "cpu" else _gpu()


@pytest.fixture
def single_compile(monkeypatch):
    """Fails the test if it compiles twice, as a call does when its sizes break an assumption."""
    remaining = [api.compile_graph]

    def compile_once(*arguments, **keywords):
        assert remaining, "the model was compiled again"
        return remaining.pop()(*arguments, **keywords)

    monkeypatch.setattr(api, "compile_graph", compile_once)
