"""Trains a small network under `torch.compile`, then exports it and compiles it for any batch size."""

import torch

import tilewright

torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
x = torch.randn(256, 8)
y = x[:, :1] * x[:, 1:2]

compiled = torch.compile(network, backend="tilewright")
optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
for step in range(101):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(compiled(x), y)
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step:3}: loss {loss.item():.4f}")

exported = torch.export.export(network.eval(), (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
model = tilewright.compile(exported)
torch.testing.assert_close(torch.from_numpy(model(x[:7])[0]), network(x[:7]))
print(model, "matches PyTorch")
