"""Flat memory, as kernels see it: a buffer plus an offset, never a pointer."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tilewright.dtypes import DType
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.interning import Interned
from tilewright.indexing.maps import Shape, symbols_of


class Space(enum.Enum):
    GLOBAL = "global"
    STAGED = "staged"  # belongs to one workgroup: shared memory, or a CPU thread's scratch


@dataclass(eq=False)
class Buffer(metaclass=Interned):
    name: str
    dtype: DType
    size: Index
    space: Space

    @property
    def shape(self) -> Shape:
        return (self.size,)

    def __repr__(self) -> str:
        return f"{self.name}: {self.space.value} {self.dtype}[{self.size}]"


@dataclass(frozen=True)
class TensorMap:
    """How a copy engine sees a global buffer. Axes run from the contiguous one outwards; units are elements.

    With `corners`, a copy takes `box[1]` consecutive pixels of `box[0]` channels each (im2col). The pixels are those
    from the lower corner to the far edge plus the upper corner, in `steps`, running on across rows and images.
    """

    buffer: Buffer
    start: Index
    extents: Shape
    strides: Shape
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle_bytes: int
    corners: tuple[Shape, Shape] | None = None

    @property
    def sizes(self) -> frozenset[Symbol]:
        lower, upper = self.corners or ((), ())
        return symbols_of((self.start, *self.extents, *self.strides, *lower, *upper))

    def __repr__(self) -> str:
        window = f", corners {list(self.corners[0])} {list(self.corners[1])}" if self.corners else ""
        geometry = f"extents {list(self.extents)}, strides {list(self.strides)}, box {list(self.box)}"
        return f"map({self.buffer.name} + {self.start}, {geometry}, steps {list(self.steps)}{window})"
