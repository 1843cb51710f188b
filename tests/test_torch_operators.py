"""ATen operators and their gradients, against eager PyTorch."""

import math

import pytest
import torch
from torch.nn import functional
from torch_support import DEVICE, backend, check, integers, normal, strict, tensor  # noqa: F401

SPECIAL = [
    0.0,
    -0.0,
    1e-30,
    -1e-6,
    0.3,
    -0.5,
    1.0,
    -1.0,
    1.0001,
    2.0,
    -7.0,
    89.0,
    1e9,
    -3e38,
    math.inf,
    -math.inf,
    math.nan,
]


def _assert_each_close(names, actual, expected, tolerance):
    for name, got, want in zip(names, actual, expected, strict=True):
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=1e-37, equal_nan=True, msg=lambda x, n=name: f"{n}: {x}"
        )


def test_unary_functions_are_accurate_for_any_float():
    names = [
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atanh",
        "cos",
        "cosh",
        "exp2",
        "expm1",
        "log10",
        "log1p",
        "log2",
        "rsqrt",
        "sin",
        "sinh",
        "tan",
        "trunc",
    ]
    any_bits = torch.randint(-(2**31), 2**31, (4000,)).int().view(torch.float32).to(DEVICE)
    x = torch.cat([tensor(SPECIAL), any_bits, normal(2000), torch.arange(200, device=DEVICE) * (math.pi / 2)])
    actual = strict(lambda x: [getattr(torch, name)(x) for name in names])(x)
    _assert_each_close(names, actual, [getattr(torch, name)(x.double()).float() for name in names], 1e-6)


def test_binary_functions_at_special_values():
    names = ["atan2", "copysign", "fmax", "fmin", "fmod", "hypot", "maximum", "remainder"]
    x, y = torch.cartesian_prod(tensor(SPECIAL), tensor(SPECIAL)).t().contiguous()
    actual = strict(lambda x, y: [getattr(torch, name)(x, y) for name in names])(x, y)
    _assert_each_close(names, actual, [getattr(torch, name)(x.double(), y.double()).float() for name in names], 1e-6)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.float32])
def test_quotients_and_remainders_below_zero(dtype):
    def function(x, y):
        shifted = torch.arange(len(x), device=x.device) - 11
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), shifted // 3, x[shifted % 5]

    check(function, integers(-40, 40, 30).to(dtype), tensor([7, -7, 1, -2, 3]).repeat(6).to(dtype), tolerance=0)


def test_integers_from_a_counter_keep_64_bits():
    check(lambda x: (torch.arange(len(x), device=x.device) * 3_000_000_019 + x) % 1_000_003, integers(0, 9, 40))


def test_type_promotion():
    def function(count, flag, half):
        return (
            count / 2,
            count + flag,
            flag * flag,
            count > 2.5,
            half * 1e-3,
            half + count,
            flag.sum(),
            ~flag,
            count.sqrt(),
        )

    check(function, integers(0, 9, 7).int(), integers(0, 2, 7).bool(), normal(7, dtype=torch.float16))


def test_a_written_cast_rounds():
    check(
        lambda x: (x - x.bfloat16().float(), x - x.half().float()),
        1 + torch.arange(600, device=DEVICE) / 4096,
        tolerance=0,
    )


def test_a_float_wraps_into_a_byte():
    check(lambda x: x.to(torch.uint8), tensor([-2.5, 3.9, 300.0]))


def test_long_half_products_add_up_in_float32():
    right = torch.ones(6000, 8, dtype=torch.float16, device=DEVICE)
    right[3001:] = -1
    assert (strict(torch.mm)(torch.full_like(right.t(), 3), right) == 6).all()


def test_variance_survives_a_large_mean():
    x = normal(5, 700) + 3000
    torch.testing.assert_close(strict(lambda x: x.var(1))(x), x.double().var(1).float(), rtol=1e-4, atol=0)


def test_nan_wins_and_the_first_of_equals():
    x = integers(0, 3, 5, 41).float()
    x[0, 40] = x[1, 3] = x[1, 17] = math.nan
    x[2] = -math.inf
    check(lambda x: (x.argmax(1), x.argmin(1), x.argmax(), x.amin(0), *x.sort(dim=1, stable=True)), x)


def test_empty_tensors():
    def function(nothing, x):
        return torch.cat([nothing, x], 1), x.sum(0), x.prod(0), x.mean(0), x.t() @ x, x.softmax(0)

    check(function, normal(0), normal(0, 3))


def test_shared_values_are_not_inlined_twice():
    def function(x):
        for _ in range(60):
            x = x * 0.9 + x.cos() * 0.1
        return x

    check(function, normal(10))


