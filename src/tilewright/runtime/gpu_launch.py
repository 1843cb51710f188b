"""Launches a plan's kernels on a stream, directly or as a replayed graph."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.runtime.gpu_driver import Driver, Step, call


class Graph:
    """What `record` puts on the stream that it is given, ready to be launched."""

    def __init__(self, driver: Driver, record: Callable[[Any], None]) -> None:
        self.driver, stream = driver, call(driver.create_stream, driver.non_blocking)
        call(driver.begin_capture, stream, driver.relaxed)
        try:
            record(stream)
        finally:
            graph = driver.end_capture(stream)[1]
            driver.destroy_stream(stream)
        driver.release_with(self, driver.destroy_graph, graph)
        self.instance = call(driver.instantiate, graph, 0)
        driver.release_with(self, driver.destroy_instance, self.instance)

    def launch(self, stream: Any) -> None:
        call(self.driver.launch_graph, self.instance, stream)


class Replay:
    """The steps at one set of sizes. From their second run on they are a graph, rebound where addresses changed."""

    def __init__(self, driver: Driver, steps: list[Step]) -> None:
        self.driver, self.steps = driver, steps
        self._has_run = False
        self._graph: Graph | None = None
        self._table: Sequence[int] = ()  # what the graph is bound to
        self._nodes: dict[Step, tuple[Any, list[int]]] = {}
        self._users: dict[int, list[Step]] = defaultdict(list)  # of each position in the table
        for step in steps:
            for position in step.positions:
                self._users[position].append(step)

    def run(self, table: Sequence[int], stream: Any) -> None:
        if call(self.driver.is_capturing, stream) or not self._has_run or len(self.steps) < 2:
            self._has_run = True
            for step in self.steps:
                step.bind(table)
                step.launch(stream)
            return
        if self._graph is None:
            self._graph = Graph(self.driver, functools.partial(self._record, table))
        elif table != self._table:
            moved = {position for position, address in enumerate(table) if address != self._table[position]}
            for step in dict.fromkeys(step for position in moved for step in self._users[position]):
                node, addresses = self._nodes[step]
                step.bind(table)
                if step.addresses != addresses:
                    call(self.driver.rebind_node, self._graph.instance, node, step.node_parameters())
                    self._nodes[step] = node, step.addresses
        self._table = table
        self._graph.launch(stream)

    def _record(self, table: Sequence[int], stream: Any) -> None:
        for step in self.steps:
            step.bind(table)
            step.launch(stream)
            self._nodes[step] = self.driver.captured_node(stream), step.addresses
