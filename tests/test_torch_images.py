"""Convolutional networks in training, whose images a CPU keeps channels-last wherever PyTorch cannot tell."""

import pytest
import torch
from torch_support import DEVICE, backend, check, normal, programs, strict  # noqa: F401

from tilewright.torch_backend import release

conv2d = torch.nn.functional.conv2d
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has layouts of its own")


def _network(x, first, second):
    hidden = conv2d(x, first, padding=1).tanh()
    return conv2d(conv2d(hidden, second, padding=1).tanh() + hidden, second, stride=2).sin()


def _operands(*space):
    return normal(2, 16, *space, grad=True), *(torch.nn.Parameter(0.1 * normal(24, n, 3, 3)) for n in (16, 24))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_are_eagers_across_the_regions_of_a_backward_pass(dynamic, monkeypatch):
    monkeypatch.setattr(release, "_LEAST_BYTES", 0)
    compiled = strict(_network, dynamic)
    for space in [(9, 11), (12, 7)][: 1 + dynamic]:
        check(_network, *_operands(*space), compiled=compiled)


@on_cpu
def test_hidden_activations_are_saved_channels_last():
    operands, saved = _operands(9, 11), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        strict(_network)(*operands)
    hidden = [x for x in saved if all(x is not given for given in operands)]
    assert hidden
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in hidden)


def test_an_activation_that_is_returned_or_read_by_its_strides_keeps_them():
    def function(x, first, second):
        hidden = conv2d(x, first).tanh()
        other = conv2d(hidden, second).tanh()
        return hidden.flatten(1), (other * other).sum() * other.as_strided((5, 7), (3, 1)).sin()

    actual, expected = check(function, *_operands(9, 11))
    assert [x.stride() for x in actual] == [x.stride() for x in expected]


@on_cpu
def test_a_convolution_of_arguments_works_on_turned_copies(programs):  # noqa: F811
    check(conv2d, normal(2, 32, 19, 21), 0.1 * normal(32, 32, 3, 3))
    assert [len(program.launches) for program in programs] == [3]
