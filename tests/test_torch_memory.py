"""Which memory the PyTorch backend reads, writes and lets go of."""

import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch_support import DEVICE, addresses, assert_close, backend, check, normal, programs, strict  # noqa: F401

from tilewright.torch_backend import invocation, placement, release


class _Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.scale = (nn.Parameter(normal(40, 24)) for _ in range(2))

    def forward(self, x):
        return (x + self.shift) * self.scale.exp()


def test_a_frozen_parameter_that_needs_no_change_is_not_copied(addresses):  # noqa: F811
    module = _Shifted()
    with torch.no_grad():
        check(module, normal(40, 24), compiled=strict(module, freeze=True))
    _, _, *constants = addresses[0]
    assert module.shift.data_ptr() in constants
    assert module.scale.data_ptr() not in constants


def test_frozen_parameters_go_when_their_module_does():
    module = _Shifted()
    with torch.no_grad():
        compiled = strict(module, freeze=True)
        compiled(normal(40, 24))
        replaced = StorageWeakRef(module.shift.untyped_storage())
        module.shift.data = normal(40, 24)
        check(module, normal(40, 24), compiled=compiled)
    last = StorageWeakRef(module.shift.untyped_storage())
    del module, compiled
    gc.collect()
    assert (replaced.expired(), last.expired()) == (True, True)


def test_saved_activations_are_freed_during_the_backward_pass(monkeypatch):
    def function(x, w):
        for _ in range(8):
            x = (x @ w).tanh()
        return x.sum()

    def save(x):
        saved.append(StorageWeakRef(x.untyped_storage()))
        return x.detach()

    def count_and_call(self, arguments, call=invocation.Invocation.__call__):
        held.append(sum(not storage.expired() for storage in saved))
        return call(self, arguments)

    monkeypatch.setattr(release, "_LEAST_BYTES", 1)
    monkeypatch.setattr(invocation.Invocation, "__call__", count_and_call)
    compiled, x, w, saved, held = strict(function), normal(32, 8), (normal(8, 8) / 3).requires_grad_(), [], []
    with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        loss = compiled(x, w)
    assert_close(torch.autograd.grad(loss, w), torch.autograd.grad(function(x, w), w))
    assert len(held) == 5
    assert held[1] > held[2] > held[3] > held[4]


def test_a_retained_graph_runs_again():
    def function(x):
        return (x @ x.t()).tanh().sum()

    x = normal(5, 8, grad=True)
    loss = strict(function)(x)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(function(x), x))


@pytest.mark.parametrize("parts", [lambda x: x.split([4, 4], 1), lambda x: x.view(6, 2, 4).unbind(1)])
def test_parts_of_a_tensor_are_saved_as_the_whole(parts):
    def function(x, w):
        first, second = parts(x @ w)
        return first @ second.t()

    saved, arguments = [], (normal(6, 5, grad=True), normal(5, 8, grad=True))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        (compiled := strict(function))(*arguments)
    assert sorted(x.shape for x in saved) == [(5, 8), (6, 5), (6, 8)]
    check(function, *arguments, compiled=compiled)


@pytest.mark.parametrize(("returns_logits", "length"), [(False, 1028), (True, 1027)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_long_rows_are_saved_padded_unless_the_caller_sees_them(returns_logits, length, dynamic):
    def function(x, w):
        logits = x @ w
        return logits.sin().sum(1), logits if returns_logits else x * 2

    saved, arguments = [], (normal(2, 3, 8, grad=True), nn.Parameter(normal(8, 1027)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        (compiled := strict(function, dynamic))(*arguments)
    assert (6, length) in [x.shape for x in saved]
    check(function, *arguments, compiled=compiled)


def test_saved_tensors_may_come_back_with_other_strides():
    def function(x, w):
        return (x @ w).sin() @ w

    compiled, arguments = strict(function), (normal(5, 6, grad=True), normal(6, 6, grad=True))
    check(function, *arguments, compiled=compiled)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().t().contiguous().t(), lambda x: x):
        check(function, *arguments, compiled=compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_input_may_start_at_any_element(dtype):
    whole, compiled = normal(80, dtype=dtype), strict(torch.neg)
    for start in 0, 1, 3, 8:
        check(torch.neg, whole[start : start + 64], compiled=compiled)


def test_slots_that_are_allocated_singly(monkeypatch):
    def function(x, w):
        return ((x @ w).tanh() @ w).softmax(1) @ w

    monkeypatch.setattr(placement, "_MOST_KEPT_BYTES", 0)
    monkeypatch.setattr(invocation, "scratch_for", lambda binding, memory, _: placement.scratch_for(binding, memory, 0))
    check(function, normal(33, 40), normal(40, 40) / 6)


def test_a_result_can_grow():
    x = normal(6)
    assert_close(strict(torch.neg)(x).resize_(600)[:6], -x)
