"""Times `torch.compile` on the CPU, in turn with Inductor and eager PyTorch, and prints a table of docs/cpu.md.

Both compilers freeze the weights for inference. In a training step, which is the forward and the backward pass, they
are arguments. The weights are random. Inductor needs a C++ compiler.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._inductor.config

import tilewright
from benchmarks import networks
from benchmarks.tables import machine, markdown, row
from tilewright.measurement.timing import least_seconds_in_turn
from tilewright.runtime.pool import thread_count

_TOLERANCE = 1e-2  # of the error's norm, against that of eager PyTorch's result
Cases = dict[str, networks.Tensors]


def _minilm(*shapes: tuple[int, int]) -> tuple[torch.nn.Module, Cases]:
    cases = {f"MiniLM {batch}x{length}": networks.tokens(batch, length) for batch, length in shapes}
    return networks.minilm_module(random_weights=True), cases


def _resnet(batch: int, breaks_graph: bool = False) -> tuple[torch.nn.Module, Cases]:
    """A batch norm without a momentum reads its step count in Python, and so is left out of the compiled graphs."""
    module = networks.resnet_module(random_weights=True)
    for layer in module.modules():
        layer.momentum = None if breaks_graph else 0.1
    name = f"ResNet-50, batch {batch}" + ", with graph breaks" * breaks_graph
    return module, {name: (torch.randn(batch, 3, 224, 224),)}


MODELS: dict[str, Callable[[], tuple[torch.nn.Module, Cases]]] = {
    "minilm": lambda: _minilm((1, 16), (1, 128), (16, 128)),
    "resnet": lambda: _resnet(1),
    "gpt2": lambda: (networks.gpt2_module(True), {"GPT-2, 1 token after 128": networks.gpt2_inputs(1, 1, 128)}),
    "minilm-training": lambda: _minilm((8, 128)),
    "resnet-training": lambda: _resnet(4),
    "resnet-breaks-training": lambda: _resnet(4, breaks_graph=True),
}


def _infer(module: Any, inputs: networks.Tensors) -> torch.Tensor:
    with torch.no_grad():
        outputs = module(*inputs)
    return outputs if isinstance(outputs, torch.Tensor) else outputs[0]


def _train(module: Any, inputs: networks.Tensors) -> torch.Tensor:
    """Gives one of the gradients."""
    module.zero_grad()
    module(*inputs).sin().mean().backward()
    return next(module.parameters()).grad


def _rows(name: str) -> Iterator[Sequence[str]]:
    (module, cases), is_training = MODELS[name](), name.endswith("training")
    for layer in module.modules():  # without dropout the gradients can be compared, and only batch norm needs the mode
        layer.training = is_training and isinstance(layer, torch.nn.BatchNorm2d)
    for case, inputs in cases.items():
        torch.compiler.reset()
        torch._inductor.config.freezing = not is_training
        ours = torch.compile(module, backend="tilewright", options={"strict": True, "freeze": not is_training})
        calls = [
            functools.partial(_train if is_training else _infer, x, inputs)
            for x in (ours, torch.compile(module), module)
        ]
        found, _, expected = (call() for call in calls)
        if not (error := float((found - expected).norm() / expected.norm())) <= _TOLERANCE:
            raise tilewright.Error(f"{case} differs from eager PyTorch by {error:.1e}")
        times = least_seconds_in_turn(calls)
        cells = *(f"{x * 1e3:.2f}" for x in times), f"{times[1] / times[0]:.2f}x"
        yield row(case + ", training step" * is_training, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu_pytorch", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    torch.set_num_threads(thread_count())
    rows = [cells for name in parser.parse_args().names or MODELS for cells in _rows(name)]
    print(markdown(("Model", "Tilewright, ms", "Inductor, ms", "Eager, ms", "Speed-up over Inductor"), rows))
    print(f"\n{machine('cpu')} PyTorch {torch.__version__}.")


if __name__ == "__main__":
    main()
