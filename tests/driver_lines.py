"""Runs MIOpen driver lines and compares them with float64, computed here from the definitions."""

import itertools

import numpy as np

import tilewright

# Half a unit in the last place, and for float32 the rounding of a sum of some thousand terms.
RELATIVE_ERROR = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-19}


def random_inputs(model, seed=0):
    random = np.random.default_rng(seed)
    return {x.name: random.standard_normal([n.constant for n in x.shape]).astype(x.dtype.numpy) for x in model.inputs}


def assert_close(got, expected):
    assert got.shape == expected.shape
    tolerance = RELATIVE_ERROR[got.dtype.name] * np.abs(expected) + 2**-17 * np.abs(expected).max(initial=0)
    np.testing.assert_array_less(np.abs(got.astype(np.float64) - expected), tolerance + 1e-30)


def check_product(m, n, k, *, command="gemmbfp16", transpose_left=0, transpose_right=1, batch=1, beta=0, **options):
    line = f"{command} -m {m} -n {n} -k {k} -u {transpose_left} -v {transpose_right} -b {batch} -B {beta} -C 0"
    model = tilewright.compile(line, **options)
    inputs = random_inputs(model)
    left, right = (inputs[name].astype(np.float64) for name in "ab")
    expected = (left.mT if transpose_left else left) @ (right.mT if transpose_right else right)
    assert_close(model(**inputs)[0], expected + (beta * inputs["c"].astype(np.float64) if beta else 0))
    return model


def check_convolution(
    images, channels, filters, axes, *, groups=1, command="convbfp16", channels_last=True, directions=0, **options
):
    """Each axis is (length, taps, padding, stride, dilation)."""
    axes = [(1, 1, 0, 1, 1)] * (2 - len(axes)) + list(axes)
    letters = "DHW"[-len(axes) :]
    layout = f"N{letters}C" if channels_last else f"NC{letters}"
    line = f"{command} -n {images} -c {channels} -k {filters} -g {groups} -F {directions} -_ {len(axes)}"
    line += f" -I {layout} -f {layout} -O {layout}"
    for flags, axis in zip(["!@$#^", "Hypul", "Wxqvj"][-len(axes) :], axes, strict=True):
        line += "".join(f" -{flag} {value}" for flag, value in zip(flags, axis, strict=True))
    model = tilewright.compile(line, **options)
    inputs = random_inputs(model)

    counts = [(length + 2 * pad - step * (taps - 1) - 1) // stride + 1 for length, taps, pad, stride, step in axes]
    shapes = {
        "input": (images, *(axis[0] for axis in axes), groups, channels // groups),
        "weight": (groups, filters // groups, *(axis[1] for axis in axes), channels // groups),
        "output_gradient": (images, *counts, groups, filters // groups),
    }
    x, weight, gradient = (
        np.zeros(shape)
        if name not in inputs
        else (inputs[name] if channels_last else np.moveaxis(inputs[name], 1, -1)).astype(np.float64).reshape(shape)
        for name, shape in shapes.items()
    )
    x = np.pad(x, [(0, 0), *((axis[2], axis[2]) for axis in axes), (0, 0), (0, 0)])
    output, x_gradient, weight_gradient = map(np.zeros_like, (gradient, x, weight))
    for tap in itertools.product(*(range(axis[1]) for axis in axes)):
        starts = [t * axis[4] for t, axis in zip(tap, axes, strict=True)]
        window = slice(None), *(slice(s, s + n * a[3], a[3]) for s, n, a in zip(starts, counts, axes, strict=True))
        output += np.einsum("...gc,gfc->...gf", x[window], weight[:, :, *tap], optimize=True)
        x_gradient[window] += np.einsum("...gf,gfc->...gc", gradient, weight[:, :, *tap], optimize=True)
        pixels = (value.reshape(-1, *value.shape[-2:]) for value in (gradient, x[window]))
        weight_gradient[:, :, *tap] = np.einsum("pgf,pgc->gfc", *pixels, optimize=True)
    x_gradient = x_gradient[:, *(slice(axis[2], axis[2] + axis[0]) for axis in axes)]

    expected = {"output": output, "input_gradient": x_gradient, "weight_gradient": weight_gradient}
    outputs = model(**inputs)
    for name, got in zip(outputs.names, outputs, strict=True):
        got = got if channels_last else np.moveaxis(got, 1, -1)
        assert_close(got, expected[name].reshape(got.shape))
    return model
