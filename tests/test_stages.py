"""Every stage can be dumped, and each IR's verifier rejects broken IR."""

import dataclasses
import re

import pytest
from ml_dtypes import bfloat16
from mutation import rewritten
from support import model_of, normal

import tilewright
from tilewright.dispatch.ir import verify_calls
from tilewright.dtypes import DType
from tilewright.errors import VerificationError
from tilewright.graph.ir import Graph, Input, Structured, new_loops
from tilewright.graph.scalar import Apply, Contract, cast
from tilewright.graph.text import verify_graph
from tilewright.indexing.expression import ZERO, size, variable
from tilewright.thread import ir as thread
from tilewright.thread.text import verify_kernel
from tilewright.tile import ir as tile
from tilewright.tile.text import verify_workgroup
from tilewright.trace import Trace

PROTO = model_of(lambda b, x, y: b.Softmax(b.MatMul(x, y)), *[normal(64, 64, dtype=bfloat16)] * 2)
STRAY = variable("stray", 4)


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_a_dump_has_every_stage_and_its_time(tmp_path, target):
    folder = tmp_path / "new" / "dump"
    tilewright.compile(PROTO, target=target, precision="bf16", dump=folder)
    timed = [re.fullmatch(r" *[\d.]+ ms  (\S+)", line)[1] for line in (folder / "times.txt").read_text().splitlines()]
    assert sorted(path.stem for path in folder.iterdir()) == [*timed, "times"]
    texts = {name.split("-")[1]: (folder / f"{name}.txt").read_text().strip() for name in timed}
    stages = ["imported", "folded", "fused", "narrowed", "dispatches", "config", "tile", "thread", "llvm", "code"]
    assert [stage for stage in texts if stage in stages] == stages
    assert all(texts.values())
    assert "contract(" in texts["fused"]
    assert "launch" in texts["program"]


def test_a_dump_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tilewright.Error, match="cannot write the dump"):
        tilewright.compile(PROTO, target="cpu", dump=tmp_path / "file")


@pytest.fixture(scope="module")
def stages():
    """The first result of each stage, which for kernels is the matmul's."""
    results = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trace, "__call__", lambda _, stage, form, result: (results.setdefault(stage, result), result)[1])
        tilewright.compile(PROTO, target="sm_90a", device="sim", split="off")
    return results


def _assert_rejected(verify, sound, broken, message):
    verify(sound)
    with pytest.raises(VerificationError, match=message):
        verify(broken)


X = Input("x", DType.FLOAT32, (size("n"),))
AXES = new_loops(X.shape)
ELEMENT = X.read(AXES)


@pytest.mark.parametrize(
    ("axes", "body", "message"),
    [
        (AXES, X.read([STRAY]), "outside their loops"),
        (AXES, X.read([*AXES, ZERO]), "wrong rank"),
        (AXES, Apply("add", DType.FLOAT32, (ELEMENT, cast(ELEMENT, DType.INT32))), "add of"),
        (AXES, Apply("negate", DType.FLOAT16, (cast(ELEMENT, DType.FLOAT16),)), "only stored"),
        (AXES, Apply("cosine", DType.FLOAT32, (ELEMENT,)), "unknown operation"),
        (AXES, Apply("select", DType.FLOAT32, (ELEMENT,) * 3), "needs a condition"),
        ((), Contract(AXES, ELEMENT, cast(ELEMENT, DType.BFLOAT16)), "a contraction of"),
        (AXES, Input("y", X.dtype, X.shape).read(AXES), "not an input"),
        (new_loops([size("m")]), X.read([ZERO]), "no input gives"),
    ],
)
def test_broken_graphs(axes, body, message):
    sound, broken = (Graph((X,), {"y": op}) for op in (Structured(AXES, -ELEMENT), Structured(axes, body)))
    _assert_rejected(verify_graph, sound, broken, message)


def _with_result(call, **changes):
    results = (dataclasses.replace(call.dispatch.results[0], **changes),)
    return dataclasses.replace(call, dispatch=dataclasses.replace(call.dispatch, results=results))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda call: dataclasses.replace(call, arguments={}), "has no argument"),
        (lambda call: _with_result(call, offset=ZERO), "share an element"),
        (lambda call: _with_result(call, value=cast(call.dispatch.values[0], DType.INT8)), "stored to"),
    ],
)
def test_broken_dispatches(stages, damage, message):
    _assert_rejected(verify_calls, stages["dispatches"], [damage(stages["dispatches"][0])], message)


def _changing(kind, **changes):
    """Without changes, the statements go."""
    return lambda x: x if not isinstance(x, kind) else dataclasses.replace(x, **changes) if changes else None


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (_changing(tile.Fill), "are filled, but"),
        (_changing(tile.Assign), "before it is assigned"),
        (_changing(tile.Loop, stop=STRAY), "not in scope"),
    ],
)
def test_broken_tile_ir(stages, rule, message):
    sound = stages["tile"]
    roles = tuple(dataclasses.replace(role, body=rewritten(role.body, rule)) for role in sound.roles)
    _assert_rejected(verify_workgroup, sound, dataclasses.replace(sound, roles=roles), message)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (_changing(thread.Test), "undefined value"),
        (_changing(thread.For, stop=STRAY), "not in scope"),
        (_changing(thread.Store, buffer=thread.STATUS), "not declared"),
        (_changing(thread.Compute, operation="exp"), "no target has exp"),
        (_changing(thread.Intrinsic, name="teleport"), "unknown intrinsic"),
        (_changing(thread.Intrinsic, operands=()), "takes"),
    ],
)
def test_broken_thread_ir(stages, rule, message):
    sound = stages["thread"]
    _assert_rejected(verify_kernel, sound, dataclasses.replace(sound, body=rewritten(sound.body, rule)), message)