def test_views_and_their_gradients():
    def function(x):
        y = x.clone()
        y[1, 1::2] = x[0, :2] * 2
        pieces = x.flip(0, 2), x.repeat(2, 1, 1, 2), x.diagonal(1, 2, 1), x.unfold(2, 3, 2), *x.split([1, 4], 1)
        return y, functional.pad(x, (2, -1, 0, 1), value=3.0), x.roll(2, 1), x.tril(), *(piece * 2 for piece in pieces)

    check(function, normal(3, 5, 6, grad=True))


def test_repeated_indices_add_up():
    def function(table, rows, columns):
        updates = table[rows].detach()
        return (
            table[rows, columns - 4],
            table.index_add(0, rows, updates),
            table.index_put((rows,), updates * 2),
            table.gather(1, columns.view(5, 6)),
            functional.embedding(rows.view(2, 15), table, padding_idx=1),
        )

    check(function, normal(5, 4, grad=True), integers(0, 4, 30), integers(0, 4, 30))


def test_a_number_is_written_under_a_mask():
    def function(x):
        y = x * 2
        y[x[:, 0] > 0] = 3.0
        return y

    check(function, normal(6, 6, grad=True))


def test_indices_on_axes_that_lie_apart():
    check(
        lambda x, i, j: (x[i, :, j], x[:, i, j]),
        normal(4, 4, 4, 2, grad=True),
        integers(-4, 4, 3, 1),
        integers(0, 4, 5),
    )


def test_scatter_with_fewer_indices_than_elements():
    def function(x, index, values):
        largest = x.scatter_reduce(1, index, values, "amax", include_self=False)
        return x.scatter(1, index, values), x.scatter(1, index, 2.0), x.scatter_add(1, index, values), largest

    check(function, normal(4, 5), tensor([[4, 0], [1, 2], [3, 4]]), normal(4, 3))


def test_scans_and_top_values():
    check(lambda x: (x.cumsum(1), x.detach().cumprod(0), *x.topk(3), *x.max(0)), normal(4, 19, grad=True))


def test_cross_entropy_ignores_labels():
    def function(logits, labels):
        return functional.cross_entropy(logits, labels, label_smoothing=0.1)

    check(function, normal(5, 7, grad=True), tensor([3, -100, 0, 6, 3]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: functional.conv2d(x, w, b, stride=(2, 3), padding=(1, 0), dilation=(1, 2), groups=2),
        lambda x, w, b: functional.conv_transpose2d(x, w, b, stride=2, padding=1, output_padding=(1, 0), groups=2),
    ],
    ids=["forward", "transposed"],
)
def test_convolution_in_all_directions(function):
    x = normal(2, 4, 9, 10).contiguous(memory_format=torch.channels_last).requires_grad_()
    check(function, x, normal(4, 2, 3, 2, grad=True), normal(4, grad=True))


def test_pooling():
    def function(x):
        return (
            *functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            functional.max_pool2d(x[0], 2, 1, dilation=2),
            functional.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
            functional.avg_pool2d(x, 2, 3, divisor_override=3),
        )

    check(function, integers(0, 4, 2, 3, 8, 7).float().requires_grad_())


def test_normalizations():
    def function(x, scale):
        return functional.layer_norm(x, [6], scale), functional.group_norm(x, 2, scale), functional.rms_norm(x, [6])

    check(function, normal(3, 6, 6, grad=True), normal(6, grad=True))


def test_attention_gives_zeros_for_a_masked_row_and_keeps_its_strides():
    def function(q, k, v, keep):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(*heads, attn_mask=keep).transpose(1, 2).view(2, 8, 32)

    keep = integers(0, 2, 8, 16).bool()
    keep[2] = False
    check(function, *(normal(2, length, 2, 16, grad=True) for length in (8, 16, 16)), keep)


def test_adaptive_pooling_up_and_down():
    def function(x):
        return functional.adaptive_avg_pool2d(x, (3, 9)), *functional.adaptive_max_pool2d(x, (4, 2), True)

    check(function, integers(0, 5, 2, 2, 7, 6).float().requires_grad_())


def test_order_statistics_with_nan():
    def function(x):
        steps = x[2].sort().values
        found = torch.searchsorted(steps, x[2:]), torch.bucketize(x[2:], steps, right=True)
        return *x.cummax(1), *x.cummin(0), x.median(1).values, x.nanmedian(1).values, x.kthvalue(3).values, *found

    x = integers(0, 6, 4, 10).float()
    x[0, 4] = x[1, 0] = x[1, 7] = math.nan
    check(function, x)


def test_means_and_edges_that_gather_gradients():
    def function(x, index):
        mean = x.scatter_reduce(0, index, x * 2, "mean")
        return (
            mean,
            x.take(index),
            x.take(index[0, 0]),
            x.logcumsumexp(1),
            functional.pad(x[None], (2, 1, -1, 3), mode="replicate"),
        )

    check(function, normal(4, 5, grad=True), integers(0, 3, 4, 5))
