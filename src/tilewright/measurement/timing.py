"""Times a model beside its peers. The contenders take turns, because a machine's speed drifts."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import devices
from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.measurement.prediction import Work
from tilewright.model import Model

_CPU_ROUNDS = 5
_CPU_TURN_SECONDS = 0.15
_CPU_PAUSE_SECONDS = 0.05  # lets the last contender's threads stop spinning


def time_model(model: Model, inputs: Sequence[Array], peers: Sequence[Callable[..., Any]] = ()) -> list[float]:
    """Seconds for one call of the model, and then of each peer.

    On a CPU it is the least wall time, and peers get the arrays. On a GPU it is the median device time, and peers get
    PyTorch tensors.
    """
    if model.device == devices.SIMULATOR:
        raise Error("the simulator checks results, but says nothing about time; run on hardware to measure")
    if model.device == "cuda":
        from tilewright.measurement.gpu_timing import time_on_gpu

        return time_on_gpu(model, inputs, peers)
    return least_seconds_in_turn([model, *peers], inputs)


def least_seconds_in_turn(contenders: Sequence[Callable[..., Any]], inputs: Sequence[Array] = ()) -> list[float]:
    rounds = [[_least_seconds(contender, inputs) for contender in contenders] for _ in range(_CPU_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _least_seconds(function: Callable[..., Any], inputs: Sequence[Array]) -> float:
    time.sleep(_CPU_PAUSE_SECONDS)
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[0] < _CPU_TURN_SECONDS:
        function(*inputs)
        marks.append(time.perf_counter())
    return min(end - start for start, end in itertools.pairwise(marks))


def floor_seconds(model: Model, operations: int, bytes_moved: int, dtype: DType) -> float:
    return Work(operations, bytes_moved, dtype).floor_seconds(devices.resolve(model.target, model.device)[0])
