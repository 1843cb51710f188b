"""The one exception type that Tilewright raises on purpose."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """Says what was asked, why it cannot be done, and what would work."""


class VerificationError(Error):
    """A pass produced IR that breaks its own rules: a fault in the compiler, not in the model."""


def verify_that(condition: object, problem: str) -> None:
    if not condition:
        raise VerificationError(f"internal error: {problem}")


@contextlib.contextmanager
def reporting_exhaustion() -> Iterator[None]:
    """For what a model can use up while it is read or compiled, though it is within every limit."""
    try:
        yield
    except MemoryError as error:
        raise Error(f"there is not enough memory to compile the model. {error}".strip()) from None
    except RecursionError as error:
        raise Error("the model nests its ops too deeply for Python's stack; raise sys.setrecursionlimit") from error
