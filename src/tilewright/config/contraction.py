"""What a config means for a contraction: how each tile is staged and copied, and whether it all fits."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from functools import cached_property

from tilewright.buffers import TensorMap
from tilewright.config.copies import BulkCopy, Halo, Side, plan_copy
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.dispatch.ir import Contraction, Dispatch, buffer_of
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Load, Scalar
from tilewright.indexing.expression import ONE, ZERO, ceil_divide, variable
from tilewright.indexing.layout import Layout, PanelLayout, Swizzle
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import IndexMap, trip_count
from tilewright.targets import Target

PRODUCER_SUBGROUPS = 4
STAGING_ALIGNMENT = 1024  # the period of the widest swizzle
BARRIER_BYTES = 1024
_LINE_BYTES, _ACCESS_BYTES = 128, 16  # all banks once, and one lane's widest access
_DEPTH_BYTES = 32  # of one matrix instruction
_PAGE_BYTES = 4096  # hardware prefetchers do not follow longer strides
_FMA_LANES = 4, 8
_WORKING_REGISTERS = 40  # the least beside the accumulators, for addresses and the epilogue
_INSTRUCTION_REGISTERS = 26  # what the assembler wants beside one instruction's accumulators, before any sharing
_COMFORT_REGISTERS = 24
_MOST_REGISTERS = 248


@dataclass(frozen=True)
class Staged:
    """A tile of `value` over two runs, on its way through staged memory."""

    value: Scalar
    runs: tuple[Run, Run]
    minor_axis: int
    layout: PanelLayout
    copy: BulkCopy | None  # None if lanes must copy it
    needs_zeros: bool = False  # past the end of the minor run

    @property
    def halo(self) -> Halo | None:
        return self.copy.halo if self.copy else None

    @cached_property
    def panel_maps(self) -> list[tuple[int, TensorMap]]:
        """Where each panel starts, and a map whose box takes only the part of it that is used.

        A row that runs past the end of its axis takes the engine several times as long as one that does not.
        """
        assert self.copy
        layout, run, tensor_map = self.layout, self.copy.minor, self.copy.tensor_map
        grain, inner = _ACCESS_BYTES // self.value.dtype.bytes, run.inner_extent.constant
        tile = variable("tile", ceil_divide(run.extent, layout.minor))
        maps = []
        for start in range(0, layout.minor, layout.panel_width):
            width = min(layout.panel_width, layout.minor - start)
            first = run.values(tile % tile.extent * layout.minor + start)[run.loops[-1]].constant
            if inner and first is not None and not self.needs_zeros:
                width = min(width, -(-(inner - first) // grain) * grain)
            if width > 0:
                maps.append((start, dataclasses.replace(tensor_map, box=(width, *tensor_map.box[1:]))))
        return maps

    @property
    def bytes(self) -> int:
        return -(-self.layout.size * self.value.dtype.bytes // STAGING_ALIGNMENT) * STAGING_ALIGNMENT


@functools.lru_cache(maxsize=256)
def smallest_stride(value: Scalar, loops: Loops) -> float:
    """How far apart neighbouring iterations of the innermost loop read."""
    strides = (
        load.map.indices[0].stride(loops[-1]) for load in scalar.loads(value) if loops and loops[-1] in load.symbols
    )
    return min((abs(stride.offset) for stride in strides if stride and stride.constant is not None), default=math.inf)


@dataclass(frozen=True)
class ContractionSchedule:
    dispatch: Dispatch
    target: Target
    config: LoweringConfig

    @property
    def contraction(self) -> Contraction:
        assert self.dispatch.contraction
        return self.dispatch.contraction

    @cached_property
    def runs(self) -> tuple[Run, Run, Run]:
        """Rows, columns and depth."""
        contraction, padding, patch = self.contraction, self.config.padding, self.config.patch
        rows, columns = Run(contraction.rows, padding[0]), Run(contraction.columns, padding[1])
        # Taking all taps of a block of channels in a row finds the image in cache.
        depth = Run(contraction.depth, padding[2], blocked=padding[2] > 1 and not contraction.sums_over_pixels)
        if patch and contraction.sums_over_pixels:
            return rows, Run(columns.loops, padding[1], blocked=True), Run(depth.loops, patch=patch, strip=patch[1])
        if patch:  # the matrix instruction reads rows in evenly spaced groups of eight
            return Run(rows.loops, patch=patch, strip=8 if patch[0] % 8 == 0 else patch[1]), columns, depth
        return rows, columns, depth

    @property
    def taps_per_halo(self) -> int:
        """How many steps of the depth one tile of the left operand serves."""
        halo = self.operands[0].halo
        return trip_count(halo.taps).offset if halo else 1

    @property
    def uses_matrix(self) -> bool:
        return self.target.matrix_for(self.contraction.left.dtype) is not None

    @cached_property
    def accumulator(self) -> Layout:
        config = self.config
        if self.uses_matrix and self.target.matrix:
            return self.target.matrix.accumulator_layout(config.grid, config.subgroup)
        if self.target.is_cpu:
            return Layout.blocked(config.subgroup, (1, 1), (1, 1), config.thread)
        return Layout.blocked(config.workgroup, config.grid, _FMA_LANES, config.thread)

    @property
    def consumer_subgroups(self) -> int:
        return math.prod(self.config.grid) * (
            self.target.matrix.subgroups if self.target.matrix and self.uses_matrix else 1
        )

    @cached_property
    def operands(self) -> tuple[Staged, Staged]:
        """The left and right tiles, each with its free run first and the depth second."""
        return self._operand(0, self.contraction.left), self._operand(1, self.contraction.right)

    def _operand(self, axis: int, value: Scalar) -> Staged:
        runs, tile = (self.runs[axis], self.runs[2]), (self.config.workgroup[axis], self.config.reduction)
        minor = 0 if smallest_stride(value, runs[0].loops) < smallest_stride(value, runs[1].loops) else 1
        if self.target.is_cpu:
            value = scalar.cast(value, DType.FLOAT32)
            if axis == 1:
                return Staged(value, runs, 0, PanelLayout(tile[1], tile[0], self.config.subgroup[1]), None)
            return Staged(value, runs, minor, PanelLayout(tile[1 - minor], tile[minor], tile[minor]), None)
        widths = (_LINE_BYTES, _LINE_BYTES // 2, _LINE_BYTES // 4)
        if minor == 1:  # the narrowest that holds a step
            panel_bytes = min((width for width in widths if width >= tile[1] * value.dtype.bytes), default=_LINE_BYTES)
        else:  # the widest that stays within the innermost loop
            inner = runs[0].shape[-1] if len(runs[0].loops) > 1 else ZERO
            fitting = (width for width in widths if inner.alignment * value.dtype.bytes % width == 0)
            panel_bytes = (
                _LINE_BYTES
                if inner.alignment % tile[0] == 0 and self.config.grid[axis] == 1
                else next(fitting, _LINE_BYTES)
            )
        shares = self.config.cluster if axis == 1 else 1
        return self._staged(value, runs, tile, minor, panel_bytes, shares, has_depth=True)

    def _staged(
        self,
        value: Scalar,
        runs: tuple[Run, Run],
        tile: Pair,
        minor: int,
        panel_bytes: int,
        shares: int = 1,
        has_depth: bool = False,
    ) -> Staged:
        size = value.dtype.bytes
        swizzle = Swizzle(panel_bytes // size, _ACCESS_BYTES // size, _LINE_BYTES // size)
        layout = PanelLayout(tile[1 - minor], tile[minor], swizzle.row_width, swizzle)
        copy = None
        if isinstance(value, Load) and not value.lookups and self.target.copy_engine:
            rows = layout.major // shares
            if (
                has_depth and minor == 1 and shares == 1 and not runs[0].patch
            ):  # what lies past the last row reaches no result
                rows = min(rows, runs[0].extent.constant or rows)
            major_side = Side(runs[1 - minor], rows, layout.major, has_depth and minor == 0)
            minor_side = Side(runs[minor], layout.panel_width, layout.minor, has_depth and minor == 1)
            copy = plan_copy(self.target.copy_engine, buffer_of(value), value.map, major_side, minor_side)
        if copy and has_depth and minor == 0:
            copy = copy.reaching_into_padding(_ACCESS_BYTES // size)
        if copy and copy.halo:  # taps are shifts along the rows, so they take no room across them
            width = runs[minor].multiple if copy.halo.taps else layout.minor
            layout = PanelLayout(copy.halo.rows, width, layout.panel_width, swizzle)
        return Staged(value, runs, minor, layout, copy, needs_zeros=has_depth and minor == 1)

    def _result_tile(self, load: Load, tile: Pair) -> Staged | None:
        """A tile over the rows and columns, if its rows can be cut into panels."""
        engine = self.target.copy_engine
        if not engine or load.dtype.bytes not in (2, 4) or not self.contraction.rows:
            return None
        widths = (width for width in engine.panel_bytes if self.config.subgroup[1] * load.dtype.bytes % width == 0)
        if (panel_bytes := next(widths, None)) is None:
            return None
        return self._staged(load, self.runs[:2], tile, 1, panel_bytes)

    @cached_property
    def epilogue_tiles(self) -> tuple[Staged, ...]:
        """What the epilogue reads a different element of for each result, such as a residual."""
        if not self.config.epilogue_stages:
            return ()
        depth = set(self.contraction.depth)
        loads = (load for load in scalar.loads(*self.dispatch.values) if depth.isdisjoint(load.symbols))
        tiles = (self._result_tile(load, self.config.workgroup) for load in loads)
        return tuple(tile for tile in tiles if tile and tile.copy)

    @cached_property
    def result_piece(self) -> Staged | None:
        """The rows of one subgroup by one panel: what a subgroup sends out at a time."""
        if not self.config.store_stages or not self.target.matrix or len(self.dispatch.results) != 1:
            return None
        (result,) = self.dispatch.results
        rows = self.target.matrix.rows // self.target.matrix.subgroups
        tile = self._result_tile(Load(result.buffer, IndexMap((result.offset,)), ()), (rows, self.config.subgroup[1]))
        if tile is None:
            return None
        piece = PanelLayout(rows, tile.layout.panel_width, tile.layout.panel_width, tile.layout.swizzle)
        return Staged(
            tile.value, tile.runs, 1, piece, None if tile.copy and tile.copy.tensor_map.corners else tile.copy
        )

    @property
    def stage_bytes(self) -> int:
        return sum(operand.bytes for operand in self.operands[bool(self.config.halo_stages) :])

    @property
    def staging_bytes(self) -> int:
        config = self.config
        if self.target.is_cpu:
            return math.prod(config.workgroup) * DType.FLOAT32.bytes + sum(
                x.bytes for x in self.operands if not self.is_read_in_place(x)
            )
        results = self.result_piece.bytes * config.store_stages * self.consumer_subgroups if self.result_piece else 0
        epilogue = sum(tile.bytes for tile in self.epilogue_tiles) * config.epilogue_stages
        return (
            self.stage_bytes * config.stages
            + self.operands[0].bytes * config.halo_stages
            + epilogue
            + results
            + BARRIER_BYTES
        )

    def is_read_in_place(self, operand: Staged) -> bool:
        """A CPU reads an operand where it lies if the register tile's accesses would be contiguous and unmasked."""
        load = scalar.without_casts(operand.value)
        if not self.target.is_cpu or not isinstance(load, Load) or load.lookups or load.map.bounds:
            return False
        free, depth = operand.runs
        if operand is self.operands[0]:
            return len(depth.loops) == 1 and load.map.indices[0].stride(depth.loops[0]) is ONE
        width = self.config.subgroup[1]
        panel, within, step = (
            variable("panel", ceil_divide(free.extent, width)),
            variable("within", width),
            variable("step", depth.extent),
        )
        offset = load.map.indices[0].substitute(free.values(panel * width + within) | depth.values(step))
        stride = offset.stride(step)
        is_dense = (
            stride is not None and stride.constant is not None and stride.constant * load.dtype.bytes < _PAGE_BYTES
        )
        return is_dense and offset.stride(within) is ONE and offset.is_within(buffer_of(load).size)

    @property
    def has_lane_copies(self) -> bool:
        return any(operand.copy is None for operand in self.operands)

    @property
    def staging_limit(self) -> int:
        reserved = 0 if self.target.is_cpu else STAGING_ALIGNMENT  # by the driver, for each workgroup
        return (self.target.staging_bytes + reserved) // self.config.occupancy - reserved

    @cached_property
    def _working_registers(self) -> int:
        """What the epilogue reads from global memory needs registers for its values, addresses and masks."""
        depth, staged = set(self.contraction.depth), {tile.value for tile in self.epilogue_tiles}
        reads = [
            load
            for load in scalar.loads(*self.dispatch.values)
            if depth.isdisjoint(load.symbols) and load not in staged
        ]
        return _WORKING_REGISTERS + sum(32 if load.symbols >= set(self.dispatch.loops) else 4 for load in reads)

    @property
    def consumer_registers(self) -> int:
        return (
            math.prod(self.config.workgroup) // (self.consumer_subgroups * self.target.lanes) + self._working_registers
        )

    @property
    def registers_at_launch(self) -> int:
        threads = (self.consumer_subgroups + PRODUCER_SUBGROUPS) * self.target.lanes * self.config.occupancy
        return min(_MOST_REGISTERS, self.target.registers // threads // 8 * 8)

    @property
    def register_budgets(self) -> Pair:
        """Registers for each lane of the producer and of the consumers, who if need be get what it can spare."""
        consumers, producers = (count * self.target.lanes for count in (self.consumer_subgroups, PRODUCER_SUBGROUPS))
        each = self.registers_at_launch
        if self.consumer_registers + _COMFORT_REGISTERS <= each:
            return each, each
        producer = min(each, 104 if self.has_lane_copies else 40 if each > 128 else 32)
        spare = (each * (consumers + producers) - producer * producers) // consumers // 8 * 8
        return producer, min(_MOST_REGISTERS, spare)

    def problem(self) -> str | None:
        """Why the config cannot be used, with the arithmetic."""
        if problem := self.config.tiling_problem():
            return problem
        if problem := self._cpu_problem() if self.target.is_cpu else self._gpu_problem():
            return problem
        if self.staging_bytes > self.staging_limit:
            return f"it stages {self.staging_bytes} bytes, and {self.target.name} has {self.staging_limit}"
        return None

    def _cpu_problem(self) -> str | None:
        config = self.config
        if config.thread != (1, self.target.float_vector):
            return f"the thread tile must be one vector, (1, {self.target.float_vector})"
        if (config.stages, config.occupancy, config.cluster, *config.padding) != (1,) * 6 or config.patch:
            return "a CPU has one stage, and no clusters, padding or patches"
        if (needed := math.prod(config.lanes) + config.lanes[1] + 1) > self.target.registers:
            return f"a subgroup tile of {config.subgroup} needs {needed} vector registers, of {self.target.registers}"
        return None

    def _gpu_problem(self) -> str | None:
        config, matrix = self.config, self.target.matrix
        depth_bytes = config.reduction * self.contraction.left.dtype.bytes
        if depth_bytes % _DEPTH_BYTES:
            return f"a reduction step of {depth_bytes} bytes must be a multiple of {_DEPTH_BYTES}"
        if self.consumer_subgroups % PRODUCER_SUBGROUPS or self.consumer_subgroups > 3 * PRODUCER_SUBGROUPS:
            return f"there are {self.consumer_subgroups} consumer subgroups; use 4, 8 or 12"
        if matrix and self.uses_matrix:
            if config.subgroup[0] % matrix.rows or config.subgroup[1] % 16 or config.subgroup[1] > matrix.most_columns:
                return f"{matrix.name} takes rows in {matrix.rows}s, and up to {matrix.most_columns} columns in 16s"
            if (needed := config.subgroup[1] // 2 + _INSTRUCTION_REGISTERS) > self.registers_at_launch:
                return f"one {matrix.name} needs {needed} registers, and the launch has {self.registers_at_launch}"
            right = self.operands[1]
            if (
                right.minor_axis == 0
                and (config.grid[1] > 1 or right.halo)
                and config.subgroup[1] % right.layout.panel_width
            ):
                return f"teams must start on a panel of {right.layout.panel_width} columns"
        elif (
            config.lanes[0] % _FMA_LANES[0]
            or config.lanes[1] % _FMA_LANES[1]
            or config.store_stages
            or config.epilogue_stages
        ):
            return f"without a matrix instruction, lanes form a grid of {_FMA_LANES} and store directly"
        if self.consumer_registers > self.register_budgets[1]:
            accumulators = self.consumer_registers - self._working_registers
            return (
                f"{accumulators} accumulators + {self._working_registers} exceed {self.register_budgets[1]} registers"
            )
        if config.stages < 2:
            return "a slot is released only once the next is in use, so there must be at least 2 stages"
        right = self.operands[1]
        if config.cluster > 1 and (
            config.cluster != 2 or self.has_lane_copies or right.layout.major % (8 * config.cluster)
        ):
            return "a cluster is 2 workgroups whose operands the copy engine loads, each half of the right one"
        return self._patch_problem() if config.patch or config.halo_stages else None

    def _patch_problem(self) -> str | None:
        config, over_depth = self.config, self.contraction.sums_over_pixels
        image = self.operands[over_depth]
        if not config.patch or not self.uses_matrix or self.has_lane_copies or not image.halo:
            return "a patch needs the matrix instruction, and an image whose pixels the copy engine can address"
        pixels, run = config.reduction if over_depth else config.workgroup[0], image.runs[image.minor_axis]
        if math.prod(config.patch) != pixels or config.patch[1] % (8 if over_depth or config.patch[0] % 8 == 0 else 64):
            return f"a patch of {config.patch} must be the tile's {pixels} pixels, in evenly spaced groups of 8"
        taps = image.halo.taps
        if (
            not taps
            or not run.blocked
            or taps != set(run.loops[-1 - len(taps) : -1])
            or trip_count(taps).constant is None
        ):
            return "a patch needs filter taps just outside channels that are taken in blocks"
        if over_depth:
            width = trip_count(taps).offset * run.multiple
            if (config.workgroup[1], config.halo_stages, config.cluster, image.layout.panel_width) != (
                width,
                0,
                1,
                run.multiple,
            ):
                return f"the tile must hold one panel of every tap, {width} columns, with no cluster or halo stages"
        elif config.halo_stages < 1 or run.multiple != config.reduction:
            return "a patch of results needs halo stages, and channels padded to the reduction step"
        return None
