"""Gives a program's main function its inputs and outputs: those of a file, or those that JAX exported."""

import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.files import model_file
from tilewright.frontends.content import Importable
from tilewright.frontends.stablehlo.blocks import Block
from tilewright.frontends.stablehlo.call import Scope
from tilewright.frontends.stablehlo.reader import read_main
from tilewright.frontends.stablehlo.stored import as_bytecode, cut_out_constants, joined
from tilewright.graph import scalar
from tilewright.graph.complex_graph import ComplexGraph
from tilewright.graph.ir import Graph, Input, Tensor, name_new_ops
from tilewright.graph.ops import views
from tilewright.graph.ops.complexes import Parts, join_parts, split_parts
from tilewright.graph.sizes import collect_assumptions
from tilewright.indexing.expression import as_index, size
from tilewright.saved.contents import Portable

PLATFORM = "tilewright"  # JAX has no rules of its own for it, and so uses those that every platform understands


class _Argument(NamedTuple):
    dtype: DType
    parts: int
    shape: tuple[int | str, ...]
    is_used: bool = True


def read_file(path: str | os.PathLike[str]) -> Importable:
    with model_file(path) as file:
        block = read_main(content := file.read(), repr(os.fspath(path)))
    arguments = []
    for number, x in enumerate(block.arguments.values()):
        shape = tuple(f"arg{number}[{axis}]" if n is None else n for axis, n in enumerate(x.shape))
        arguments.append(_Argument(x.dtype, x.parts, shape))
    return _importable(content, block, arguments, None)


def read_exported(exported: Any) -> Importable:
    """The model takes every leaf of the arguments, though the program lacks those that it does not use."""
    if exported.nr_devices != 1:
        raise Error(f"{exported.fun_name} was exported for {exported.nr_devices} devices; export it for one")
    block = read_main(content := bytes(exported.mlir_module_serialized), f"the function {exported.fun_name}")
    platforms, kept = exported.platforms, exported.module_kept_var_idx
    arguments = [_argument(x, number in kept) for number, x in enumerate(exported.in_avals)]
    preferred = next(name for name in (PLATFORM, "cpu", *platforms) if name in platforms)
    platform = platforms.index(preferred) if len(platforms) > 1 else None
    return _importable(content, block, arguments, platform)


def restore(source: Portable) -> Importable:
    content, given = joined(source.graph, source.weights), source.details["arguments"]
    arguments = [_Argument(DType(dtype), parts, tuple(shape), is_used) for dtype, parts, shape, is_used in given]
    return _importable(content, read_main(content, "the saved program"), arguments, source.details["platform"])


def _importable(content: bytes, main: Block, arguments: list[_Argument], platform: int | None) -> Importable:
    details = {"arguments": [[str(x.dtype), *x[1:]] for x in arguments], "platform": platform}
    return Importable(
        functools.partial(_import_main, main, arguments, platform),
        lambda: Portable("stablehlo", *cut_out_constants(as_bytecode(content), main), details),
    )


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _argument(value: Any, is_used: bool) -> _Argument:
    value = jax.eval_shape(jax.random.key_data, value) if is_key(value) else value
    dtype = np.dtype(bool) if value.dtype == jax.dtypes.float0 else value.dtype
    shape = tuple(n if isinstance(n, int) else str(n) for n in value.shape)
    return _Argument(DType.of(np.zeros((), dtype).real.dtype), 2 if dtype.kind == "c" else 1, shape, is_used)


def _import_main(main: Block, arguments: list[_Argument], platform: int | None, sizes: Mapping[str, int]) -> Graph:
    dynamic = list(dict.fromkeys(n for x in arguments for n in x.shape if isinstance(n, str)))
    if unknown := [name for name in sizes if name not in dynamic]:
        raise Error(f"the model has no dynamic size {unknown[0]!r}; it has {dynamic or 'none'}")
    if not main.results:
        raise Error("the program has no results")

    def declare(number: int, x: _Argument) -> Input:
        shape = (n if isinstance(n, int) else sizes.get(n, size(n)) for n in (*x.shape, *[2] * (x.parts - 1)))
        return Input(f"arg{number}", x.dtype, tuple(map(as_index, shape)))

    inputs = tuple(declare(*x) for x in enumerate(arguments))
    with collect_assumptions() as assumptions:
        values: list[Parts] = [
            split_parts(x) if given.parts == 2 else (x,)
            for x, given in zip(inputs, arguments, strict=True)
            if given.is_used
        ]
        if platform is not None:
            values.insert(0, (views.full([], scalar.literal(platform, next(iter(main.arguments.values())).dtype)),))
        results = {f"output{number}": x for number, x in enumerate(Scope().run(main, values))}
        outputs: dict[str, Tensor] = {name: join_parts(x) if len(x) == 2 else x[0] for name, x in results.items()}
    for name, tensor in outputs.items():
        name_new_ops(tensor, name)
    complex_names = {x.name for x, given in zip(inputs, arguments, strict=True) if given.parts == 2}
    complex_names |= {name for name, x in results.items() if len(x) == 2}
    return ComplexGraph(inputs, outputs, assumptions, frozenset(complex_names))
