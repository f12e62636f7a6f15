"""The plugin's exceptions, and what dlt's own mean."""

from dlt.common.exceptions import SignalReceivedException
from dlt.extract.incremental.exceptions import IncrementalCursorInvalidCoercion
from dlt.normalize.exceptions import NormalizeJobFailed

import rivers_integration_kit as kit


class DltError(kit.ToolError):
    """Some outputs were not loaded. The message names each, and `__cause__` is dlt's exception."""


class Refused(ValueError):
    """Going on would lose or double rows."""

    def __init__(self, reason: str, resource: str | None = None) -> None:
        super().__init__(reason)
        self.resource_name = resource


def is_interrupt(error: BaseException) -> bool:
    """dlt wraps Ctrl-C in the same exception as any failure."""
    return any(isinstance(cause, KeyboardInterrupt | SignalReceivedException) for cause in kit.causes(error))


def culprit_of(error: BaseException) -> str | None:
    """The resource that dlt blames."""
    names = (getattr(cause, field, None) for cause in kit.causes(error) for field in ("pipe_name", "resource_name"))
    return next(filter(None, names), None)


def table_of(error: BaseException) -> str | None:
    """The table whose rows dlt could not normalize."""
    jobs = (cause.job_id for cause in kit.causes(error) if isinstance(cause, NormalizeJobFailed) and cause.job_id)
    return next((job.split(".")[0] for job in jobs), None)


def reason_of(error: BaseException) -> str:
    """What went wrong, without the advice on pending packages that dlt adds and that does not hold here."""
    inner = getattr(error, "exception", error)
    reason = str(inner) if isinstance(inner, Refused) else f"{type(inner).__name__}: {inner}"
    if any(isinstance(cause, IncrementalCursorInvalidCoercion) for cause in kit.causes(error)):
        reason += "\nGive the cursor an initial_value that looks like the rows' values."
    return reason
