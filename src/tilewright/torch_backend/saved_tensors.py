"""Changes the form in which a forward graph hands a tensor to its backward graph."""

from collections.abc import Callable
from typing import Any

from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node

from tilewright.frontends.torch.metadata import example_of
from tilewright.torch_backend.support import is_view


def hidden_saved(forward: GraphModule, backward: GraphModule, result_count: int) -> list[tuple[Node, Node]]:
    """The saved tensors that the caller never sees, each with its argument in the backward graph.

    The forward graph's outputs after its first `result_count` are the saved ones.
    """
    outputs = forward.graph.output_node().args[0]
    results, saved = set(outputs[:result_count]), outputs[result_count:]
    arguments = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    return [(node, arguments[node.name]) for node in saved if node.name in arguments and not _is_seen(node, results)]


def _is_seen(node: Node, results: set[Node]) -> bool:
    """Whether the caller gets the tensor or a view of it, which must have eager's strides."""
    return node in results or any(_is_seen(user, results) for user in node.users if is_view(user))


def change_saved(node: Node, argument: Node, stored: Node, restore: Callable[[Node], Node]) -> None:
    """Saves `stored`, which is made of `node`. In both graphs the readers get what `restore` makes of that."""
    node.graph.output_node().replace_input_with(node, stored)
    argument.meta["val"] = example_of(stored)
    for old, new in (node, stored), (argument, argument):
        readers, restored = [user for user in old.users if user is not stored], restore(new)
        for reader in readers:
            reader.replace_input_with(old, restored)


def insert_after(operand: Node, target: Any, *settings: int, **named: Any) -> Node:
    """Or, after an argument, just before its first reader."""
    graph, example = operand.graph, example_of(operand)
    place = min(operand.users) if operand.op == "placeholder" else operand.next
    with graph.inserting_before(place), detect_fake_mode(example):
        node = graph.call_function(target, (operand, *settings), named)
        node.meta["val"] = target(example, *settings, **named)
    return node
