"""What a front end makes of a source."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilewright.graph.ir import Graph
from tilewright.saved.contents import Portable


class Importable(NamedTuple):
    """Neither function depends on the file or the object that the source came as."""

    import_graph: Callable[[Mapping[str, int]], Graph]  # with some sizes fixed
    portable: Callable[[], Portable]
