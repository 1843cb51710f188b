"""Sliding windows, and pooling over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.arithmetic import identity_of
from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.hints import is_for_cpu
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops.elementwise import cast, is_nan, require_floats, widen
from tilewright.graph.ops.reductions import reduce_over
from tilewright.graph.ops.views import At, read_padded
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, ceil_divide, maximum, minimum, product, total
from tilewright.indexing.maps import Bound, Shape, linearize


@dataclass(frozen=True)
class Window:
    """How a filter slides along one spatial axis."""

    taps: Index
    stride: int = 1
    dilation: int = 1
    before: Index = ZERO
    after: Index = ZERO
    round_up: bool = False  # keep a last window that hangs over the end

    def __post_init__(self) -> None:
        if self.stride < 1 or self.dilation < 1 or self.taps.is_below(1):
            raise Error(f"filter size {self.taps}, stride {self.stride} and dilation {self.dilation} must be positive")

    @property
    def span(self) -> Index:
        return (self.taps - 1) * self.dilation + 1

    def count(self, length: Index) -> Index:
        room = length + self.before + self.after - self.span
        slack = self.stride - 1 if self.round_up else 0
        assume_nonnegative(room + slack, f"a window of {self.span} does not fit in a padded size of {room + self.span}")
        count = (room + slack) // self.stride + 1
        return minimum(count, ceil_divide(length + self.before, self.stride)) if self.round_up else count

    def position(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation - self.before

    def padded_to_keep_size(self, length: Index, extra_goes_after: bool) -> "Window":
        padding = maximum((ceil_divide(length, self.stride) - 1) * self.stride + self.span - length, 0)
        before = padding // 2 if extra_goes_after else padding - padding // 2
        return Window(self.taps, self.stride, self.dilation, before, padding - before)


def output_sizes(x: Tensor, windows: Sequence[Window]) -> list[Index]:
    if x.rank != len(windows) + 2:
        raise Error(
            f"a filter with {len(windows)} spatial axes needs an input of rank {len(windows) + 2}, not {x.rank}"
        )
    return [window.count(length) for window, length in zip(windows, x.shape[2:], strict=True)]


def slide(x: Tensor, windows: Sequence[Window], outputs: At, taps: At) -> tuple[list[Index], list[Bound]]:
    pixel = [window.position(output, tap) for window, output, tap in zip(windows, outputs, taps, strict=True)]
    return pixel, [Bound(position, length) for position, length in zip(pixel, x.shape[2:], strict=True)]


def _pool(combiner: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    counts, taps = output_sizes(x, windows), [window.taps for window in windows]
    overlap = all((window.taps - 2 * window.stride).is_nonnegative for window in windows)
    if is_for_cpu.get() and overlap and (2 * total(taps)).is_below(product(taps)):  # so an axis at a time is less work
        for axis, window in enumerate(windows):
            x = _pool(combiner, x, [window if n == axis else Window(ONE) for n in range(len(windows))])
        return x
    loops = new_loops(taps)
    fill = scalar.literal(identity_of(combiner, x.dtype), x.dtype)

    def element(at: At) -> Scalar:
        pixel, bounds = slide(x, windows, at[2:], positions(loops))
        return reduce_over(combiner, loops, widen(read_padded(x, [*at[:2], *pixel], bounds, fill)))

    return compute([*x.shape[:2], *counts], element)


def max_pool(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return cast(_pool("maximum", x, windows), x.dtype)


def place_of_maximum(
    loops: tuple[Symbol, ...], value: Scalar, pixel: Sequence[Index], space: Shape, inside: Scalar, largest: Scalar
) -> Scalar:
    """In the flattened image, of a window's last NaN, or else of its first maximum."""
    dtype = DType.INT32 if product(space).is_below(2**31) else DType.INT64
    lowest, number = identity_of("maximum", dtype), scalar.cast(scalar.index_value(linearize(pixel, space)), dtype)
    rank = select(is_nan(value), number, select(value.equals(largest), -number, lowest))
    return scalar.cast(apply("abs", reduce_over("maximum", loops, select(inside, rank, lowest))), DType.INT64)


def max_pool_positions(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Where in its flattened image each window's maximum lies."""
    maxima, loops = _pool("maximum", x, windows), new_loops(window.taps for window in windows)

    def key(at: At) -> Scalar:
        pixel, bounds = slide(x, windows, at[2:], positions(loops))
        value = widen(x.read([*at[:2], *pixel], bounds))
        return place_of_maximum(loops, value, pixel, x.shape[2:], scalar.within(bounds), maxima.read(at))

    return compute(maxima.shape, key)


def _spread(
    gradient: Tensor,
    windows: Sequence[Window],
    space: Sequence[Index],
    belongs: Callable[[At, At, list[Bound]], Scalar] = lambda *_: scalar.TRUE,
) -> Tensor:
    """For each pixel, the sum over the windows that have a tap on it and whose gradient `belongs` to it."""
    loops = new_loops(ceil_divide(window.span, window.stride) for window in windows)

    def element(at: At) -> Scalar:
        steps = zip(windows, at[2:], positions(loops), strict=True)
        outputs = [(pixel + window.before) // window.stride - back for window, pixel, back in steps]
        source, bounds = (*at[:2], *outputs), list(map(Bound, outputs, gradient.shape[2:]))
        for window, pixel, output in zip(windows, at[2:], outputs, strict=True):
            distance = pixel - window.position(output, ZERO)
            bounds += Bound(distance, window.span), Bound(distance % window.dilation, ONE)
        return reduce_over("add", loops, select(belongs(at, source, bounds), widen(gradient.read(source, bounds)), 0))

    return compute([*gradient.shape[:2], *space], element)


def max_pool_gradient(gradient: Tensor, places: Tensor, windows: Sequence[Window], space: Sequence[Index]) -> Tensor:
    """`places` is what `max_pool_positions` gave, or enough of its low bits to tell the taps of a window apart."""

    def won(at: At, source: At, bounds: list[Bound]) -> Scalar:
        return places.read(source, bounds).equals(
            scalar.cast(scalar.index_value(linearize(at[2:], space)), places.dtype)
        )

    return cast(_spread(gradient, windows, space, won), gradient.dtype)


def _averaged(
    totals: Tensor, windows: Sequence[Window], space: Sequence[Index], count_padding: bool, divisor: int | None
) -> Callable[[At], Scalar]:
    def taps_inside(window: Window, output: Index, length: Index) -> Index:
        low, high = (-window.before, length + window.after) if count_padding else (ZERO, length)
        start = window.position(output, ZERO)
        first, end = (ceil_divide(edge - start, window.dilation) for edge in (low, high))
        return minimum(end, window.taps) - maximum(first, 0)

    def element(at: At) -> Scalar:
        count = product([divisor] if divisor else map(taps_inside, windows, at[2:], space))
        return widen(totals.read(at)) / scalar.cast(scalar.index_value(count), totals.dtype.computed)

    return element


def average_pool(x: Tensor, windows: Sequence[Window], count_padding: bool, divisor: int | None = None) -> Tensor:
    require_floats(x)
    totals = _pool("add", x, windows)
    average = _averaged(totals, windows, x.shape[2:], count_padding, divisor)
    return compute(totals.shape, lambda at: scalar.cast(average(at), x.dtype))


def average_pool_gradient(
    gradient: Tensor, windows: Sequence[Window], space: Sequence[Index], count_padding: bool, divisor: int | None
) -> Tensor:
    shares = compute(gradient.shape, _averaged(gradient, windows, space, count_padding, divisor))
    return cast(_spread(shares, windows, space), gradient.dtype)
