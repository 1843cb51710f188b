"""Comparing what we make of a JAX function with what JAX does."""

import jax
import numpy as np
from support import assert_close, normal

import tilewright


def complex_normal(*shape, seed=0, dtype=np.complex64):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)).astype(dtype)


def assert_trees_close(actual, expected, tolerance=None):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(*(np.stack([x.real, x.imag]) if np.iscomplexobj(x) else np.asarray(x) for x in pair), tolerance)


def check(function, *arguments, tolerance=None, **options):
    assert_trees_close(tilewright.jit(function, **options)(*arguments), jax.jit(function)(*arguments), tolerance)


def export(function, *specifications, dtype=np.float32, **options):
    """Each specification is a shape such as "batch, 4"."""
    scope = jax.export.SymbolicScope(options.pop("constraints", ()))
    shapes = (jax.export.symbolic_shape(text, scope=scope) for text in specifications)
    return jax.export.export(jax.jit(function), **options)(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
