"""Which bytes Hopper's copy engine and matrix unit touch, and where the matrix unit's results land."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.buffers import TensorMap
from tilewright.dtypes import Array
from tilewright.indexing.expression import Index
from tilewright.simulator.memory import SimulationError

_DESCRIPTOR_SWIZZLES = {1: 128, 2: 64, 3: 32}
_DEPTH, _ELEMENT_BYTES = 16, 2


def swizzled(addresses: Array, width: int) -> Array:
    """Address bits 7 and up are XORed into bits 4 and up: three of them for 128 bytes, two for 64, one for 32."""
    return np.asarray(addresses ^ (addresses >> 7 & width // 16 - 1) << 4)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise SimulationError(problem)


def box_elements(tensor_map: TensorMap, value: Callable[[Index], int], operands: Sequence[int]) -> tuple[Array, Array]:
    """The offset of each element that a copy moves, in the order of staged memory, and whether it is in the tensor."""
    extents, strides = (list(map(value, indices)) for indices in (tensor_map.extents, tensor_map.strides))
    size, rank, start = tensor_map.buffer.dtype.bytes, len(extents), value(tensor_map.start)
    _require(rank <= 5 and strides[0] == 1 and max(tensor_map.steps) <= 8, f"{tensor_map} cannot be encoded")
    _require(
        all(x * size % 16 == 0 for x in (start, operands[0], tensor_map.box[0], *strides[1:])),
        f"{tensor_map} is not 16-byte aligned",
    )
    _require(
        tensor_map.box[0] * size <= tensor_map.swizzle_bytes, f"the rows of {tensor_map} are wider than its swizzle"
    )
    if tensor_map.corners:
        coordinates = _pixel_coordinates(tensor_map, value, extents, operands[:rank], operands[rank:])
    else:
        _require(max(tensor_map.box) <= 256, f"the box of {tensor_map} is too long")
        sides = (
            first + np.arange(0, length, step)
            for first, length, step in zip(operands, tensor_map.box, tensor_map.steps, strict=True)
        )
        coordinates = list(np.meshgrid(*reversed(list(sides)), indexing="ij", sparse=True))[::-1]
    offsets, inside = np.asarray(start), np.asarray(True)
    for coordinate, extent, stride in zip(coordinates, extents, strides, strict=True):
        offsets, inside = offsets + coordinate * stride, inside & (coordinate >= 0) & (coordinate < extent)
    return offsets.reshape(-1), inside.reshape(-1)


def _pixel_coordinates(
    tensor_map: TensorMap,
    value: Callable[[Index], int],
    extents: list[int],
    first: Sequence[int],
    offsets: Sequence[int],
) -> list[Array]:
    """Im2col: the base pixel walks the bounding box and wraps into the next image; each is read at the same offsets."""
    assert tensor_map.corners
    lower, upper = (list(map(value, corner)) for corner in tensor_map.corners)
    limit = 1 << {1: 16, 2: 8, 3: 5}[len(lower)]
    _require(
        all(-limit <= 2 * x < limit for x in lower + upper) and all(0 <= x < limit for x in offsets),
        f"{tensor_map} has too wide a window",
    )
    pixel, pixels = list(first[1:]), []
    for axis, low in enumerate(lower):
        _require(low <= pixel[axis] < extents[axis + 1] + upper[axis], "an im2col copy starts outside its bounding box")
    for _ in range(tensor_map.box[1]):
        pixels.append([at + offset for at, offset in zip(pixel, [*offsets, 0], strict=True)])
        for axis in range(len(pixel)):
            pixel[axis] += tensor_map.steps[axis + 1]
            if axis == len(lower) or pixel[axis] < extents[axis + 1] + upper[axis]:
                break
            pixel[axis] = lower[axis]
    return [first[0] + np.arange(tensor_map.box[0]), *np.array(pixels).T[:, :, None]]


def box_addresses(tensor_map: TensorMap, start: int, count: int) -> Array:
    _require(start % 128 == 0, "a bulk copy's staged address must be 128-byte aligned")
    rows, columns = np.divmod(np.arange(count), tensor_map.box[0])  # a narrow row still takes the swizzle's width
    offsets = rows * tensor_map.swizzle_bytes + columns * tensor_map.buffer.dtype.bytes
    return swizzled(start + offsets, tensor_map.swizzle_bytes)


def operand_addresses(descriptor: int, free: Array, transposed: bool) -> Array:
    """Of the rows or columns `free`, by 16 of depth."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = _DESCRIPTOR_SWIZZLES[descriptor >> 62]
    free, depth = free[:, None], np.arange(_DEPTH)
    if transposed:
        per_row = width // _ELEMENT_BYTES
        offsets = free // per_row * leading + free % per_row * _ELEMENT_BYTES + depth // 8 * stride + depth % 8 * width
    else:
        offsets = free // 8 * stride + free % 8 * width + depth * _ELEMENT_BYTES
    return swizzled(start + offsets, width)


def accumulator_elements(product: Array) -> Array:
    """From a warp's 16 rows of results to each lane's registers."""
    lane, register = np.arange(32)[:, None], np.arange(product.shape[1] // 2)
    return np.asarray(product[lane // 4 + 8 * (register // 2 % 2), 8 * (register // 4) + 2 * (lane % 4) + register % 2])


def left_operand(registers: Sequence[Array]) -> Array:
    """From each lane's four pairs to a warp's 16 rows by 16 of depth."""
    row, depth = np.arange(16)[:, None], np.arange(_DEPTH)
    return np.asarray(np.stack(registers)[depth // 8 * 2 + row // 8, row % 8 * 4 + depth % 8 // 2, depth % 2])
