"""The base of every plugin's resource."""

import rivers as rs
from pydantic import PositiveFloat
from pydantic_settings import SettingsConfigDict


class ToolResource(rs.Resource):
    """A resource that runs a tool. A subclass sets its own `env_prefix`.

    Attributes:
        timeout: Seconds that one run of the tool may take. None is no limit.
        idle_timeout: Seconds that the tool may be silent. None is no limit, since a long query is silent too.
    """

    model_config = SettingsConfigDict(extra="forbid", hide_input_in_errors=True, env_prefix="RIVERS_TOOL_")

    timeout: PositiveFloat | None = None
    idle_timeout: PositiveFloat | None = None
