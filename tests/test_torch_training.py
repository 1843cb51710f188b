"""Compiled optimiser steps, and training across two processes."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_support import assert_close, backend, check, normal  # noqa: F401

import tilewright


@pytest.mark.parametrize(
    "optimizer_of",
    [
        functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
        functools.partial(torch.optim.Adam, amsgrad=True, foreach=True),
        functools.partial(torch.optim.AdamW, foreach=False),
    ],
    ids=["SGD", "Adam", "AdamW"],
)
def test_a_compiled_optimizer_step(optimizer_of):
    def train(wrap):
        parameters = [x.clone().requires_grad_() for x in start]
        optimizer = optimizer_of(parameters, lr=0.1)
        step = wrap(optimizer.step)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = parameter.detach().cos()
            step()
        return parameters

    start = [normal(4, 5), normal(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)]
    compiled = functools.partial(torch.compile, backend="tilewright", options={"strict": True})
    assert_close(train(compiled), train(lambda step: step))


def test_operators_on_lists():
    def function(xs, ys):
        copies, zeros = ([x + 1 for x in xs] for _ in range(2))
        torch._foreach_copy_(copies, ys)
        torch._foreach_zero_(zeros)
        return (
            (copies, zeros, torch._foreach_norm(xs, 1), torch._foreach_pow(2.0, xs)),
            (torch._foreach_add(xs, ys, alpha=3), torch._foreach_mul(xs, ys[0].sum()), torch._foreach_minimum(xs, 0.5)),
            (torch._foreach_lerp(xs, ys, [0.25, 0.75]), torch._foreach_addcdiv(xs, xs, ys, [2, -1])),
        )

    check(function, *([normal(3, 4), normal(5)] for _ in range(2)))


def test_two_ranks_train_as_one_process_does(tmp_path):
    source = str(Path(tilewright.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": source, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, Path(__file__).with_name("torch_rank.py"), tmp_path / "rendezvous"]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
