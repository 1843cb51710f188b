"""`tilewright.compile` on programs from `torch.export`."""

import pytest
import torch
from support import assert_close
from torch import nn
from torch_support import backend, programs  # noqa: F401

import tilewright


class _Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.GELU())
        self.register_buffer("shift", torch.randn(6), persistent=False)

    def forward(self, signal):
        x = self.layers(signal) + self.shift
        return nn.functional.scaled_dot_product_attention(x, x, x).flatten(0, 1) * signal.shape[0]


def _export(network):
    return torch.export.export(network, (torch.randn(4, 3, 8),), dynamic_shapes=[{0: torch.export.Dim("n", max=9)}])


def test_one_compile_serves_the_exported_range(where, programs):  # noqa: F811
    network = _Network().eval()
    model = tilewright.compile(_export(network), **where)
    for x in torch.randn(1, 3, 8), torch.randn(9, 3, 8):
        assert_close(model(signal=x)["output0"], network(x).detach().numpy())
    assert len(programs) == 1
    with pytest.raises(tilewright.Error, match="was exported for the range"):
        model(torch.randn(10, 3, 8))


def test_a_saved_program_compiles(tmp_path):
    network, x = _Network().eval(), torch.randn(2, 3, 8)
    torch.export.save(_export(network), tmp_path / "network.pt2")
    assert_close(tilewright.compile(tmp_path / "network.pt2", target="cpu")(x)[0], network(x).detach().numpy())


def test_the_model_and_the_module_have_separate_weights():
    network, x = _Network().eval(), torch.randn(2, 3, 8)
    program, expected = _export(network), network(x).detach().numpy()
    model = tilewright.compile(program, target="cpu")
    network.shift.add_(1)
    assert_close(model(x)[0], expected)
    assert_close(program.module()(x).detach().numpy(), network(x).detach().numpy())


def test_errors_say_what_would_work(tmp_path):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    (tmp_path / "broken.pt2").write_text("no archive")
    for source, message in [
        (_export(_Network().train()), "export it in evaluation mode"),
        (
            torch.export.export(Spectrum(), (torch.eye(2),)),
            "not supported: aten._linalg_eigh.default; use torch.compile",
        ),
        (tmp_path / "missing.pt2", "cannot read"),
        (tmp_path / "broken.pt2", "cannot read"),
    ]:
        with pytest.raises(tilewright.Error, match=message):
            tilewright.compile(source, target="cpu")
