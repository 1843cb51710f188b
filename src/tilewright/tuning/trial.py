"""One dispatch as a program of its own, so that its configs can be checked and timed against each other."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilewright import devices
from tilewright.config.cost import Sizes
from tilewright.config.lowering import LoweringConfig
from tilewright.dispatch.ir import Bundle, Call, Dispatch, buffer_of
from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Graph, Input, Tensor
from tilewright.indexing.expression import ZERO, Index
from tilewright.measurement.inputs import random_inputs
from tilewright.measurement.profile import Profiler
from tilewright.measurement.verification import verify_alike
from tilewright.pipeline import Options, compile_calls
from tilewright.program import Signature
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.targets import Target
from tilewright.trace import Trace
from tilewright.tuning.contest import Timer

_MOST_CHECKED = 1 << 20  # elements of each result
_MOST_REPEATS, _SAMPLE_SECONDS = 8, 2e-3


def can_run_alone(dispatch: Dispatch) -> bool:
    """Random indices may be out of range, and an update needs what earlier dispatches stored."""
    if isinstance(dispatch, Bundle):
        return False
    loads = scalar.loads(*dispatch.values)
    is_updating = any(x.combiner or x.lookups for x in dispatch.results)
    return not is_updating and not any(load.lookups or buffer_of(load) in dispatch.written for load in loads)


class Contender:
    def __init__(self, config: LoweringConfig, binding: Binding, device: str) -> None:
        self.config, self.binding = config, binding
        self.run = functools.partial(devices.load(device, binding.program).run, binding)


class Trial:
    """On a CPU a short dispatch runs several times in a row, each on its own copy of the weights, as layers would."""

    def __init__(self, call: Call, target: Target, device: str, sizes: Sizes, expected_seconds: float) -> None:
        self._dispatch, self._target, self._device, self._sizes = call.dispatch, target, device, sizes
        repeats = max(1, min(_MOST_REPEATS, int(_SAMPLE_SECONDS / expected_seconds))) if target.is_cpu else 1
        shared = {x: Input(x.name, x.dtype, x.shape) for x in call.dispatch.parameters}
        weights = {x: tensor.array.reshape(-1) for x, tensor in call.arguments.items() if isinstance(tensor, Constant)}
        copies = [{x: Input(x.name, x.dtype, (ZERO + y.size,)) for x, y in weights.items()} for _ in range(repeats)]
        self._calls = [Call(call.name, call.dispatch, {**shared, **own}) for own in copies]
        self._weights = {own[x]: arrays.aligned_copy(array) for own in copies for x, array in weights.items()}
        self._random = [x for buffer, x in shared.items() if buffer not in call.dispatch.written | weights.keys()]
        self._random.append(Input("sizes", DType.UINT8, (ZERO, *sizes)))
        outputs: dict[str, Tensor] = {x.buffer.name: shared[x.buffer] for x in call.dispatch.results}
        self._graph = Graph((*self._random, *self._weights), outputs)
        self._seeds = itertools.count()

    def contender(self, config: LoweringConfig) -> Contender:
        options = Options(self._target, simulated=self._device == devices.SIMULATOR)
        program = compile_calls(self._graph, self._calls, options, Trace(None), config)
        if not (binding := Binding(program, tuple(self._sizes[symbol] for symbol in program.sizes))).applies:
            raise Error("its indices are too narrow for these sizes")
        return Contender(config, binding, self._device)

    def inputs(self) -> list[Array]:
        """New ones each time, so that what an earlier run left in memory is never right."""
        shapes = (tuple(ZERO + self._value(extent) for extent in x.shape) for x in self._random)
        signatures = [Signature(x.name, x.dtype, shape) for x, shape in zip(self._random, shapes, strict=True)]
        return [*random_inputs(signatures, seed=next(self._seeds)), *self._weights.values()]

    def _value(self, index: Index) -> int:
        return int(index.evaluate(self._sizes))

    def check(self, contender: Contender, reference: Contender) -> None:
        """Raises an error if they differ. Only what the dispatch stores counts, as the rest of a buffer is padding."""
        inputs, names = self.inputs(), self._graph.outputs
        found, expected = (dict(zip(names, x.run(inputs), strict=True)) for x in (contender, reference))
        types = {node.dtype for node in scalar.walk(*self._dispatch.values)}
        for result, places in zip(self._dispatch.results, self._places, strict=True):
            name = result.buffer.name
            verify_alike(found[name][places], expected[name][places], places, types)

    @functools.cached_property
    def _places(self) -> list[Array]:
        """For each result, the offsets of all its elements, or of a random sample and the last."""
        places = []
        for result in self._dispatch.results:
            loops = sorted(result.offset.variables, key=str)
            shape = [self._value(loop.extent) for loop in loops]
            if (count := math.prod(shape)) <= _MOST_CHECKED:
                flat = np.arange(count)
            else:
                flat = np.sort(np.append(np.random.default_rng(0).integers(count, size=_MOST_CHECKED), count - 1))
            at = dict(zip(loops, np.unravel_index(flat, shape) if loops else (), strict=True))
            places.append(np.atleast_1d(result.offset.evaluate({**self._sizes, **at})))
        return places

    def timers(self, contenders: Sequence[Contender]) -> list[Timer]:
        inputs = self.inputs()
        if self._device == "cuda":
            from tilewright.measurement.gpu_timing import timer_on_gpu

            return [timer_on_gpu(x.binding, inputs) for x in contenders]

        def seconds(profiler: Profiler) -> float:
            return float(profiler.sample(inputs).sum()) / len(self._calls)

        return [functools.partial(seconds, Profiler(x.binding, self._device)) for x in contenders]
