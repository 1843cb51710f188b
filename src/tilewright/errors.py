"""The one exception type that Tilewright raises on purpose."""


class Error(Exception):
    """Says what was asked, why it cannot be done, and what would work."""


class VerificationError(Error):
    """A pass produced IR that breaks its own rules: a fault in the compiler, not in the model."""


def verify_that(condition: object, problem: str) -> None:
    if not condition:
        raise VerificationError(f"internal error: {problem}")
