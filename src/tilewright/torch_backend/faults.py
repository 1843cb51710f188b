"""Prepares a graph so that its faults are our errors, and speak of the caller's own names."""

import re
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from tilewright.frontends.torch.metadata import example_of
from tilewright.frontends.torch.rules.table import checked

_NOISE = re.compile(r"^l_(self_)?(kwargs_|(modules|parameters|buffers)_)?|(?<=_)(modules|parameters|buffers)_|_$")


def argument_names(module: GraphModule) -> list[str]:
    """Dynamo's `l_self_modules_words_parameters_weight_` is `words_weight`."""
    return [_NOISE.sub("", node.name) for node in module.graph.find_nodes(op="placeholder")]


def name_arguments(inputs: Sequence[Node], names: Sequence[str]) -> None:
    """AOTAutograd only numbers them. Those that it has merged or taken apart keep their numbers."""
    for node in inputs:
        position = getattr(node.meta.get("desc"), "idx", len(names))
        if isinstance(example_of(node), torch.Tensor) and position < len(names):
            node._rename(names[position])


def assertions_as_checks(module: GraphModule) -> list[Node]:
    """They must run though nothing reads them. On a GPU, PyTorch's own would leave the process unable to go on."""
    assertions = module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg)
    checks = [node for node in assertions if example_of(node.args[0]).dtype == torch.bool]
    for node in checks:
        node.target, node.args, node.meta["val"] = checked, (node.args[0], *node.args), example_of(node.args[0])
    return checks
