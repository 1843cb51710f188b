"""The one value that drives all tiling."""

import dataclasses
import json
import numbers
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from tilewright.errors import Error

Pair = tuple[int, int]


@dataclass(frozen=True)
class LoweringConfig:
    """Tile sizes in elements, as (rows, columns).

    For a contraction those are its free axes. For any other dispatch, the rows are independent of each other and the
    columns are what each row reduces over. A GPU runs the subgroups of a workgroup side by side, a CPU in turn.
    """

    workgroup: Pair
    reduction: int  # the step of the sequential reduction loop; with a CPU's dot instruction, in words
    subgroup: Pair  # with a matrix instruction, the tile of the team of subgroups that issues it
    thread: Pair  # the vector that a lane holds in one register
    padding: tuple[int, int, int] = (1, 1, 1)  # what the innermost row, column and depth loops are rounded up to
    patch: Pair | None = None  # a convolution's pixels are tiled in such rectangles, staged once for all taps
    jam: Pair = (1, 1)  # results and taps along a window that a lane takes at once, where there is no contraction
    jam_height: int = 1  # such runs of results that it takes, one below the other
    shuffles: tuple[Pair, Pair] | None = None  # each operand's xor_shuffle<row_width, access_width>, or the best
    stages: int = 1  # slots in the ring of operand tiles; in a sweep, the steps whose loads are in flight together
    halo_stages: int = 0  # slots for a patch of results' pixels, which stays while each tap's weights pass by
    epilogue_stages: int = 0  # slots for tiles that the epilogue reads; with none, it reads global memory
    vector_stages: int = 0  # likewise for what it reads one element of for each column, such as a bias
    store_stages: int = 0  # slots of each subgroup for results on their way out; with none, lanes store directly
    occupancy: int = 1  # workgroups that share a unit, so that one's epilogue overlaps another's products
    cluster: int = 1  # workgroups, adjacent along the rows, that share their right operand
    splits: int = 1  # workgroups that share one reduction
    head: int = 0  # cuts the outermost rows here, into whole waves and a rest that is split; each is configured anew

    @staticmethod
    def of(fields: Mapping[str, object]) -> "LoweringConfig":
        """From what a user wrote, with lists for tuples."""
        known = {field.name: field for field in dataclasses.fields(LoweringConfig)}
        if unknown := [name for name in fields if name not in known]:
            raise Error(f"a config has no field {unknown[0]!r}; its fields are {', '.join(known)}")
        if missing := [name for name, x in known.items() if x.default is dataclasses.MISSING and name not in fields]:
            raise Error(f"the config lacks {', '.join(missing)}")
        return LoweringConfig(**{name: whole_numbers(name, value, known[name].type) for name, value in fields.items()})

    def fields_unlike(self, other: "LoweringConfig | None" = None) -> dict[str, Any]:
        """Without another config, all those that do not have their default."""
        others = vars(other) if other else {field.name: field.default for field in dataclasses.fields(self)}
        return {name: value for name, value in vars(self).items() if value != others[name]}

    @property
    def grid(self) -> Pair:
        """How many subgroup tiles make a workgroup's."""
        return self.workgroup[0] // self.subgroup[0], self.workgroup[1] // self.subgroup[1]

    @property
    def lanes(self) -> Pair:
        return self.subgroup[0] // self.thread[0], self.subgroup[1] // self.thread[1]

    def tiling_problem(self) -> str | None:
        if (
            min(
                *self.workgroup,
                *self.subgroup,
                *self.thread,
                *self.padding,
                *self.jam,
                self.reduction,
                self.stages,
                self.occupancy,
                self.cluster,
                self.splits,
            )
            < 1
        ):
            return "every size and count must be at least 1"
        for outer, inner in (self.workgroup, self.subgroup), (self.subgroup, self.thread):
            if outer[0] % inner[0] or outer[1] % inner[1]:
                return f"a tile of {outer} cannot be cut into tiles of {inner}"
        return None


def whole_numbers(name: str, value: object, annotation: Any) -> Any:
    """`value` as the integer or the nested tuples that `annotation` describes."""
    if isinstance(annotation, types.UnionType):
        return None if value is None else whole_numbers(name, value, get_args(annotation)[0])
    if parts := get_args(annotation):
        if not isinstance(value, list | tuple) or len(value) != len(parts):
            raise Error(f"{name} has {value!r} where it takes a list of {len(parts)}")
        return tuple(whole_numbers(name, *pair) for pair in zip(value, parts, strict=True))
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise Error(f"{name} has {value!r} where it takes a whole number, 0 or more")
    return int(value)


def format_fields(fields: Mapping[str, Any], separator: str = ", ") -> str:
    """As a tuning file has them."""
    texts = (
        f"no {name}" if x is None else f"{name} = {json.dumps(x, ensure_ascii=False)}" for name, x in fields.items()
    )
    return separator.join(texts)
