"""Chains on a GPU without a copy engine. The steps are those of any chain; only how the operands arrive differs.

All subgroups fill the next step's keys and values while they work on this step's, and meet at one barrier in between.
Lanes load masks, and whatever depends on the key alone, straight from global memory.
"""

from collections.abc import Iterable

from tilewright.buffers import Buffer, Space
from tilewright.config.lockstep_chain import LockstepChainSchedule
from tilewright.graph.scalar import Contract
from tilewright.indexing.expression import ZERO, Index, as_index, variable
from tilewright.tile.chain import ChainGenerator
from tilewright.tile.ir import Block, Drain, Fill, Let, Loop, Mma, Ring, Role, View, Workgroup
from tilewright.tile.staging import Stage, Transfer


def tile_lockstep_chain(schedule: LockstepChainSchedule) -> Workgroup:
    return _Generator(schedule).workgroup()


class _Generator(ChainGenerator):
    schedule: LockstepChainSchedule

    def _stage_operands(self) -> None:
        schedule = self.schedule
        self.ring, self.filled_step = Ring("keys", self.config.stages, 1), variable("filled_step", self.step.extent + 1)
        corner = self.filled_step * self.stride, ZERO
        tiles = enumerate(dict.fromkeys(schedule.passing.values()))
        stages = {x: Stage(f"key_tile{n}", x, corner, self.ring, schedule.target) for n, x in tiles}
        self.passing = {node: stages[tile] for node, tile in schedule.passing.items()}
        self.vectors, self.masks = {}, {}
        self.exchange = Buffer("weights", schedule.dtype, as_index(schedule.exchange.size), Space.STAGED)
        self.staged += *(stage.buffer for stage in stages.values()), *[self.exchange] * schedule.exchanges_weights

    def _roles(self, body: Block) -> tuple[Role, ...]:
        return (Role("all", self.schedule.teams, body),)

    def _transfer(self, stages: Iterable[Stage]) -> Transfer:
        return Transfer.of(dict.fromkeys(stages), self.schedule.teams)

    def _over_keys(self, start: Block, first: Index, stop: Index) -> Block:
        """The step past the last is filled too, so that the loop has no branch."""
        ring, passing = self.ring, self._transfer(self.passing.values())
        both = self._transfer([*self.staying.values(), *self.passing.values()])
        step = Fill(ring, (*passing.fetch, *passing.copy, *self._step(), *passing.deposit))
        steps = Loop(self.step, stop, (Let(self.filled_step, self.step + 1), Drain(ring, (step,))), first)
        head = Let(self.filled_step, first), Fill(ring, (*both.copy, *both.fetch, *both.deposit))
        return *start, *self._over_outer_keys((*head, steps))

    def _add(self, node: Contract) -> Block:
        if not self.schedule.exchanges_weights:
            return self._weighted_values(node)
        at = variable("first", self.height), variable("second", self.stride)
        weights = View(self.exchange, ZERO, self.schedule.exchange, 1, at, at)
        values = self.passing[node].view((self.stride, self.width)).transposed()
        return self._published(node), Mma(self.sums[node], weights, values, self.stride)
