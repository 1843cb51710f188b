"""The name by which users and tuning files know a dispatch, as in `contraction_bf16_nx1536x384_5d41c0e2`.

Files outlive releases, so a key says only what problem a dispatch solves: its loops, and which of them each access
walks along. It leaves out all names, the arithmetic between the accesses, and the padding and packing of buffers.
Changing what goes into a key orphans every entry that users have saved.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping

from tilewright.dispatch.ir import Dispatch
from tilewright.graph import scalar
from tilewright.graph.scalar import Load
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.loops import Loops
from tilewright.indexing.maps import trip_count

KEY_PATTERN = re.compile(r"(contraction|chain|sweep)_[a-z0-9]+_[0-9nx]+_[0-9a-f]{8}")
_ANY_SIZE = 1009  # stands for every dynamic size, so that their names do not matter
_SHORT_TYPE_NAMES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


def kind_of(dispatch: Dispatch) -> str:
    return "contraction" if dispatch.contraction else "chain" if dispatch.chain else "sweep"


@functools.lru_cache(maxsize=4096)
def key_of(dispatch: Dispatch) -> str:
    reductions = scalar.reductions(*dispatch.values)
    places = {loop: -n for node in reductions for n, loop in enumerate(node.loops, 1)}
    places |= {loop: n for n, loop in enumerate(dispatch.loops, 1)}
    facts = (
        _values(loop.extent for loop in dispatch.loops),
        sorted({(node.combiner, _values(loop.extent for loop in node.loops)) for node in reductions}),
        sorted(_access(load, places) for load in scalar.loads(*dispatch.values)),
        sorted((_access(result.destination, places), result.combiner or "") for result in dispatch.results),
        dispatch.is_ordered,
    )
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]
    dtype = (dispatch.contraction.left if dispatch.contraction else dispatch.results[0].value).dtype
    short_type = re.sub("^[a-z]+", lambda found: _SHORT_TYPE_NAMES.get(found[0], found[0]), str(dtype))
    counts = (trip_count(loops).constant for loops in _sides(dispatch))
    return f"{kind_of(dispatch)}_{short_type}_{'x'.join('n' if x is None else str(x) for x in counts)}_{digest}"


def _sides(dispatch: Dispatch) -> list[Loops]:
    """The loops whose counts make a key readable."""
    if product := dispatch.contraction:
        return [product.batch] * bool(product.batch) + [product.rows, product.columns, product.depth]
    if chain := dispatch.chain:
        return [chain.batch + chain.rows, chain.keys, chain.columns]
    return [dispatch.rows, *(node.loops for node in scalar.reductions(*dispatch.values)[:1])]


def _values(indices: Iterable[Index]) -> tuple[int, ...]:
    return tuple(int(index.evaluate(dict.fromkeys(index.symbols, _ANY_SIZE))) for index in indices)


def _access(load: Load, places: Mapping[Symbol, int]) -> tuple[object, ...]:
    """Its type, its loops and which of them is contiguous, and the extents of its bounds."""
    offset = load.map.indices[0]
    start = {symbol: _ANY_SIZE if symbol.is_size else 0 for symbol in offset.symbols}
    loops = (
        (places.get(x, 0), *_values([x.extent]), bool(offset.evaluate(start | {x: 1}) - offset.evaluate(start) == 1))
        for x in offset.variables
    )
    return str(load.dtype), sorted(loops), sorted(_values(bound.extent for bound in load.map.bounds))
