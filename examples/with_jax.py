"""Compiles a JAX function and its gradient with `tilewright.jit`."""

import jax
import jax.numpy as jnp
import numpy as np

import tilewright


def loss(parameters, x, labels):
    logits = jnp.tanh(x @ parameters["hidden"]) @ parameters["classes"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


generator = np.random.default_rng(0)
shapes = {"hidden": (16, 32), "classes": (32, 10)}
parameters = {name: generator.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
arguments = parameters, generator.standard_normal((64, 16), np.float32), generator.integers(10, size=64, dtype=np.int32)

value, gradients = tilewright.jit(jax.value_and_grad(loss))(*arguments)
with jax.default_matmul_precision("highest"):  # on a GPU, JAX would round to TF32
    for name, expected in jax.grad(loss)(*arguments).items():
        np.testing.assert_allclose(gradients[name], expected, atol=1e-5)
print(f"loss {value:.4f}; its gradient matches JAX's")
