"""Functions that write to their arguments."""

import pytest
import torch
from torch_support import addresses, assert_close, backend, normal, programs, strict, tensor  # noqa: F401


def _write_to_cache(cache, rows, position):
    cache[:, position] = rows.sin()
    return cache.sum(1)


def _swap(first, second):
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)
    return first - second


def _transpose_in_place(x):
    x.copy_(x.t() @ x + x.t())
    return x[1]


def _read_the_bits(x):
    bits = x.view(torch.int16).flip(0) + 1
    x.mul_(2)
    return bits


def _take_storage(x, y):
    x.data = y * 2
    return x + 1


def _accumulate(total, x, factor):
    total += x.sum()
    return x.pow(factor)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (_write_to_cache, lambda: (normal(2, 9, 4), normal(2, 2, 4), tensor([7, 3]))),
        (_write_to_cache, lambda: (normal(9, 2, 8)[..., ::2].transpose(0, 1), normal(2, 1, 4), tensor([5]))),
        (_swap, lambda: (normal(6, 7), normal(7, 6).t())),
        (_transpose_in_place, lambda: (normal(40, 40),)),
        (_read_the_bits, lambda: (normal(50),)),
        (_take_storage, lambda: (normal(5), normal(5))),
        (_accumulate, lambda: (normal(dtype=torch.float64), normal(5).abs(), 1.5)),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_arguments_are_updated_as_in_eager_mode(function, arguments, dynamic):
    def observe(function):
        torch.manual_seed(0)
        given = arguments()
        return function(*given), [x.float() for x in given if isinstance(x, torch.Tensor)]

    assert_close(observe(strict(function, dynamic)), observe(function))


def test_kernels_write_straight_into_a_cache(addresses, programs):  # noqa: F811
    cache = normal(2, 512, 4)
    strict(_write_to_cache)(cache, normal(2, 1, 4), tensor([7]))
    (run,), (program,) = addresses, programs
    assert run.index(cache.data_ptr()) in program.launches[0].written
    assert len(program.outputs) == 1
    assert sum(size.offset for size in program.slot_bytes) < cache.nbytes


def test_the_backward_pass_sees_the_value_from_before_an_update():
    def function(x, state):
        y = (x + state).sin() * (x - state).cos()
        state.mul_(2)
        return y

    x, state = normal(9, grad=True), normal(9)
    assert_close(*(torch.autograd.grad(f(x, state.clone()).sum(), x) for f in (strict(function), function)))
