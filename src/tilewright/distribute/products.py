"""Derives when to wait for the matrix unit.

Products run on behind the lanes and finish in order. Each is awaited just before the first statement that touches its
registers, or else where a loop starts or repeats, and only then are the slots that it read handed back.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tilewright.distribute.vectors import Lane
from tilewright.graph import scalar
from tilewright.tile import ir as tile
from tilewright.tile.ir import Fragment


@dataclass
class _Group:
    fragments: set[Fragment]
    then: list[Callable[[], None]] = field(default_factory=list)


class Products:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.running: list[_Group] = []
        self._overlapped: Fragment | None = None  # the last tile that lanes have computed since a product began

    def commit(self, mma: tile.Mma) -> None:
        self.lane.builder.call("mma_commit")
        self._overlapped = None
        self.running.append(_Group({x for x in (mma.accumulator, mma.left) if isinstance(x, Fragment)}))

    def await_for(self, statement: tile.Statement) -> None:
        if isinstance(statement, tile.Loop):
            self.await_all()
        elif self.running and not isinstance(statement, tile.Drain):
            touched = {x for inner in tile.statements([statement]) for x in _fragments_of(inner)}
            self._await(max((n + 1 for n, group in enumerate(self.running) if group.fragments & touched), default=0))
            if isinstance(statement, tile.Assign) and _is_computed_tile(statement):
                self._overlapped = statement.fragment if self.running else None

    def await_all(self) -> None:
        self._await(len(self.running))

    def _await(self, count: int) -> None:
        done, self.running = self.running[:count], self.running[count:]
        if done:
            fragments = sorted({x for group in done for x in group.fragments}, key=str)
            registers = [register for x in fragments for register in self.lane.registers(x)]
            if self._overlapped:
                self.lane.builder.call("hold_order", results=self.lane.registers(self._overlapped))
                self._overlapped = None
            self.lane.builder.call("mma_wait", results=registers, pending=len(self.running))
        for group in done:
            for action in group.then:
                action()

    def once_done(self, earlier: list[_Group], action: Callable[[], None]) -> None:
        """Run `action` when the products that have started since `earlier` were running are done."""
        if self.running and not any(self.running[-1] is group for group in earlier):
            self.running[-1].then.append(action)
        else:
            action()


def _is_computed_tile(assign: tile.Assign) -> bool:
    return not isinstance(assign.fragment, tile.RowFragment) and not isinstance(assign.value, scalar.Load)


def _fragments_of(statement: tile.Statement) -> Iterator[Fragment]:
    fields = vars(statement.store if isinstance(statement, tile.StagedStore) else statement).values()
    parts = (part for x in fields for part in (x if isinstance(x, tuple) else [x]) if isinstance(part, scalar.Scalar))
    return (node for node in scalar.walk(*parts) if isinstance(node, Fragment))
