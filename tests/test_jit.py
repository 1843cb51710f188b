"""`tilewright.jit`, and a whole transformer through it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_support import assert_trees_close, check, export
from support import integers, normal

import tilewright
from tilewright import api
from tilewright.frontends import stablehlo
from tilewright.graph.softmax import Softmax

WIDTH, HEADS, WORDS = 32, 4, 50


def transformer_parameters(layers):
    shapes = {
        "attend": (WIDTH, 3, HEADS, WIDTH // HEADS),
        "mix": (HEADS, WIDTH // HEADS, WIDTH),
        "up": (WIDTH, 64),
        "down": (64, WIDTH),
    }
    blocks = [{name: normal(*shape, seed=layer) / 6 for name, shape in shapes.items()} for layer in range(layers)]
    return {"words": normal(WORDS, WIDTH), "blocks": blocks}


def transformer(parameters, tokens):
    x, length = parameters["words"][tokens], tokens.shape[1]
    for block in parameters["blocks"]:
        query, key, value = jnp.einsum("btw,wshd->sbhtd", jax.nn.standardize(x), block["attend"])
        scores = jnp.where(jnp.tri(length, dtype=bool), query @ key.mT / np.sqrt(WIDTH / HEADS), -jnp.inf)
        x = x + jnp.einsum("bhtd,hdw->btw", jax.nn.softmax(scores) @ value, block["mix"])
        x = x + jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    return jax.nn.standardize(x) @ parameters["words"].T


def loss(parameters, tokens):
    logits = jax.nn.log_softmax(transformer(parameters, tokens[:, :-1]))
    return -jnp.take_along_axis(logits, tokens[:, 1:, None], axis=-1).mean()


def test_a_transformer_and_its_gradient_on_the_gpu(gpu):
    tokens = integers(0, WORDS, 2, 10, dtype=np.int32)
    check(jax.value_and_grad(loss), transformer_parameters(1), tokens, **gpu)


def test_a_transformer_trains_at_any_size_after_one_compile(single_compile):
    parameters, step = transformer_parameters(1), jax.jit(jax.value_and_grad(loss))
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length", constraints=["length >= 2"]), np.int32)
    model = tilewright.compile(jax.export.export(step)(parameters, tokens), target="cpu")
    for shape in (1, 3), (3, 17):
        arguments = parameters, integers(0, WORDS, *shape, dtype=np.int32)
        assert_trees_close(list(model(*jax.tree.leaves(arguments))), jax.tree.leaves(step(*arguments)))


def test_trees_keywords_numbers_and_unused_arguments():
    def function(tree, unused, *, scale):
        return {"sum": tree["a"] * scale + tree["b"][1], "nothing": None, "same": (tree["a"], tree["a"]), "fixed": 3}

    arguments = {"a": jnp.ones(3, jnp.bfloat16), "b": [None, 2]}, normal(2, dtype=np.float64)
    result = tilewright.jit(function)(*arguments, scale=0.5)
    assert_trees_close(result, jax.jit(function)(*arguments, scale=0.5))
    assert isinstance(result["sum"], jax.Array)
    assert tilewright.jit(lambda x: None)(1.0) is None


def test_only_new_types_and_static_values_compile_again(monkeypatch):
    compiled, original = [], api.compile
    monkeypatch.setattr(api, "compile", lambda *arguments: compiled.append(1) or original(*arguments))
    scaled = tilewright.jit(lambda x, factor: x * factor, static_argnames="factor")
    x = np.arange(3, dtype=np.int32)
    for factor, count in (2, 1), (2, 1), (2.0, 2), (3, 3), (2, 3):
        assert_trees_close(scaled(x, factor), jnp.asarray(x) * factor)
        assert len(compiled) == count
    assert_trees_close(scaled(x[:2], factor=2), x[:2] * 2)


def test_random_keys_pass_in_and_out():
    def draw(key, unused_key):
        key, used = jax.random.split(key)
        return key, jax.random.bits(used, (4,))

    keys = jax.random.key(1), jax.random.key(2)
    (key, bits), (expected_key, expected_bits) = tilewright.jit(draw)(*keys), draw(*keys)
    assert key == expected_key
    assert_trees_close(bits, expected_bits)


def test_gradients_of_integers_and_of_compiled_functions():
    inner = tilewright.jit(lambda x, n: jnp.sum(jnp.sin(x) * n))
    floats, whole = tilewright.jit(jax.grad(inner, (0, 1), allow_int=True))(normal(3), 2)
    assert_trees_close(floats, np.cos(normal(3)) * 2)
    assert whole.dtype == jax.dtypes.float0


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: tilewright.jit(3), "takes a function"),
        (lambda: tilewright.jit(jnp.sin)("text"), "static_argnames"),
        (lambda: tilewright.jit(jnp.sum, static_argnums=1)(normal(2), [0]), "hashable"),
        (lambda: jax.grad(tilewright.jit(jnp.sin))(1.0), r"tilewright.jit\(jax.grad\(f\)\)"),
        (lambda: tilewright.jit(jnp.linalg.eigh)(normal(2, 2)), "eigh"),
        (lambda: tilewright.jit(lambda x: jax.pure_callback(np.sin, x, x))(normal(2)), "Callback"),
        (lambda: tilewright.jit(jnp.sin, target="abacus")(1.0), "no target"),
    ],
)
def test_errors(action, message):
    with pytest.raises(tilewright.Error, match=message):
        action()


@pytest.mark.parametrize(
    ("function", "is_softmax"),
    [
        (jax.nn.softmax, True),
        (lambda x: jax.nn.softmax(x.astype(jnp.bfloat16), axis=0), True),
        (lambda x: (e := jnp.exp(x - x.max(1)[:, None])) / e.sum(1), False),
        (lambda x: (e := jnp.exp(x - x.max(1)[:, None])) / e.sum(0)[:, None], False),
        (lambda x: (e := jnp.exp(x - x.max(1)[:, None])) / e.max(1)[:, None], False),
    ],
)
def test_only_a_softmax_is_taken_for_one(function, is_softmax):
    graph = stablehlo.read(export(function, "4, 4")).import_graph({})
    assert any(isinstance(tensor, Softmax) for tensor in graph.tensors()) == is_softmax
    check(function, normal(4, 4), target="cpu")
