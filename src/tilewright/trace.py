"""Watches the pipeline: `dump` writes every stage with its time, and TILEWRIGHT_VERIFY=1 verifies every stage."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from tilewright.dispatch.ir import format_calls, verify_calls
from tilewright.errors import Error
from tilewright.graph.text import format_graph, verify_graph
from tilewright.thread.text import format_kernel, verify_kernel
from tilewright.tile.text import format_workgroup, verify_workgroup

T = TypeVar("T")


class Form(NamedTuple):
    format: Callable[[Any], str] = str
    verify: Callable[[Any], None] = lambda _: None


GRAPH = Form(format_graph, verify_graph)
CALLS = Form(format_calls, verify_calls)
TILE = Form(format_workgroup, verify_workgroup)
THREAD = Form(format_kernel, verify_kernel)
TEXT = Form()


class Trace:
    def __init__(self, dump: str | os.PathLike[str] | None) -> None:
        dump = dump or os.environ.get("TILEWRIGHT_DUMP")
        self.folder = Path(dump) if dump else None
        self.verifies = bool(dump) or os.environ.get("TILEWRIGHT_VERIFY") == "1"
        self.started_again()

    def started_again(self) -> Self:
        self.programs: list[Any] = []  # each `Linked`: one, or one for each straight piece between branches and loops
        self._times: list[str] = []
        self._started = time.perf_counter()
        return self

    def __call__(self, stage: str, form: Form, result: T) -> T:
        """Record `result` as what `stage` produced in the time since the last record."""
        if self.folder:
            name = f"{len(self._times):03}-{stage}"
            self._times.append(f"{1e3 * (time.perf_counter() - self._started):9.1f} ms  {name}\n")
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / f"{name}.txt").write_text(form.format(result) + "\n", "utf-8")
                (self.folder / "times.txt").write_text("".join(self._times), "utf-8")
            except OSError as error:
                raise Error(f"cannot write the dump to {str(self.folder)!r}: {error.strerror}") from None
        if self.verifies:
            form.verify(result)
        self._started = time.perf_counter()
        return result


class Recording(Trace):
    """Keeps what every stage produced."""

    def started_again(self) -> Self:
        self.records: list[tuple[str, Form, Any]] = []
        return super().started_again()

    def __call__(self, stage: str, form: Form, result: T) -> T:
        self.records.append((stage, form, result))
        return super().__call__(stage, form, result)
