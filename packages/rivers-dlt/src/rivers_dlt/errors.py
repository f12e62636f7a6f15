"""The plugin's exceptions, and what dlt's own mean."""

import errno

from dlt.common.exceptions import SignalReceivedException
from dlt.extract.incremental.exceptions import IncrementalCursorInvalidCoercion

import rivers_integration_kit as kit


class DltError(kit.ToolError):
    """Some outputs were not loaded. The message names each, and `__cause__` is dlt's exception."""


class OutOfTime(kit.ToolTimeout):
    """The step's own `timeout` is over, and not that of a tool which one resource runs."""


class Refused(ValueError):
    """Going on would lose or double rows."""

    def __init__(self, reason: str, resource: str | None = None) -> None:
        super().__init__(reason)
        self.resource_name = resource


def is_interrupt(error: BaseException) -> bool:
    return any(isinstance(cause, KeyboardInterrupt | SignalReceivedException) for cause in kit.causes(error))


def culprit_of(error: BaseException) -> str | None:
    """The resource that dlt blames."""
    names = (getattr(cause, field, None) for cause in kit.causes(error) for field in ("pipe_name", "resource_name"))
    return next(filter(None, names), None)


def table_of(error: BaseException) -> str | None:
    """The table that dlt was working on. It is a good guess at the one that is at fault, and no more."""
    jobs = (getattr(cause, "job_id", None) for cause in kit.causes(error))
    return next((str(job).split(".")[0] for job in jobs if job), None)


def is_of_the_machine(error: BaseException) -> bool:
    """Whether it says nothing about the rows, as a full disk does not."""
    return any(
        # EOVERFLOW comes from a number that is too large for a date.
        isinstance(cause, MemoryError) or (isinstance(cause, OSError) and cause.errno not in (None, errno.EOVERFLOW))
        for cause in kit.causes(error)
    )


def raise_if_stop(error: BaseException) -> None:
    """dlt wraps Ctrl-C, and the step's timeout, in the same exception as any failure."""
    if is_interrupt(error):
        raise KeyboardInterrupt from error
    for cause in kit.causes(error):
        if isinstance(cause, OutOfTime):
            raise kit.ToolTimeout(str(cause)) from None


def reason_of(error: BaseException) -> str:
    """What went wrong, without the advice on pending packages that dlt adds and that does not hold here."""
    inner = getattr(error, "exception", error)
    # A job's own message is a traceback.
    if (cause := getattr(inner, "client_exception", None)) is not None:
        return f"Loading {table_of(error)} failed. {type(cause).__name__}: {cause}"
    reason = str(inner) if isinstance(inner, Refused) else f"{type(inner).__name__}: {inner}"
    if any(isinstance(cause, IncrementalCursorInvalidCoercion) for cause in kit.causes(error)):
        reason += "\nGive the cursor an initial_value that looks like the rows' values."
    return reason
