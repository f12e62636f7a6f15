"""The plugin's exceptions."""

import rivers_integration_kit as kit

INSTALL_DLT = "pip install dlt"


class AirbyteError(kit.ToolError):
    """A request to Airbyte, a sync or a connector failed."""


class AirbyteTimeout(AirbyteError, kit.ToolTimeout):
    """A sync had not ended when `timeout` or `poll_timeout` passed."""


class RequestFailed(AirbyteError):
    """One request failed.

    Attributes:
        status: The HTTP status, or None when there was no usable reply.
        transient: Another try may work.
        maybe_done: Airbyte may have done the work all the same.
        retry_after: The seconds that Airbyte asked us to wait.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        *,
        transient: bool = False,
        maybe_done: bool = False,
        retry_after: float = 0,
    ) -> None:
        super().__init__(message)
        self.status, self.transient, self.maybe_done, self.retry_after = status, transient, maybe_done, retry_after
