"""Fills in the replication's own variables, written `{name}`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from rivers_sling.definition.document import as_text, typed

VARIABLE = re.compile(r"\{([^{}\s]+)\}")

_BARE_REFERENCE = re.compile(r"(?<!\$)\$([A-Za-z_]\w*)", re.ASCII)


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy of nested lists and dicts, with each string changed."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def with_braces(env: Mapping[str, Any]) -> dict[str, Any]:
    """In `env`, Sling also takes `$VAR` for a reference."""
    return dict(map_text(dict(env), lambda text: _BARE_REFERENCE.sub(r"${\1}", text)))


def by_name(env: Mapping[str, Any]) -> dict[str, Any]:
    return {as_text(name): value for name, value in env.items()}


def is_unquoted_variable(value: Any, variables: Mapping[str, Any]) -> bool:
    """`limit: {rows}` is a mapping to YAML. Sling replaces the variable before it looks."""
    return isinstance(value, dict) and list(value.values()) == [None] and next(iter(value)) in variables


def unquoted_value(value: Mapping[str, Any], variables: Mapping[str, Any]) -> Any:
    given = variables[next(iter(value))]
    return typed(given) if isinstance(given, str) else given


def fill(value: Any, variables: Mapping[str, Any]) -> Any:
    """Replace these variables in nested keys and values. Others, such as `{stream_table}`, are left to Sling."""
    if not variables:
        return value
    if is_unquoted_variable(value, variables):
        return unquoted_value(value, variables)
    if isinstance(value, dict):
        return {fill(name, variables): fill(item, variables) for name, item in value.items()}
    if isinstance(value, list):
        return [fill(item, variables) for item in value]
    if not isinstance(value, str) or "{" not in value:
        return value
    return VARIABLE.sub(lambda found: as_text(variables.get(found[1], found[0])), value)
