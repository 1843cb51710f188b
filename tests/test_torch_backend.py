"""What `torch.compile(backend="tilewright")` promises about tensors, sizes, options and ops that it lacks."""

import pkgutil
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_support import DEVICE, addresses, assert_close, backend, check, integers, normal, programs, strict, tensor  # noqa: F401

import tilewright
from tilewright.torch_backend import region
from tilewright.torch_backend.backend import compile_module


def _lenient(function):
    return torch.compile(function, backend="tilewright", fullgraph=True)


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["tilewright"]) is compile_module


def test_the_compiler_does_not_import_torch():
    script = "import sys, tilewright; tilewright.compile; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(tilewright.__file__).parents[1]).returncode == 0


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(3, 1, 0, 2),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[1:, ::2, :, 1:-1],
        lambda x: x[:, :1].expand(-1, 3, -1, -1),
    ],
    ids=["permuted", "channels last", "sliced", "expanded"],
)
def test_results_have_eager_strides(view):
    actual, expected = check(lambda x: (x * 2, (x + 1).transpose(0, 2)[1:], x.sum(1)), view(normal(3, 4, 5, 6)))
    assert [(x.stride(), x.storage_offset()) for x in actual] == [(x.stride(), x.storage_offset()) for x in expected]


def test_a_dense_permutation_is_used_where_it_lies(addresses):  # noqa: F811
    x = normal(3, 4, 5).permute(2, 0, 1)
    check(torch.exp, x)
    assert addresses[0][0] == x.data_ptr()


def test_what_lies_between_the_rows_of_an_operand_is_not_read():
    left, right = (torch.full(shape, torch.nan, device=DEVICE)[1:, 2:-1] for shape in [(20, 38), (36, 14)])
    check(torch.mm, left.copy_(normal(19, 35)), right.copy_(normal(35, 11)))


def test_results_belong_to_the_caller():
    compiled, x = strict(lambda x: (x + 1, x + 1, x.clone())), normal(9, grad=True)
    first = compiled(x)
    first[0].mul_(2)
    compiled(normal(9, grad=True))
    assert_close(first, ((x + 1) * 2, x + 1, x))
    assert first[2].data_ptr() != x.data_ptr()


def test_views_share_storage_as_in_eager_mode():
    def function(x):
        y = x * 2
        return x[1], y, y.t(), y.as_strided((2, 2), (1, 3), 2) + 1

    x = normal(3, 4)
    (row, y, transposed, _), _ = check(function, x)
    assert (row.data_ptr(), transposed.data_ptr()) == (x[1].data_ptr(), y.data_ptr())


def test_mutated_inputs_that_overlap():
    def function(old, first, second):
        old.copy_(first)
        first.mul_(3)
        second[::2] += 1
        return first + second

    def run(function, old, shared):
        return function(old, shared[:8], shared[4:]), old, shared

    old, shared = normal(8), normal(12)
    assert_close(run(strict(function), old.clone(), shared.clone()), run(function, old, shared))


@pytest.mark.parametrize("first", [0, 1])
def test_inputs_may_overlap_otherwise_than_when_they_were_traced(first):
    def function(written, read):
        written.add_(1)
        return read * 2

    compiled = strict(function)
    for starts in [(0, 5), (0, 3), (2, 1), (5, 0)][first:]:
        ours, theirs = (shared := normal(10)), shared.clone()
        results = [f(*(x[n : n + 5] for n in starts)) for f, x in [(compiled, ours), (function, theirs)]]
        assert_close((results[0], ours), (results[1], theirs))


