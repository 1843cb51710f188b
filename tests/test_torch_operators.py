"""ATen operators and their gradients, against eager PyTorch."""

import math

import pytest
import torch
from torch.nn import functional
from torch_support import DEVICE, assert_close, backend, check, integers, normal, programs, strict, tensor  # noqa: F401

import tilewright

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


on_each_target = pytest.mark.usefixtures("_chosen_target")


@pytest.fixture
def _chosen_target(where, monkeypatch):
    for name, value in where.items():
        monkeypatch.setenv(f"TILEWRIGHT_{name.upper()}", value)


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
@on_each_target
def test_quotients_and_remainders_below_zero(dtype):
    def function(x, y):
        shifted = torch.arange(len(x), device=x.device) - 11
        return x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), shifted // 3, x[shifted % 5]

    check(function, integers(-40, 40, 30).to(dtype), tensor([7, -7, 1, -2, 3]).repeat(6).to(dtype), tolerance=0)


@on_each_target
def test_integers_from_a_counter_keep_64_bits():
    check(lambda x: (torch.arange(len(x), device=x.device) * 3_000_000_019 + x) % 1_000_003, integers(0, 9, 40))


@on_each_target
def test_a_ragged_product_reads_nothing_around_its_operands():
    def among_nan(rows, columns):
        return functional.pad(normal(rows, columns), (3, 1, 2, 2), value=math.nan)[2:-2, 3:-1]

    check(lambda x, y: (x @ y).tanh(), among_nan(21, 75), among_nan(75, 13))


@on_each_target
def test_a_size_that_turns_out_to_be_one_broadcasts():
    def function(x, y):
        return (x[1:] * y[2:]).sum(0)

    compiled = strict(function, dynamic=True)
    for rows in (6, 7), (2, 9), (5, 3):
        check(function, *(normal(n, 11) for n in rows), compiled=compiled)


@on_each_target
def test_updates_in_place_read_old_values_and_apply_once():
    def function(copy, x, rows):
        copy.copy_(x)
        x[rows] += 1
        x.mul_(x.roll(1, 0))
        return x.sum(0), copy, x

    arguments = normal(6, 9), normal(6, 9), integers(0, 5, 40)
    assert_close(strict(function)(*(x.clone() for x in arguments)), function(*arguments))


@on_each_target
def test_softmax_of_a_masked_row_is_nan():
    x = normal(3, 300)
    x[0] = x[1, :290] = -math.inf
    check(lambda x: (x.softmax(1), x.log_softmax(1)), x)


def test_shifts_and_powers_of_integers():
    x, y = torch.cartesian_prod(tensor([-128, -3, -1, 0, 1, 2, 127]), tensor([-2, -1, 0, 1, 7, 8, 63, 64])).t()
    check(lambda x, y: (x << y, x >> y, x**y, x.char() >> y.char(), x.byte() >> y.byte(), x.int() ** 11), x, y)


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


@on_each_target
def test_a_written_cast_rounds():
    check(
        lambda x: (x - x.bfloat16().float(), x - x.half().float()),
        1 + torch.arange(600, device=DEVICE) / 4096,
        tolerance=0,
    )


def test_a_float_wraps_into_a_byte():
    check(lambda x: x.to(torch.uint8), tensor([-2.5, 3.9, 300.0]))


@on_each_target
def test_long_half_products_add_up_in_float32():
    right = torch.ones(6000, 8, dtype=torch.float16, device=DEVICE)
    right[3001:] = -1
    assert (strict(torch.mm)(torch.full_like(right.t(), 3), right) == 6).all()


@on_each_target
def test_variance_survives_a_large_mean():
    x = normal(5, 700) + 3000
    variance, normalized = strict(lambda x: (x.var(1), functional.layer_norm(x, [700])))(x)
    torch.testing.assert_close(variance, x.double().var(1).float(), rtol=1e-4, atol=0)
    torch.testing.assert_close(normalized, functional.layer_norm(x.double(), [700]).float(), rtol=0, atol=1e-3)


@on_each_target
def test_nan_wins_and_the_first_of_equals():
    x = integers(0, 3, 5, 41).float()
    x[0, 40] = x[1, 3] = x[1, 17] = math.nan
    x[2] = -math.inf
    check(lambda x: (x.argmax(1), x.argmin(1), x.argmax(), x.amin(0), x.minimum(x[1]), *x.sort(dim=1, stable=True)), x)


@on_each_target
def test_empty_tensors():
    def function(nothing, x):
        return torch.cat([nothing, x], 1), x.sum(0), x.prod(0), x.mean(0), x.t() @ x, x.softmax(0)

    check(function, normal(0), normal(0, 3))


@on_each_target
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


@on_each_target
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


def test_views_of_storage_stay_in_one_program(programs):  # noqa: F811
    def function(x):
        y = (x * 2).as_strided((3, 2), (4, 1), 2) + 1
        return (y.view(torch.int32) >> 23) + 1

    check(function, normal(3, 5).t())
    assert len(programs) == 1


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


def test_a_few_top_values_of_long_rows():
    check(lambda x: (*x.topk(3), *x.topk(2, largest=False), *x.kthvalue(4)), normal(2, 301, grad=True))


def test_scans_and_top_values():
    check(lambda x: (x.cumsum(1), x.detach().cumprod(0), *x.topk(3), *x.max(0)), normal(4, 19, grad=True))


@on_each_target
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
@on_each_target
def test_convolution_in_all_directions(function):
    x = normal(2, 4, 9, 10).contiguous(memory_format=torch.channels_last).requires_grad_()
    check(function, x, normal(4, 2, 3, 2, grad=True), normal(4, grad=True))


