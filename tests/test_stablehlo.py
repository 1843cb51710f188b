"""StableHLO files and exported JAX functions as sources."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_support import assert_trees_close, complex_normal, export
from support import normal

import tilewright
from tilewright import api
from tilewright.frontends import stablehlo
from tilewright.graph.control import record_controls


@pytest.fixture
def compiled(tmp_path):
    def compile_text(content, name="program.mlir", **options):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tilewright.compile(path, target="cpu", **options)

    return compile_text


def test_text_and_bytecode_with_dynamic_sizes(compiled, single_compile):
    exported = export(lambda x, y: jnp.tanh(x @ y).reshape(-1), "rows, depth", "depth, 3")
    model = compiled(exported.mlir_module())
    for rows, depth in (1, 1), (5, 9):
        x, y = normal(rows, depth), normal(depth, 3)
        assert_trees_close(model(arg1=y, arg0=x)["output0"], exported.call(x, y))


def test_bytecode_with_complex_inputs_and_outputs(compiled):
    exported = export(lambda z: (z * z.conj(), z.imag), "n, 2", dtype=np.complex64)
    model, z = compiled(exported.mlir_module_serialized, "PROGRAM.MLIRBC"), complex_normal(3, 2)
    assert_trees_close(tuple(model(z)), exported.call(z))


DYNAMIC = {
    "slices": lambda x: (x[:, ::2], x[1:, :-1], x[-1], jnp.roll(x, 2, 1), jnp.concatenate([x, x[::-1]]).reshape(2, -1)),
    "padding": lambda x: lax.pad(x, 1.0, [(x.shape[1], 0, 1), (0, x.shape[0] // 2, 0)]),
    "reductions": lambda x: (
        x.mean(),
        x.argmax(1),
        jnp.cumsum(x, 1),
        lax.reduce(x.astype(int), 0, lax.bitwise_xor, [1]),
    ),
    "windows": lambda x: jax.grad(lambda y: lax.reduce_window(y, -np.inf, lax.max, (2, 3), (2, 2), "SAME").sum())(x),
    "convolution": lambda x: lax.conv(x[:, None], normal(4, 1, 3), (2,), "SAME"),
    "indexing": lambda x: (x.at[jnp.arange(x.shape[0]) // 2].add(x), jnp.sort(x), lax.top_k(x, x.shape[1] - 1)),
    "loop": lambda x: lax.scan(lambda total, row: (total + row, lax.erf(total)), x[0], x),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_one_compile_serves_all_sizes(name, monkeypatch):
    exported = export(DYNAMIC[name], "a, b", constraints=["a >= 2", "b >= 3"])
    model = tilewright.compile(exported, target="cpu")
    monkeypatch.delattr(api, "compile_graph")
    for x in normal(4, 5), normal(7, 18):
        assert_trees_close(list(model(x)), jax.tree.leaves(jax.jit(DYNAMIC[name])(x)))


def test_sizes_that_take_another_way_through_the_arithmetic():
    def function(x):
        return jnp.arange((x.shape[0] - 4) // 3 + 2) + x.sum()

    model = tilewright.compile(export(function, "n"), target="cpu")
    for n in 9, 4, 2:
        assert_trees_close(model(normal(n))[0], function(normal(n)))


def test_sizes_keep_their_names_and_constraints():
    exported = export(lambda x, unused: x.reshape(2, -1).sum(0), "2*n", "m")
    model = tilewright.compile(exported, target="cpu", sizes={"m": 3})
    assert [str(x) for x in model.inputs] == ["arg0: float32[2*n]", "arg1: float32[3]"]
    assert_trees_close(model(normal(6), normal(3))[0], normal(6).reshape(2, 3).sum(0))
    with pytest.raises(tilewright.Error, match="Division had remainder 1"):
        model(normal(5), normal(3))
    with pytest.raises(tilewright.Error, match="no dynamic size 'k'"):
        tilewright.compile(exported, sizes={"k": 1})


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_is_a_counted_loop_that_stacks_its_rows(reverse):
    exported = export(lambda x: lax.scan(lambda total, row: (total + row, total), x[0], x, reverse=reverse), "n, 3")
    with record_controls({}) as controls:
        stablehlo.read(exported).import_graph({})
    (loop,) = controls
    assert (len(loop.stacks), loop.body.controls) == (1, [])


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"window_strides": (1, 1)}, "-u 1 -v 1"),
        ({"window_strides": (2, 2), "feature_group_count": 2}, "-u 2 -v 2 -g 2"),
    ],
)
def test_convolutions_and_their_gradients_are_the_usual_contractions(settings, flags):
    def convolve(x, weight):
        return lax.conv_general_dilated(x, weight, padding=[(1, 1)] * 2, **settings)

    def kernels(source):
        return [launch.kernel.name for launch in tilewright.compile(source, target="cpu").program.launches]

    x, weight = normal(2, 8, 9, 9), normal(6, 8 // settings.get("feature_group_count", 1), 3, 3)
    y = jax.eval_shape(convolve, x, weight)
    directions = {
        1: (convolve, x, weight),
        2: (lambda y, weight: jax.linear_transpose(lambda x: convolve(x, weight), x)(y), y, weight),
        4: (lambda y, x: jax.linear_transpose(lambda weight: convolve(x, weight), weight)(y), y, x),
    }
    for direction, (function, *arguments) in directions.items():
        line = f"conv -n 2 -c 8 -H 9 -W 9 -k 6 -y 3 -x 3 -p 1 -q 1 {flags} -F {direction}"
        assert kernels(jax.export.export(jax.jit(function))(*arguments)) == kernels(line)


def test_an_export_for_several_platforms():
    exported = export(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos), "3", platforms=["tpu", "cpu"])
    assert_trees_close(tilewright.compile(exported, target="cpu")(normal(3))[0], np.sin(normal(3)))


def test_ops_that_jax_does_not_write(compiled):
    model = compiled("""
    func.func @only(%x: tensor<2x2xf32>, %flag: tensor<i1>) -> (tensor<2x2xf32>, tensor<3x2x2xf32>) {
      %square = stablehlo.dot %x, %x : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
      %two = stablehlo.constant dense<2.0> : tensor<f32>
      %chosen = "stablehlo.if"(%flag) ({ stablehlo.return %square : tensor<2x2xf32> }, {
        %mapped = "stablehlo.map"(%x) ({ ^bb0(%a: tensor<f32>):
          %b = stablehlo.multiply %a, %two : tensor<f32>
          stablehlo.return %b : tensor<f32>
        }) {dimensions = array<i64: 0, 1>} : (tensor<2x2xf32>) -> tensor<2x2xf32>
        stablehlo.return %mapped : tensor<2x2xf32>
      }) : (tensor<i1>) -> tensor<2x2xf32>
      %copies = stablehlo.broadcast %x, sizes = [3] : (tensor<2x2xf32>) -> tensor<3x2x2xf32>
      return %chosen, %copies : tensor<2x2xf32>, tensor<3x2x2xf32>
    }""")
    x = normal(2, 2)
    for flag, expected in (True, x @ x), (False, x * 2):
        assert_trees_close(tuple(model(x, flag)), (expected, np.stack([x] * 3)))


def test_a_plain_comparison_sorts_nan_last(compiled):
    model = compiled("""func.func @main(%x: tensor<5xf32>) -> tensor<5xf32> {
      %y = "stablehlo.sort"(%x) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %less = stablehlo.compare LT, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %less : tensor<i1>
      }) : (tensor<5xf32>) -> tensor<5xf32>
      return %y : tensor<5xf32>
    }""")
    x = np.array([3, np.nan, 1, np.nan, 2], np.float32)
    assert_trees_close(model(x)[0], np.sort(x))


def test_batch_norm(compiled):
    model = compiled("""
    !image = tensor<5x3xf32>
    !row = tensor<3xf32>
    func.func @main(%x: !image, %scale: !row) -> (!image, !image, !row) {
      %y, %mean, %variance = "stablehlo.batch_norm_training"(%x, %scale, %scale)
        {epsilon = 0.5 : f32, feature_index = 1} : (!image, !row, !row) -> (!image, !row, !row)
      %z = "stablehlo.batch_norm_inference"(%x, %scale, %scale, %mean, %variance)
        {epsilon = 0.5 : f32, feature_index = 1} : (!image, !row, !row, !row, !row) -> !image
      return %y, %z, %variance : !image, !image, !row
    }""")
    x, scale = normal(5, 3), normal(3)
    expected = (x - x.mean(0)) / np.sqrt(x.var(0) + 0.5) * scale + scale
    assert_trees_close(tuple(model(x, scale)), (expected, expected, x.var(0)))


def test_one_error_lists_all_that_is_unsupported(compiled):
    with pytest.raises(tilewright.Error) as raised:
        compiled("""func.func @main(%x: tensor<2xf32>) -> tensor<2xi2> {
          %a = stablehlo.custom_call @mystery(%x) : (tensor<2xf32>) -> tensor<2xf32>
          %b = stablehlo.custom_call @mystery(%a) : (tensor<2xf32>) -> tensor<2xf32> loc("model.py":40:1)
          %c = stablehlo.replica_id : tensor<ui32>
          %d = stablehlo.convert %b : (tensor<2xf32>) -> tensor<2xi2>
          return %d : tensor<2xi2>
        }""")
    lines = ["  custom call @mystery: line 2, model.py:40", "  stablehlo.replica_id: line 4", "  type i2: line 5"]
    assert str(raised.value).splitlines()[1:-1] == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("not a program", "is not StableHLO"),
        (b"ML\xefR\x01cut short", "is not StableHLO"),
        (b"\xff\xfe", "is not StableHLO"),
        (
            """func.func @main() -> tensor<f32> {
              %x = stablehlo.custom_call @mhlo.topk() : () -> tensor<f32> return %x : tensor<f32> }""",
            "not those that JAX writes",
        ),
        ("", "must have a function @main"),
        ("func.func @main() { return }", "no results"),
        (
            "func.func @main() -> tensor<f32> { %x = call @main() : () -> tensor<f32> return %x : tensor<f32> }",
            "calls itself",
        ),
        (
            """func.func @main(%n: tensor<1xi32>) -> tensor<?xf32> {
              %x = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xf32> return %x : tensor<?xf32> }""",
            "dynamic_iota at line 2: a size must come from",
        ),
    ],
)
def test_bad_files(compiled, content, message):
    with pytest.raises(tilewright.Error, match=message):
        compiled(content)


def test_a_missing_file_and_a_missing_jax(monkeypatch):
    with pytest.raises(tilewright.Error, match="cannot read"):
        tilewright.compile("absent.mlir")
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(tilewright.Error, match=r"pip install 'tilewright\[jax\]'"):
        tilewright.compile("absent.mlir")