@pytest.mark.parametrize(("dynamic", "freeze"), [(False, False), (False, True), (True, False)])
def test_an_input_may_come_to_overlap_a_parameter_or_a_buffer(dynamic, freeze):
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.total = nn.Parameter(tensor([1.0, 2, 3])), nn.Buffer(tensor([4.0, 5, 6]))

        def forward(self, written, read):
            written.add_(1)
            self.total.mul_(2)
            return self.weight * read

    def run(wrap):
        function = wrap(module := Tally())
        calls = [(None, None), (module.weight, None), (None, module.total), (None, None)]
        with torch.no_grad():
            results = [function(*(tensor([7.0, 8, 9]) if x is None else x.detach() for x in call)) for call in calls]
            results.append(function(tensor([7.0, 8, 9]), module.total))
        return results, module.weight, module.total

    assert_close(run(lambda module: strict(module, dynamic, freeze=freeze)), run(lambda module: module))


def test_an_assertion_is_a_fault_like_any_other():
    def function(x):
        torch._assert_async((x < 3).all(), "a label is too great")
        return nn.functional.one_hot(x.clamp(max=2), 3) * 2

    compiled, labels = strict(function), tensor([0, 2])
    with pytest.raises(tilewright.Error, match="a label is too great"):
        compiled(labels + 1).cpu(), compiled(labels)  # on a GPU, the next call raises
    assert compiled(labels).tolist() == [[2, 0, 0], [0, 0, 2]]


def test_parameters_may_change_between_calls(programs):  # noqa: F811
    layer, x = nn.Linear(6, 5).to(DEVICE), normal(3, 6)
    compiled = strict(layer)
    with torch.no_grad():
        for _ in range(2):
            check(layer, x, compiled=compiled)
            layer.weight.data.mul_(2)
    assert len(programs) == 1


def test_frozen_parameters_are_constants_of_their_own_module(programs):  # noqa: F811
    layers, x = [nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)).to(DEVICE).eval() for _ in range(2)], normal(3, 6)
    compiled = [strict(layer, freeze=True) for layer in layers]
    with torch.no_grad():
        for number in 0, 1, 0:
            check(layers[number], x, compiled=compiled[number])
        assert [len(program.inputs) for program in programs] == [1, 1]
        layers[0][0].weight.mul_(2)
        check(layers[0], x, compiled=compiled[0])


def test_a_side_effect_in_a_frozen_module(capfd):
    def function(x):
        torch.ops.aten._print("here")
        return layer(x)

    layer = nn.Linear(6, 5).to(DEVICE)
    with torch.no_grad(), pytest.warns(UserWarning, match="effects"):
        check(function, normal(3, 6), compiled=torch.compile(function, backend="tilewright", options={"freeze": True}))
    assert capfd.readouterr().out.split() == ["here"] * 2


def test_one_compile_serves_every_size(programs):  # noqa: F811
    def function(x, w):
        rows = (x.flatten(0, 1) @ w).softmax(-1)
        return torch.cat([rows, rows[1:] * x.shape[1]]).mean(0) / x.shape[0] ** 0.5

    compiled, w = strict(function, dynamic=True), normal(8, 5, grad=True)
    counts = []
    for batch, length in (3, 7), (4, 2), (9, 33):
        check(function, normal(batch, length, 8, grad=True), w, compiled=compiled)
        counts.append(len(programs))
    assert counts[0] == counts[-1] > 0


def test_decoding_with_a_growing_cache_stops_compiling(programs):  # noqa: F811
    def step(x, keys):
        keys = torch.cat([keys, x.sin()], 2)
        return functional.scaled_dot_product_attention(x, keys, keys), keys

    compiled, x, keys, counts = strict(step), normal(1, 2, 1, 16), normal(1, 2, 3, 16), []
    for _ in range(8):
        (x, keys), _ = check(step, x, keys, compiled=compiled)
        counts.append(len(programs))
    assert counts[1] == counts[-1] == 2


def test_numbers_may_change_between_calls():
    def function(x, count, factor):
        return x * factor + count

    compiled = strict(function, dynamic=True)
    for count, factor in (3, 0.5), (7, 1.25), (-4, -2.0), (2**40, 3.0):
        check(function, normal(5), count, factor, compiled=compiled)


def test_a_computed_size_of_one_broadcasts():
    def function(x, y):
        return x.view(-1, 4) * y.view(-1, 4)

    compiled = strict(function, dynamic=True)
    for rows in (3, 3), (1, 5), (2, 1):
        check(function, *(normal(4 * n) for n in rows), compiled=compiled)


