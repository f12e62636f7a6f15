"""The kit's exceptions."""

from collections.abc import Iterator


class ToolError(RuntimeError):
    """A tool failed. Each plugin has a subclass."""


class ToolTimeout(ToolError, TimeoutError):
    """A tool, or the wait for one, took too long. `RetryOn.TRANSIENT` retries it."""


class BadInput(ToolError):
    """The gate: something that the step reads holds bad data."""


class NoJournal(ToolError):
    """The step cannot reach the storage of its run."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then what it was raised `from`, and so on."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__
