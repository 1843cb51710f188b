"""One of two ranks: `torch_rank.py RENDEZVOUS_FILE RANK`. It fails unless it trains as a single eager process does."""

import datetime
import sys
from unittest import mock

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from tilewright import api
from tilewright.torch_backend.backend import compile_module


def strict(function):
    return torch.compile(function, backend=compile_module, options={"strict": True})


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(512, 512), Block(512, 512)

    def forward(self, x):
        return self.second(self.first(x))


def replicated(model):
    """Each layer fills a bucket, so Dynamo cuts the graph between them."""
    return strict(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.children():
        block.compile(backend=compile_module, options={"strict": True})
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(wrap, rows):
    torch.manual_seed(0)
    model = Network()
    forward, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    for batch in torch.randn(4, 8, 512, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        (forward(batch[rows]) - batch[rows].flip(1)).square().mean().backward()
        optimizer.step()
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters()]


def summed_over_ranks(x):
    distributed.all_reduce(y := x * 2)
    return y + 1


def main(rendezvous, rank):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{rendezvous}", timeout, world_size=2, rank=rank)
    expected = train(lambda model: model, slice(None))
    for wrap in replicated, sharded:
        torch.compiler.reset()
        with mock.patch.object(api, "compile_graph", wraps=api.compile_graph) as compile_graph:
            torch.testing.assert_close(train(wrap, slice(rank, None, 2)), expected)
        assert compile_graph.call_count >= 4, f"{wrap.__name__}: each block must have a forward and a backward program"
    torch.testing.assert_close(strict(summed_over_ranks)(torch.full([3], rank + 1.0)), torch.full([3], 7.0))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