def test_autocast():
    def function(x, w):
        with torch.autocast(DEVICE, torch.bfloat16):
            return functional.linear(x, w).relu()

    (result,), _ = check(function, normal(9, 32, grad=True), normal(16, 32, grad=True), tolerance=1.6e-2)
    assert result.dtype is torch.bfloat16


def test_float32_stays_exact_where_tf32_is_allowed(monkeypatch, request):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    x, w = normal(40, 64, 1, 1), normal(24, 64, 1, 1)
    results = strict(lambda x, w: (functional.conv2d(x, w).flatten(1), x.flatten(1) @ w.flatten(1).t()))(x, w)
    assert_close(results, [(x.flatten(1).double() @ w.flatten(1).t().double()).float()] * 2, 1e-6)


@torch.library.custom_op("foreign::square", mutates_args=())
def _square(x: torch.Tensor) -> torch.Tensor:
    return x * x


@torch.library.custom_op("foreign::double", mutates_args=())
def _double(x: torch.Tensor) -> torch.Tensor:
    return x + x


_square.register_fake(torch.empty_like)
_double.register_fake(torch.empty_like)
_square.register_autograd(
    lambda ctx, grad: grad * _double(*ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _with_two_missing_ops(x):
    return _square(x.exp() + 1).t() @ x


def test_missing_ops_run_in_pytorch_with_one_warning(programs):  # noqa: F811
    compiled = _lenient(_with_two_missing_ops)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check(_with_two_missing_ops, normal(4, 5, grad=True), compiled=compiled)
    (message,) = (str(warning.message) for warning in caught if "Tilewright" in str(warning.message))
    assert "foreign.square" in message
    assert "foreign.double" in message  # of the backward pass
    assert len(programs) >= 3


def test_strict_makes_missing_ops_an_error():
    with pytest.raises(tilewright.Error, match=r"foreign.square.default: it has no translation"):
        strict(_with_two_missing_ops)(normal(4, 5))


def test_an_unknown_option_is_an_error():
    with pytest.raises(tilewright.Error, match="there is no option 'fast'; use freeze, strict, tune or tuning_file"):
        strict(torch.exp, fast=True)(normal(3))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: (torch.complex(x, x * 2) * 2).real + 1, "complex64"),
        (lambda x: x[x > 0].sum() + x, "aten.index"),
    ],
)
def test_what_a_translator_refuses_runs_in_pytorch(function, reason):
    with pytest.warns(UserWarning, match=reason):
        check(function, normal(9000), compiled=_lenient(function))


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize(
    "function", [lambda x, i: functional.embedding(i, x), lambda x, i: x.scatter_add(0, i[None], x)]
)
def test_an_index_out_of_range_is_an_error(function, index):
    compiled, x = strict(function), normal(4, 2)
    with pytest.raises(tilewright.Error, match="out of range"):
        for _ in range(2):  # a GPU reports the fault at the next call
            compiled(x, tensor([1, index])).cpu()


def test_the_environment_chooses_the_simulator(monkeypatch, programs):  # noqa: F811
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "sim")
    x, w = (torch.randn(shape).bfloat16().requires_grad_() for shape in [(24, 32), (16, 32)])
    check(lambda x, w: functional.linear(x, w).sin(), x, w)
    assert {program.target for program in programs} == {"sm_90a"}


def test_determinism_is_passed_on(monkeypatch, request):
    asked, build_model = [], region.build_model
    monkeypatch.setattr(region, "build_model", lambda *x: asked.append(x[1].deterministic) or build_model(*x))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    compiled, x, rows = strict(lambda x, rows: x.index_add(0, rows, x)), normal(5, 3), integers(0, 2, 5)
    for is_wanted in False, True:
        torch.use_deterministic_algorithms(is_wanted)
        assert_close(compiled(x, rows), x.index_add(0, rows, x))
    assert asked == [False, True]
