"""Matrix products, convolutions, pooling and normalisation."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.frontends.torch.call import Call, per_axis, translates
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import adaptive, contractions, convolutions, grids, reductions, views, windows
from tilewright.graph.ops.elementwise import pointwise, widen
from tilewright.graph.ops.normalization_gradients import Normalization
from tilewright.graph.ops.windows import Window
from tilewright.graph.scalar import apply
from tilewright.indexing.expression import ONE, ZERO, Index, as_index


@translates("bmm", "dot", "mm", "mv")
def _matmul(call: Call) -> Tensor:
    return contractions.matmul(call[0], call[1])


@translates("addmm")
def _add_matmul(call: Call) -> Tensor:
    product = contractions.matmul(call["mat1"], call["mat2"])
    return contractions.scale_and_add(product, call["alpha"], call.x, call["beta"])


@translates("addbmm")
def _add_summed_matmuls(call: Call) -> Tensor:
    (count, rows, depth), columns = call["batch1"].shape, call["batch2"].shape[2]
    left = views.reshape(views.transpose(call["batch1"], [1, 0, 2]), [rows, count * depth])
    product = contractions.matmul(left, views.reshape(call["batch2"], [count * depth, columns]))
    return contractions.scale_and_add(product, call["alpha"], call.x, call["beta"])


def _spatial_rank(call: Call) -> int:
    return 3 if "3d" in call.name else 2 if "2d" in call.name else len(call["kernel_size"])


def _windows(call: Call, taps: Sequence[Index]) -> list[Window]:
    strides = call["stride"] or call["kernel_size"]
    fields = (per_axis(values, len(taps)) for values in (strides, call["dilation"] or 1, call["padding"] or 0))
    return [
        Window(length, stride, dilation, as_index(padding), as_index(padding), bool(call["ceil_mode"]))
        for length, stride, dilation, padding in zip(taps, *fields, strict=True)
    ]


def _filter_windows(call: Call) -> list[Window]:
    result = _windows(call, call["weight"].shape[2:])
    if not call["transposed"]:
        return result
    extras = per_axis(call["output_padding"], len(result))
    return [replace(window, after=window.after - extra) for window, extra in zip(result, extras, strict=True)]


@translates("convolution")
def _convolution(call: Call) -> Tensor:
    arguments = call.x, call["weight"], call["bias"], _filter_windows(call), call["groups"]
    if call["transposed"]:
        return convolutions.input_gradient(*arguments, call.shape[2:])
    return convolutions.convolution(*arguments)


@translates("convolution_backward")
def _convolution_backward(call: Call) -> list[Tensor | None]:
    gradient, x, weight, geometry = call.x, call["input"], call["weight"], (_filter_windows(call), call["groups"])
    results: list[Tensor | None] = [None] * 3
    if call["output_mask"][0]:
        results[0] = (
            convolutions.convolution(gradient, weight, None, *geometry)
            if call["transposed"]
            else convolutions.input_gradient(gradient, weight, None, *geometry, x.shape[2:])
        )
    if call["output_mask"][1]:
        narrow, wide = (x, gradient) if call["transposed"] else (gradient, x)
        results[1] = convolutions.weight_gradient(narrow, wide, *geometry)
    if call["output_mask"][2]:
        results[2] = reductions.reduce("add", gradient, {0, *range(2, gradient.rank)}, keep_axes=False)
    return results


def _pool_windows(call: Call) -> list[Window]:
    return _windows(call, list(map(as_index, per_axis(call["kernel_size"], _spatial_rank(call)))))


def _batched(call: Call, key: str) -> Tensor:
    x = call.operand(key)
    return x if x.rank == _spatial_rank(call) + 2 else views.reshape(x, [ONE, *x.shape])


@translates("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(call: Call) -> list[Tensor]:
    x, geometry = _batched(call, "self"), _pool_windows(call)
    return [windows.max_pool(x, geometry), windows.max_pool_positions(x, geometry)]


@translates("tilewright::max_pool_backward")
def _max_pool_backward(call: Call) -> Tensor:
    gradient, positions = (_batched(call, key) for key in ("grad_output", "indices"))
    return windows.max_pool_gradient(gradient, positions, _pool_windows(call), call.shape[-_spatial_rank(call) :])


@translates("avg_pool2d", "avg_pool3d")
def _average_pool(call: Call) -> Tensor:
    x = _batched(call, "self")
    return windows.average_pool(x, _pool_windows(call), call["count_include_pad"], call["divisor_override"])


@translates("avg_pool2d_backward", "avg_pool3d_backward")
def _average_pool_backward(call: Call) -> Tensor:
    gradient, space = _batched(call, "grad_output"), _batched(call, "self").shape[2:]
    return windows.average_pool_gradient(
        gradient, _pool_windows(call), space, call["count_include_pad"], call["divisor_override"]
    )


@translates("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(call: Call) -> Tensor:
    return adaptive.average_pool(call.x, call.shape[-_spatial_rank(call) :])


@translates("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_average_pool_backward(call: Call) -> Tensor:
    return adaptive.average_pool_gradient(call.x, call["self"], _spatial_rank(call))


@translates("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(call: Call) -> Sequence[Tensor]:
    return adaptive.max_pool(call.x, call.shape[-_spatial_rank(call) :])


@translates("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
def _adaptive_max_pool_backward(call: Call) -> Tensor:
    return adaptive.max_pool_gradient(call.x, call["indices"], call.shape[-_spatial_rank(call) :])


def _sampling(call: Call) -> grids.Sampling:
    kernel = ("linear", "nearest", "cubic")[call["interpolation_mode"]]
    return grids.Sampling(kernel, ("zeros", "border", "reflection")[call["padding_mode"]], call["align_corners"])


@translates("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(call: Call) -> Tensor:
    return grids.sample(call.x, call["grid"], _sampling(call), call.name)


@translates("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(call: Call) -> list[Tensor]:
    arguments = call.x, call["input"], call["grid"], _sampling(call)
    return [grids.image_gradient(*arguments), grids.grid_gradient(*arguments, call.name)]


def _layer_axes(call: Call) -> range:
    return range(call.x.rank - len(call.indices("normalized_shape")), call.x.rank)


def _scale(call: Call) -> Tensor:
    return call["weight"] or views.full((), scalar.literal(1, call.x.dtype))


@translates("native_layer_norm")
def _layer_norm(call: Call) -> Sequence[Tensor]:
    return reductions.layer_norm(call.x, _layer_axes(call), _scale(call), call["bias"], call["eps"])


@translates("native_layer_norm_backward")
def _layer_norm_backward(call: Call) -> list[Tensor]:
    return Normalization(call.x, call["input"], call["mean"], call["rstd"], _scale(call)).over_layer(_layer_axes(call))


def _stored_statistics(call: Call) -> tuple[Tensor, Tensor]:
    """The mean and the inverse standard deviation."""
    return call["running_mean"], pointwise(lambda x: 1 / apply("sqrt", widen(x) + call["eps"]), call["running_var"])


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(call: Call) -> list[Tensor]:
    channels, mean = call.x.shape[1:2], call["running_mean"]
    scale, shift = (
        views.expand(_scale(call), channels),
        call["bias"] or views.full(channels, scalar.literal(0, mean.dtype)),
    )
    result = reductions.batch_norm(call.x, scale, shift, mean, call["running_var"], call["eps"])
    # PyTorch gives the statistics too, but on a CPU none of their elements.
    return [result, *(views.strided_slice(x, 0, ZERO, call.shape_of(1)[0]) for x in _stored_statistics(call))]


@translates("native_batch_norm_backward")
def _batch_norm_backward(call: Call) -> list[Tensor]:
    mean, inverse = (call["save_mean"], call["save_invstd"]) if call["train"] else _stored_statistics(call)
    vectors = (views.reshape(x, [x.size, *[ONE] * (call.x.rank - 2)]) for x in (mean, inverse, _scale(call)))
    return Normalization(call.x, call["input"], *vectors).over_batch(call["train"])
