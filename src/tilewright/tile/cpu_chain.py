"""Chains on a CPU. The steps are those of any chain; only who does the work differs.

Products are taken a register tile at a time, between tiles that are parked in scratch. All that lies between two
products is done for one row after another, with the row in registers.
"""

import functools

from tilewright.config.cpu_chain import CpuChainSchedule
from tilewright.dispatch.ir import read
from tilewright.graph.scalar import Contract, Scalar
from tilewright.indexing.expression import ZERO, Index, minimum, variable
from tilewright.indexing.layout import Layout
from tilewright.indexing.maps import Bound, Bounds
from tilewright.tile.chain import ChainGenerator
from tilewright.tile.ir import Block, Fragment, Loop, Role, Workgroup
from tilewright.tile.multiply_add import Reader
from tilewright.tile.parking import Parking
from tilewright.tile.turns import Turns

_NEVER = (Bound(ZERO, ZERO),)


def tile_cpu_chain(schedule: CpuChainSchedule) -> Workgroup:
    return _Generator(schedule).workgroup()


class _Generator(ChainGenerator):
    greatest = "rough_maximum"  # a score that is NaN spoils the total anyway

    def __init__(self, schedule: CpuChainSchedule) -> None:
        super().__init__(schedule)
        self.product_tile, self.sum_tile = schedule.register_tiles
        rows = minimum(self.height, schedule.rows.extent - self.row_tile * self.height)
        self.parking = Parking(variable("turn", self.height), rows)

    def _roles(self, body: Block) -> tuple[Role, ...]:
        body = self.parking.in_turns(body, [*self.narrowed.values(), *self.sums.values()], [*self.products.values()])
        self.staged += self.parking.buffers.values()
        return (Role("all", 1, body),)

    def _vector_layout(self) -> Layout:
        return Layout.blocked((1, self.stride), (1, 1), (1, 1), self.config.thread)

    def _multiply(self) -> Block:
        def product(node: Contract, fragment: Fragment) -> Loop:
            left, right = self.staying[node], self.passing[node]
            keys, depth = right.valid
            return self._product(fragment, self.product_tile, (left.read, right.read), keys, depth, _NEVER)

        return tuple(product(node, fragment) for node, fragment in self.products.items())

    def _weighted_values(self, node: Contract) -> Block:
        values, weights = self.passing[node], self.narrowed[node]

        def weight(row: Index, key: Index) -> Scalar:
            return read(self.parking.buffer(weights), self.parking.offset(weights, row, key))

        (keys, columns), operands = values.valid, (weight, lambda column, key: values.read(key, column))
        return (self._product(self.sums[node], self.sum_tile, operands, columns, keys, ()),)

    def _product(
        self,
        sums: Fragment,
        tile: tuple[int, int],
        operands: tuple[Reader, Reader],
        columns: Index,
        depth: Index,
        keeps: Bounds,
    ) -> Loop:
        shape, valid = (self.height, sums.layout.shape[1]), (self.parking.count, columns)
        turns = Turns(tile, self.config.thread[1], shape, valid, self.schedule.rows.extent)
        place = functools.partial(self.parking.offset, sums)
        return turns.each(*turns.multiply(self.parking.buffer(sums), place, operands, depth, keeps))
