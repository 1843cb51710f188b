"""Chooses where to cut a backward graph, so that saved activations are freed while it runs.

A region holds all its inputs until it ends, and has all its outputs from the start. So a whole backward pass would hold
every activation and every gradient at once. A cut costs a launch and some fusion, so there are few of them.
"""

import itertools
import operator

from torch.fx import Graph, Node

from tilewright.frontends.torch.metadata import example_of, tensors_in
from tilewright.torch_backend.support import is_view

_PARTS = 4
_LEAST_BYTES = 64 << 20  # of activations


def release_points(graph: Graph) -> set[Node]:
    """The nodes that start a part. Each part frees about as much, and little is in flight between two."""
    nodes = list(graph.nodes)
    born = {node: position for position, node in enumerate(nodes)}
    last_read: dict[Node, int] = {}
    for position, node in enumerate(nodes):
        last_read |= {_storage_of(x): position for x in node.all_input_nodes}
    released, changes = [0] * len(nodes), [0] * len(nodes)
    for node, position in last_read.items():
        if node.op == "placeholder":
            released[position] += 0 if node.name.startswith("primals") else _bytes_of(node)
        elif nodes[position].op != "output":
            changes[born[node]] += _bytes_of(node)
            changes[position] -= _bytes_of(node)
    freed, in_flight = (list(itertools.accumulate(x, initial=0)) for x in (released, changes))
    if freed[-1] < _LEAST_BYTES:
        return set()
    windows = itertools.groupby(range(len(nodes)), lambda position: round(_PARTS * freed[position] / freed[-1]))
    return {nodes[min(window, key=in_flight.__getitem__)] for part, window in windows if 0 < part < _PARTS}


def _storage_of(node: Node) -> Node:
    while is_view(node) or (node.target is operator.getitem and is_view(node.args[0])):
        node = node.args[0]
    return node


def _bytes_of(node: Node) -> int:
    """At the sizes that were traced. Those that depend on data count as nothing."""
    counts = ((x.numel(), x.itemsize) for x in tensors_in(example_of(node)))
    return sum((count if isinstance(count, int) else count.node.hint or 0) * size for count, size in counts)
