"""The base of every plugin's resource."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import rivers as rs
from pydantic import PositiveFloat, model_validator
from pydantic_settings import SettingsConfigDict

from rivers_integration_kit import host


def _hide_from_the_ui(schema: dict[str, Any]) -> None:
    """rivers' launch dialog shows each field's value. Free-form settings and URLs may hold a secret as plain text."""
    for name, field in schema["properties"].items():
        if name.endswith("_url") or any(each.get("type") == "object" for each in field.get("anyOf", [field])):
            field["writeOnly"] = True


class ToolResource(rs.Resource):
    """A resource that runs a tool. A subclass sets its own `env_prefix`.

    Attributes:
        timeout: Seconds that one run of the tool may take. None is no limit.
        idle_timeout: Seconds that the tool may be silent. None is no limit, since a long query is silent too.
    """

    model_config = SettingsConfigDict(
        extra="forbid", hide_input_in_errors=True, env_prefix="RIVERS_TOOL_", json_schema_extra=_hide_from_the_ui
    )

    timeout: PositiveFloat | None = None
    idle_timeout: PositiveFloat | None = None

    @classmethod
    def step_actions(cls, resource_key: str) -> list[rs.AssetAction]:
        """The actions of every step that takes this resource under this name."""
        return []

    @model_validator(mode="after")
    def _reach_the_journal(self) -> Self:
        host.watch_repositories()  # for a tool that runs in a plain asset
        return self


def actions_of_resources(body: Callable[..., Any]) -> list[rs.AssetAction]:
    """Found by the annotations of the body's parameters."""
    actions = []
    for parameter in host.injected_parameters(body):
        kind = parameter.annotation
        if isinstance(kind, str):  # under `from __future__ import annotations`
            kind = getattr(inspect.unwrap(body), "__globals__", {}).get(kind)
        if isinstance(kind, type) and issubclass(kind, ToolResource):
            actions += kind.step_actions(parameter.name)
    return actions
