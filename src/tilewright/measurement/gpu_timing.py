"""Device time by graph replay, over copies of the inputs that do not fit in the cache. No call overlaps the next."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.measurement.peers import to_torch
from tilewright.model import Model
from tilewright.program import Program
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.runtime.cuda import driver, open_device, open_driver
from tilewright.runtime.gpu import GpuExecutable, Session
from tilewright.runtime.gpu_driver import call
from tilewright.runtime.gpu_launch import Graph

_COLD_BYTES = 150e6  # three times the L2 cache of an H100
_MOST_COPIES = 256
_REPEATS, _WARM_UPS = 15, 2

Replay = Callable[[], None]


def time_on_gpu(model: Model, inputs: Sequence[Array], peers: Sequence[Callable[..., Any]]) -> list[float]:
    if peers:  # all contenders are launched in the same way, as the host's delay before a launch is part of each time
        copies = _copies(sum(array.nbytes for array in (*inputs, *model.program.constants)))
        return time_functions([model, *peers], [to_torch(array).cuda() for array in inputs], copies)
    return [timer_on_gpu(_bind(model.program, inputs), inputs, _REPEATS)()]


def timer_on_gpu(binding: Binding, inputs: Sequence[Array], repeats: int = 1) -> Callable[[], float]:
    """A function that times a call anew whenever it is asked."""
    copies = _copies(sum(array.nbytes for array in (*inputs, *binding.program.constants)))
    with open_device().current():
        replay = _record_alone(binding, inputs, copies, session := Session(open_driver()))

    def seconds() -> float:
        with open_device().current():
            return median_seconds([replay], session.stream, repeats)[0] / copies

    return seconds


def _copies(read_bytes: int) -> int:
    return int(min(_MOST_COPIES, max(2, _COLD_BYTES // max(1, read_bytes) + 1)))


def _record_alone(binding: Binding, inputs: Sequence[Array], copies: int, session: Session) -> Replay:
    """A graph of one call for each copy of the inputs. As under a caching allocator, the calls share their outputs."""
    program, inputs = binding.program, list(map(arrays.to_host, inputs))
    executable = GpuExecutable(session.driver, program)
    sizes = [array.nbytes for array in inputs]
    results = [
        math.prod(shape) * x.dtype.bytes for shape, x in zip(binding.output_shapes, program.outputs, strict=True)
    ]
    workspace, *addresses = session.reserve([binding.slot_offsets[-1], *results, *sizes * copies])
    outputs, addresses = addresses[: len(results)], addresses[len(results) :]
    sets = [addresses[copy * len(sizes) :][: len(sizes)] for copy in range(copies)]
    session.upload(sets[0], inputs)
    for others in sets[1:]:
        for destination, source, size in zip(others, sets[0], sizes, strict=True):
            call(driver.cuMemcpyDtoDAsync, destination, source, size, session.stream)
    executable.launch(binding, sets[0] + outputs, workspace, session.status, session.stream)

    def launch_all(stream: Any) -> None:
        for tensors in sets:
            executable.launch(binding, tensors + outputs, workspace, session.status, stream)

    graph = Graph(session.driver, launch_all)
    return functools.partial(_replay_holding, functools.partial(graph.launch, session.stream), executable)


def _bind(program: Program, inputs: Sequence[Array]) -> Binding:
    sizes = {
        extent: size
        for x, array in zip(program.inputs, inputs, strict=True)
        for extent, size in zip(x.shape, array.shape, strict=True)
    }
    binding = Binding(program, tuple(sizes[symbol] for symbol in program.sizes))
    if not binding.applies:
        raise Error("these sizes need code of their own; compile with them fixed to time it")
    return binding


def time_functions(contenders: Sequence[Callable[..., Any]], first: Sequence[Any], copies: int = 0) -> list[float]:
    """Seconds for one call of each function on PyTorch's CUDA tensors."""
    import torch

    copies = copies or _copies(sum(tensor.nbytes for tensor in first))
    sets = [first, *([x.detach().clone().requires_grad_(x.requires_grad) for x in first] for _ in range(copies - 1))]

    def record(function: Callable[..., Any]) -> Replay:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                function(*first)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for tensors in sets:
                function(*tensors)

        return functools.partial(_replay_holding, graph.replay, sets)

    with open_device().current():
        stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        return [seconds / copies for seconds in median_seconds(list(map(record, contenders)), stream)]


def _replay_holding(replay: Callable[[], None], *_: object) -> None:
    """A graph does not keep its code and its inputs alive, so they are passed along."""
    replay()


def median_seconds(replays: Sequence[Replay], stream: Any, repeats: int = _REPEATS) -> list[float]:
    samples: list[list[float]] = [[] for _ in replays]
    with contextlib.ExitStack() as stack:
        start, end = events = [call(driver.cuEventCreate, 0) for _ in range(2)]
        for event in events:
            stack.callback(driver.cuEventDestroy, event)
        for _ in range(_WARM_UPS + repeats):
            for replay, times in zip(replays, samples, strict=True):
                call(driver.cuEventRecord, start, stream)
                replay()
                call(driver.cuEventRecord, end, stream)
                call(driver.cuEventSynchronize, end)
                times.append(call(driver.cuEventElapsedTime, start, end) / 1e3)
    return [statistics.median(times[_WARM_UPS:]) for times in samples]
