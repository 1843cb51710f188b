"""The generator for chains: attention in both directions, and narrow MLPs.

    for each tile of rows:
        for each step of the keys:
            products = the rows' operands @ the keys' operands
            weights = f(products)                                  in registers
            accumulators += weights @ the keys' values
        store the epilogue of the accumulators

A softmax keeps the greatest score so far, and scales the accumulators down when it grows. Weights take as long as the
matrix unit does, so one team's overlap another's products, and where registers allow, the sums lag a step behind.
"""

from __future__ import annotations

import math

from tilewright.buffers import Buffer, Space
from tilewright.config.chain import ChainSchedule
from tilewright.config.contraction import FMA_UNROLL, PRODUCER_SUBGROUPS
from tilewright.dispatch.ir import read
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.approximations import LOG2_E
from tilewright.graph.scalar import Apply, Contract, Literal, Scalar, apply, select
from tilewright.graph.softmax import Relative
from tilewright.indexing.expression import (
    ONE,
    ZERO,
    Index,
    Symbol,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    round_up,
    variable,
)
from tilewright.indexing.layout import Layout
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import Bound, Bounds, open_bounds
from tilewright.tile import grid
from tilewright.tile.epilogue import Placement
from tilewright.tile.ir import (
    Assign,
    Block,
    Combine,
    Drain,
    Fill,
    Fold,
    Fragment,
    Let,
    Loop,
    Mma,
    Publish,
    Ring,
    Role,
    RowFragment,
    Statement,
    Store,
    When,
    Workgroup,
)
from tilewright.tile.multiply_add import multiply_add
from tilewright.tile.roles import divide_producer, producer_and_consumers
from tilewright.tile.staging import Stage

_FOR_VECTORS = 2  # of the producer's subgroups
_ZERO, _LEAST = (scalar.literal(value, DType.FLOAT32) for value in (0, -math.inf))

_COARSE_EXPONENT = 2.0**23  # from here on, a float32 has no fraction


def tile_chain(schedule: ChainSchedule) -> Workgroup:
    return ChainGenerator(schedule).workgroup()


