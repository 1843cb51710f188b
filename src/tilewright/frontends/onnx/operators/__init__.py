"""Translators from ONNX operators to the op library. Importing a module registers those of its family."""

from tilewright.frontends.onnx.operators import (  # noqa: F401
    attention,
    casts,
    images,
    indexing,
    layers,
    microsoft,
    pointwise,
    quantized,
    randomness,
    recurrent,
    reductions,
    regions,
    resize,
    sequences,
    shapes,
    signals,
)