@on_each_target
def test_pooling():
    def function(x):
        return (
            *functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            functional.max_pool2d(x[0], 2, 1, dilation=2),
            functional.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
            functional.avg_pool2d(x, 2, 3, divisor_override=3),
        )

    check(function, integers(0, 4, 2, 3, 8, 7).float().requires_grad_())


@on_each_target
def test_normalizations():
    def function(x, scale):
        stored = scale.detach(), scale.detach().exp()
        return (
            functional.layer_norm(x, [6], scale, scale),
            functional.group_norm(x, 2, scale),
            functional.rms_norm(x, [6]),
            functional.batch_norm(x, None, None, scale, scale, training=True),
            functional.batch_norm(x, *stored, scale),
        )

    check(function, normal(3, 6, 6, grad=True), normal(6, grad=True))


@on_each_target
def test_attention_gives_zeros_for_a_masked_row_and_keeps_its_strides():
    def function(q, k, v, keep):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(*heads, attn_mask=keep).transpose(1, 2).view(2, 8, 32)

    keep = integers(0, 2, 8, 140).bool()
    keep[2] = keep[5, :130] = False
    check(function, *(normal(2, length, 2, 16, grad=True) for length in (8, 140, 140)), keep)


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


def _saved_types(function, x, *others):
    """Of what a training step keeps that is not much smaller than its input."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda value: saved.append(value) or value, lambda value: value):
        check(function, x, *others, tolerance=1e-2)
    ours = saved[: len(strict(function)(x, *others).grad_fn.saved_tensors)]
    return [value.dtype for value in ours if value.numel() > x.numel() / 8]


def test_sums_over_labels_that_may_match_nothing():
    def function(x, labels):
        is_label = torch.arange(7, device=DEVICE) == labels[:, None]
        return [
            torch.where(is_label, y, 0).sum(1) for y in (x.flip(1) - x[:, :1], x[:, 1:2], functional.pad(x, (2, -2)))
        ]

    check(function, normal(5, 7, grad=True), tensor([6, -1, 0, 7, 1]))


def test_cross_entropy_saves_only_its_narrow_logits():
    logits, labels = normal(9, 50, grad=True, dtype=torch.bfloat16), integers(0, 50, 9)
    assert _saved_types(lambda x, y: functional.cross_entropy(x.float(), y), logits, labels) == [torch.bfloat16]


@pytest.mark.parametrize(("width", "dtype"), [(126, torch.uint8), (127, torch.int16)])
def test_a_pool_saves_few_bits_of_each_place(width, dtype):
    assert _saved_types(lambda x: functional.max_pool2d(x, 3, 2, 1), normal(1, 2, 8, width, grad=True)) == [dtype]


def test_a_pool_s_gradient_outside_a_kernel():
    x, window = normal(2, 40, 30, grad=True), ([3, 2], [2, 2], [1, 0], [2, 1], True)
    pooled, places = functional.max_pool2d(x, *window, return_indices=True)
    gradient = torch.ops.tilewright.max_pool_backward(pooled.detach(), places.byte(), x.shape, *window)
    assert_close(gradient, torch.autograd.grad(pooled, x, pooled))


@pytest.mark.parametrize(
    ("mode", "padding", "space"),
    [("bilinear", "zeros", (3, 4, 5)), ("nearest", "border", (4, 5)), ("bicubic", "reflection", (4, 1))],
)
def test_grid_sample(mode, padding, space):
    def function(x, grid):
        return functional.grid_sample(x, grid, mode, padding, align_corners=padding == "border")

    check(function, normal(2, 3, *space, grad=True), normal(2, *[3] * len(space), len(space), grad=True))


@pytest.mark.parametrize("rank", [2, 3])
def test_fractional_pooling(rank):
    def function(x, samples):
        return getattr(torch.ops.aten, f"fractional_max_pool{rank}d")(x, [2, 3, 2][:rank], [4, 3, 1][:rank], samples)

    check(function, normal(2, 3, *[9, 11, 4][:rank], grad=True), normal(2, 3, rank).sigmoid())


def test_antialiased_resizing():
    def function(x):
        return [functional.interpolate(x, (4, 9), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]

    check(function, normal(2, 2, 11, 6, grad=True))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_that_are_empty_or_padded(mode):
    def function(table, indices, offsets):
        weights = table[0] if mode == "sum" else None
        return functional.embedding_bag(indices, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=1)

    check(function, normal(5, 7, grad=True), tensor([4, 0, 4, 1, 1, 2, 3]), tensor([0, 3, 3, 4, 7]))


def test_ops_that_count():
    def function(x, values):
        whole = (x.detach() * 2).round()
        counted = whole.mode(1), whole.histc(4, -2, 2), whole.nonzero_static(size=31)
        return x.masked_scatter(x > 0, values), x.index_put((x[:, 0] > 0,), x[0].detach(), accumulate=True), counted

    x, values = normal(5, 6), normal(30, grad=True)
    check(function, x, values)


def test_distances_between_rows_that_may_be_equal():
    def function(x):
        return torch.cdist(x, x[1:], 1.5), torch.cdist(x, x * 2, math.inf), functional.pdist(x)

    check(function, normal(5, 3, grad=True))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: functional.cross_entropy(x, i + 3), "label is out of range"),
        (lambda x, i: x.masked_scatter(x < 9, x[0]), "source is too short"),
        (lambda x, i: functional.embedding_bag(i, x, i + 1), "offsets must ascend"),
        (lambda x, i: torch.multinomial(-x.abs(), 1), "weights must be finite"),
    ],
)
def test_bad_values_are_errors(function, message):
    compiled, arguments = strict(function), (normal(3, 4), tensor([0, 1, 2]))
    with pytest.raises(tilewright.Error, match=message):
        for _ in range(2):  # a GPU reports at the next call
            compiled(*arguments).cpu()