class ChainGenerator:
    greatest = "maximum"  # the operation that finds the peak

    def __init__(self, schedule: ChainSchedule) -> None:
        self.schedule, self.config, self.chain = schedule, schedule.config, schedule.chain
        self.weights, self.staged = schedule.weights, list[Buffer]()
        (self.height, self.width), self.stride = self.config.workgroup, self.config.reduction
        self.row_tile = variable("row_tile", ceil_divide(schedule.rows.extent, self.height))
        self.steps = ceil_divide(schedule.keys.extent, self.stride)
        # An empty range still takes one step, past the end, in which everything is masked.
        self.step = variable("step", self.steps + (self.config.splits if self._may_overrun else 0))

        self.middle, self.wide = schedule.layout(self.stride, 1), schedule.layout(self.width, self.config.thread[1])
        self.narrow = self.middle.without_columns()
        self.products = {x: Fragment(f"product{n}", x.dtype, self.middle) for n, x in enumerate(self.chain.products)}
        self.sums = {x: Fragment(f"sum{n}", x.dtype, self.wide) for n, x in enumerate(self.chain.sums)}
        self.narrowed = {
            x: Fragment(f"weights{n}", schedule.passing[x].value.dtype, self.middle)
            for n, x in enumerate(self.chain.sums)
        }
        self.peak, self.total, self.shrink = (
            RowFragment(x, DType.FLOAT32, self.narrow) for x in ("peak", "total", "shrink")
        )
        self.of_rows = {x: RowFragment(f"of_row{n}", x.dtype, self.narrow) for n, x in enumerate(self.weights.of_rows)}

        self.row_ring = Ring("rows", self.config.halo_stages)
        self.key_ring, self.value_ring, self.vector_ring = (
            Ring(name, self.config.stages) for name in ("keys", "values", "vectors")
        )
        self.staying = {
            x: Stage(f"row_tile{n}", tile, (self.row_tile * self.height, ZERO), self.row_ring, schedule.target)
            for n, (x, tile) in enumerate(schedule.staying.items())
        }
        self.preloaded = {x: Fragment(f"loaded{n}", x.dtype, self.middle) for n, x in enumerate(schedule.preloaded)}
        self.staged += (stage.buffer for stage in self.staying.values())
        self._stage_operands()

    @property
    def _may_overrun(self) -> bool:
        is_bounded = self.weights.diagonals or self.schedule.dispatch.split
        return bool(is_bounded) or not self.schedule.keys.extent.constant

    def _stage_operands(self) -> None:
        schedule, target = self.schedule, self.schedule.target
        self.passing: dict[Contract, Stage] = {}
        self.fills: dict[Ring, Block] = {self.key_ring: (), self.value_ring: ()}
        for node, tile in schedule.passing.items():
            stage = next((x for x in self.passing.values() if x.staged is tile), None)
            if stage is None:
                ring = self.key_ring if node in self.products else self.value_ring
                stage = Stage(f"key_tile{len(self.passing)}", tile, (self.step * self.stride, ZERO), ring, target)
                self.fills[ring] += stage.fill()
            self.passing[node] = stage
        self.vectors = {
            x: Buffer(f"of_key{n}", x.dtype, as_index(self.stride * self.config.stages), Space.STAGED)
            for n, x in enumerate(self.weights.of_keys)
        }
        corner = self.row_tile * self.height, self.step * self.stride
        self.masks = {
            x: Stage(f"mask{n}", tile, corner, self.vector_ring, target)
            for n, (x, tile) in enumerate(schedule.element_tiles.items())
        }
        stages = *self.passing.values(), *self.masks.values()
        self.staged += (*dict.fromkeys(stage.buffer for stage in stages), *self.vectors.values())
        self.exchange = Buffer("weights", DType.FLOAT32, as_index(schedule.exchange.size), Space.STAGED)
        self.staged += [] if schedule.matrix or target.is_cpu else [self.exchange]

    def workgroup(self) -> Workgroup:
        schedule, split = self.schedule, self.schedule.dispatch.split
        body, place = self._tile(), self.row_tile
        if schedule.pairs_tiles:
            count, half, place = place.extent, variable("half", 2), variable("pair", ceil_divide(place.extent, 2))
            row_tile = Let(self.row_tile, place + (1 - half) * (count - 1 - place * 2))
            body = (Loop(half, minimum(count - place * 2, 2), (row_tile, *body)),)
        loops = [*schedule.outer_loops, place, *([split] if split else [])]
        target = schedule.target
        limit = target.units * self.config.occupancy if target.copy_engine else target.most_workgroups
        number = grid.workgroup_number(loops, limit)
        roles = self._roles(grid.over_tiles(loops, number, body))
        extents = schedule.rows.extent, schedule.keys.extent
        return Workgroup(
            schedule.dispatch.parameters, number, roles, tuple(self.staged), 1, self.config.occupancy, extents
        )

    def _roles(self, body: Block) -> tuple[Role, ...]:
        producer, consumers = producer_and_consumers(body, self.schedule.consumer_subgroups, self.schedule.registers)
        if self.schedule.has_lane_copies:
            return producer, consumers
        return *divide_producer(producer, "vectors", _FOR_VECTORS, lambda x: isinstance(x, Store)), consumers

    def _tile(self) -> Block:
        start: list[Statement] = [
            Assign(fragment, self._placed(x, self.narrow)) for x, fragment in self.of_rows.items()
        ]
        start += (Assign(fragment, _ZERO) for fragment in self.sums.values())
        if self.weights.score:
            start += Assign(self.peak, _LEAST), Assign(self.total, _ZERO)
        return *self._over_keys(tuple(start), *self._range()), *self._epilogue()

    def _over_keys(self, start: Block, first: Index, stop: Index) -> Block:
        last: Block = ()
        if self.schedule.lags:
            (node,), ahead = self.sums, variable("ahead", self.step.extent)
            opening = *self._with_keys(*self._multiply()), *self._with_vectors(*self._weigh(), *self._narrow(node))
            step: Block = Let(self.step, ahead), *self._with_keys(*self._multiply())
            step += Let(self.step, ahead - 1), *self._add(node), Let(self.step, ahead)
            step += self._with_vectors(*self._weigh(), *self._shrink_sums(), *self._narrow(node))
            steps: Block = (Let(self.step, first), *opening, Loop(ahead, stop, step, first + 1))
            last = Let(self.step, stop - 1), *self._add(node)
        else:
            steps = self._over_outer_keys((Loop(self.step, stop, self._with_keys(*self._step()), first),))
        fill = Fill(self.row_ring, tuple(copy for stage in self.staying.values() for copy in stage.fill()))
        return fill, *start, Drain(self.row_ring, steps), *last

    def _over_outer_keys(self, body: Block) -> Block:
        for loop in reversed(self.chain.keys[:-1]):
            body = (Loop(loop, loop.extent, body),)
        return body

    def _step(self) -> Block:
        adding = (statement for node in self.sums for statement in (*self._narrow(node), *self._add(node)))
        return *self._multiply(), *self._with_vectors(*self._weigh(), *self._shrink_sums(), *adding)

    def _crossings(self) -> list[tuple[bool, Index, Index]]:
        """For each diagonal: whether it holds for early keys, and the keys where it meets the first and last row."""
        key, (row, *_) = self.chain.keys[-1], self.schedule.rows.loops or (self.step,)
        crossings = []
        for position, _ in self.weights.diagonals:
            is_early = position.stride(row) is ONE
            at_first = position.substitute({row: self.row_tile * self.height, key: ZERO}) * (1 if is_early else -1)
            crossings.append((is_early, at_first, at_first + self.height - 1))
        return crossings

    def _range(self) -> tuple[Index, Index]:
        """The steps in which some weight may count. There is always one."""
        first, stop = ZERO, self.steps
        if split := self.schedule.dispatch.split:
            each = ceil_divide(self.steps, split.extent)
            first, stop = split * each, minimum((split + 1) * each, stop)
        for is_early, at_first, at_last in self._crossings():
            if is_early:
                stop = minimum(stop, at_last // self.stride + 1)
            elif not split:
                first = maximum(first, minimum(at_first // self.stride, self.steps))
        return first, maximum(stop, first + 1)

    def _masked(self, fragment: Fragment, fill: float) -> Block:
        """Only the steps at the end of the keys or across a diagonal test their elements."""
        values, key = self._values(self.middle), self.step * self.stride
        bounds = tuple(bound.substitute(values) for bound in self.weights.bounds)
        if not (bounds := open_bounds(bounds + self._key_bounds(self.middle))):
            return ()
        margin = self.schedule.keys.extent - key - self.stride  # none is needed while this is not negative
        for is_early, at_first, at_last in self._crossings():
            margin = minimum(margin, at_first - (key + self.stride - 1) if is_early else key - at_last)
        conditions = [Bound(maximum(margin + 1, 0), ONE)] * (self.weights.diagonals == self.weights.bounds)
        return (When(open_bounds(conditions), (Assign(fragment, select(scalar.within(bounds), fragment, fill)),)),)

    def _key_bounds(self, layout: Layout) -> Bounds:
        return self.schedule.keys.bounds(self.step * self.stride + layout.coordinates[1])

    def _values(self, layout: Layout) -> dict[Symbol, Index]:
        row, column = layout.coordinates
        rows, keys = self.schedule.rows, self.schedule.keys
        return rows.values(self.row_tile * self.height + row) | keys.values(self.step * self.stride + column)

    def _placed(self, value: Scalar, layout: Layout, known: dict[Scalar, Scalar] | None = None) -> Scalar:
        row, column = layout.coordinates
        position = self.row_tile * self.height + row, self.step * self.stride + column
        runs = self.schedule.rows, self.schedule.keys
        return Placement(runs, position, known or {}, not self.schedule.target.is_cpu)(value)

    def _element(self, value: Scalar, more: dict[Scalar, Scalar]) -> Scalar:
        at = self.vector_ring.slot % self.config.stages * self.stride + self.middle.coordinates[1]
        vectors = {x: read(buffer, at) for x, buffer in self.vectors.items()}
        known: dict[Scalar, Scalar] = dict([*self.products.items(), *self.of_rows.items(), *self.preloaded.items()])
        known |= {x: stage.read(*self.middle.coordinates) for x, stage in self.masks.items()}
        return self._placed(value, self.middle, known | vectors | more)

    def _multiply(self) -> Block:
        statements: list[Statement] = []
        for node, fragment in self.products.items():
            left, right, depth = self.staying[node], self.passing[node], self.schedule.depth_of(node)
            if self.schedule.matrix:
                views = left.view((self.height, depth)), right.view((self.stride, depth))
                statements.append(Mma(fragment, *views, depth, accumulates=False))
            else:
                products = multiply_add(fragment, left.read, right.read, as_index(depth), FMA_UNROLL)
                statements += Assign(fragment, _ZERO), products
        return tuple(statements)

    def _with_keys(self, *body: Statement) -> Block:
        return Fill(self.key_ring, self.fills[self.key_ring]), Drain(self.key_ring, body)

    def _with_vectors(self, *body: Statement) -> Block:
        """The producer computes what depends on the key alone, and brings the masks that it can."""
        loading = tuple(Assign(fragment, self._placed(x, self.middle)) for x, fragment in self.preloaded.items())
        if not self.vectors and not self.masks:
            return loading + body
        layout = self._vector_layout()
        at = layout.coordinates[1]
        offset = self.vector_ring.slot % self.config.stages * self.stride + at
        bounds = open_bounds([Bound(at, as_index(self.stride))])
        stores = (Store(layout, buffer, offset, bounds, self._placed(x, layout)) for x, buffer in self.vectors.items())
        copies = (copy for stage in self.masks.values() for copy in stage.fill())
        return *loading, Fill(self.vector_ring, (*copies, *stores)), Drain(self.vector_ring, body)

    def _vector_layout(self) -> Layout:
        lanes = self.schedule.target.lanes
        subgroups = PRODUCER_SUBGROUPS if self.schedule.has_lane_copies else _FOR_VECTORS
        return Layout.blocked((1, round_up(self.stride, subgroups * lanes).offset), (1, subgroups), (1, lanes), (1, 1))

    def _weigh(self) -> Block:
        """The first product becomes the costly part of the weights, in place."""
        fragment = self.products[self.chain.products[0]]
        if self.weights.score:
            return self._soften(fragment)
        return (Assign(fragment, self._element(self.weights.first_stage, {})),)

    def _scaled_score(self) -> tuple[Scalar, float]:
        match self.weights.score:
            case Apply("multiply", _, (score, Literal() as scale)) if 0 < scale.value < math.inf:
                return score, float(scale.value)
        assert self.weights.score
        return self.weights.score, 1

    def _soften(self, scores: Fragment) -> Block:
        score, scale = self._scaled_score()
        rate, before = scale * LOG2_E, RowFragment("earlier_peak", DType.FLOAT32, self.narrow)
        peak = select(self.peak.equals(-math.inf), 0, self.peak)
        # A mask may be near the largest float, and would overflow if it were scaled before the peak is taken off.
        exponent = (scores - peak) * rate
        if score in self.products:
            # The rounding of a huge peak's product would overflow, and with a power of two there is none. Scores of
            # that size are too coarse for the rate to matter.
            is_huge = apply("abs", peak) > _COARSE_EXPONENT / rate
            row_rate = select(is_huge, scalar.literal(2.0 ** round(math.log2(rate)), DType.FLOAT32), rate)
            exponent = apply("fma", scores, row_rate, -peak * row_rate)
        return (
            Assign(scores, self._element(score, {})),
            Assign(before, self.peak),
            *self._masked(scores, -math.inf),
            Fold(self.peak, self.greatest, scores),
            Combine((self.peak,), "maximum"),
            Assign(self.shrink, apply("rough_exp2", (before - peak) * rate)),
            Assign(scores, apply("rough_exp2", exponent)),
            Assign(self.total, self.total * self.shrink),
            Fold(self.total, "add", scores),
        )

    def _shrink_sums(self) -> Block:
        return tuple(Assign(fragment, fragment * self.shrink) for fragment in self.sums.values() if self.weights.score)

    def _narrow(self, node: Contract) -> Block:
        score, fragment = self.weights.score, self.narrowed[node]
        staged = {Relative(score) if score else self.weights.first_stage: self.products[self.chain.products[0]]}
        narrowing = Assign(
            fragment, scalar.cast(self._element(self.weights.of_sums[node], dict(staged)), fragment.dtype)
        )
        return (narrowing,) if score else (narrowing, *self._masked(fragment, 0))

    def _add(self, node: Contract) -> Block:
        adding = self._weighted_values(node)
        if self.passing[node] in map(self.passing.get, self.products):
            return adding
        return Fill(self.value_ring, self.fills[self.value_ring]), Drain(self.value_ring, adding)

    def _weighted_values(self, node: Contract) -> Block:
        stage, sums, weights = self.passing[node], self.sums[node], self.narrowed[node]
        if self.schedule.matrix:
            return (Mma(sums, weights, stage.view((self.stride, self.width)).transposed(), self.stride),)
        offset = self.schedule.exchange.offset
        return (
            self._published(node),
            multiply_add(
                sums,
                lambda row, key: read(self.exchange, offset(row, key)),
                lambda column, key: stage.read(key, column),
                as_index(self.stride),
                FMA_UNROLL,
            ),
        )

    def _published(self, node: Contract) -> Publish:
        place = self.schedule.exchange.offset(*self.middle.coordinates)
        return Publish(Store(self.middle, self.exchange, place, (), self.narrowed[node]))

    def _epilogue(self) -> Block:
        schedule = self.schedule
        known: dict[Scalar, Scalar] = dict(self.sums.items())
        statements: list[Statement] = []
        if self.weights.score:
            peak = self.peak * self._scaled_score()[1]
            known |= {
                x: peak if x.combiner == "maximum" else self.total for x in self.chain.reductions if x not in known
            }
            inverse = apply("rough_reciprocal", self.total)  # the total includes the peak's own 1, or else is 0
            known |= {1 / x: inverse for x, value in known.items() if value is self.total}
            statements.append(Combine((self.total,), "add"))
        slots = self.config.store_stages * schedule.consumer_subgroups
        for result, piece in zip(schedule.dispatch.results, schedule.result_pieces, strict=True):
            is_wide = not self.sums.keys().isdisjoint(scalar.reductions(result.value))
            layout, columns = (self.wide, schedule.columns) if is_wide else (self.narrow, Run(()))
            row, column = layout.coordinates
            position = self.row_tile * self.height + row, column
            placement = Placement((schedule.rows, columns), position, known, not schedule.target.is_cpu)
            statements.append(placement.store(layout, result, piece, slots, self.staged))
        return tuple(statements)
