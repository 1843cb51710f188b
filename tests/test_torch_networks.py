"""Small whole networks under `torch.compile`. suites/torch_models.py has the large ones."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_support import DEVICE, assert_close, backend, check, integers, normal, programs, strict  # noqa: F401


class _Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True))
        self.branch, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 4)

    def forward(self, x):
        x = functional.max_pool2d(self.stem(x), 3, 2, 1)
        return self.head(functional.adaptive_avg_pool2d((x + self.branch(x)).relu(), 1).flatten(1))


class _Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, activation="gelu", batch_first=True)

    def forward(self, tokens):
        return self.layer(self.embedding(tokens))[:, -1] @ self.embedding.weight.t()


class _Decoder(nn.Module):
    """One step, which writes its key and value into caches of a fixed length."""

    def __init__(self):
        super().__init__()
        self.norm, self.projection = nn.RMSNorm(64), nn.Linear(64, 128)
        self.keys, self.values = (nn.Buffer(torch.zeros(1, 2, 12, 16)) for _ in range(2))

    def forward(self, x, position):
        query, key, value = self.projection(self.norm(x)).view(1, 8, 1, 16).split([4, 2, 2], 1)
        self.keys[:, :, position], self.values[:, :, position] = key, value
        is_seen = torch.arange(12, device=x.device)[None] <= position
        attended = functional.scaled_dot_product_attention(query, self.keys, self.values, is_seen, enable_gqa=True)
        return x + attended.flatten()


@pytest.mark.parametrize(
    ("network", "batch"), [(_Residual, lambda: normal(4, 3, 12, 12)), (_Transformer, lambda: integers(0, 11, 4, 7))]
)
def test_training_follows_eager_mode(network, batch):
    def train(wrap):
        module, losses = copy.deepcopy(original), []
        optimizer = torch.optim.SGD(module.parameters(), 0.05)
        forward, step = wrap(module), wrap(optimizer.step)
        for x, labels in batches:
            optimizer.zero_grad()
            losses.append(functional.cross_entropy(forward(x), labels))
            losses[-1].backward()
            step()
        return torch.stack(losses), torch.cat([x.flatten().float() for x in module.state_dict().values()])

    original, batches = network().to(DEVICE), [(batch(), integers(0, 4, 4)) for _ in range(5)]
    compiled = train(lambda function: torch.compile(function, backend="tilewright", options={"strict": True}))
    assert_close(compiled, train(lambda function: function))


def test_frozen_inference_in_bfloat16_with_channels_last():
    module, images = (
        x.to(DEVICE, torch.bfloat16, memory_format=torch.channels_last) for x in (_Residual(), normal(4, 3, 12, 12))
    )
    with torch.no_grad():
        module(images)
        check(module.eval(), images, compiled=strict(module, freeze=True))


def test_decoding_writes_to_its_caches_and_compiles_once(programs):  # noqa: F811
    def decode(wrap):
        module, x = copy.deepcopy(original), start
        step = wrap(module)
        for position in torch.arange(6, device=DEVICE).split(1):
            x = step(x, position)
        return x, module.keys, module.values

    original, start = _Decoder().to(DEVICE).requires_grad_(False), normal(64)
    assert_close(decode(strict), decode(lambda module: module))
    assert len(programs) == 1
