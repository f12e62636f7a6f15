"""Fills in `{name}`: the replication's own variables, and the partition's."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime, time
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.definition.config import is_unquoted_variable
from rivers_sling.definition.document import as_text, typed

VARIABLE = re.compile(r"\{([^{}\s]+)\}")
PARTITION_VARIABLE = re.compile(r"\{partition_(?:key|start|end)\}")

_BARE_REFERENCE = re.compile(r"(?<!\$)\$([A-Za-z_]\w*)", re.ASCII)
_SQL_PARTS = re.compile(r"""(--[^\n]*|/\*.*?\*/|"[^"]*"|'[^']*')""", re.DOTALL)
_SQL_KEYS = ("sql", "where", "select", "pre_sql", "post_sql", "table_ddl", "query")
_IN_SQL_STRING = re.compile(r"[^\\{}\x00]*")  # Sling would take braces for a variable
_IN_SQL_CODE = re.compile(r"\w+(?:[-:.]\w+)*")
_IN_TABLE_NAME = re.compile(r"[\w:+@=|-]+")
_IN_PATH = re.compile(r"(?!\.+$)[\w:+@=|&'. -]+")


class Text(str):
    """A value given for one run. Between single quotes in SQL it stays a value, whatever it holds."""

    __slots__ = ()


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


def fill(value: Any, variables: Mapping[str, Any], key: str = "") -> Any:
    """Replace these variables in nested keys and values. Others, such as `{stream_table}`, are left to Sling."""
    if not variables:
        return value
    if is_unquoted_variable(value, variables):
        given = variables[next(iter(value))]
        return typed(str(given)) if isinstance(given, str) else given
    if isinstance(value, dict):
        return {fill(name, variables): fill(item, variables, name) for name, item in value.items()}
    if isinstance(value, list):
        return [fill(item, variables, key) for item in value]
    if not isinstance(value, str) or "{" not in value:
        return value

    def filled(part: str) -> str:
        def replace(found: re.Match[str]) -> str:
            given = variables.get(found[1], found[0])
            in_string = key in _SQL_KEYS and part.startswith("'") and isinstance(given, Text)
            return _sql_string(found[0], given) if in_string else as_text(given)

        return VARIABLE.sub(replace, part)

    return "".join(map(filled, _SQL_PARTS.split(value)))


def partition_variables(value: Any) -> set[str]:
    """The partition's variables that a value uses, with their braces."""
    return set(PARTITION_VARIABLE.findall(str(value)))


def partition_values(partition: kit.Partition | None) -> dict[str, str]:
    if partition is None:
        return {}
    values = {"{partition_key}": partition.key}
    if partition.start and partition.end:
        # As text, in SQLite, `2024-03-01` sorts before `2024-03-01 00:00:00`. So whole days go without a time.
        whole_days = partition.start.time() == partition.end.time() == time()

        def spell(instant: datetime) -> str:
            return str(instant.date() if whole_days else instant)

        values |= {"{partition_start}": spell(partition.start), "{partition_end}": spell(partition.end)}
    return values


def in_sql(sql: str, values: Mapping[str, str]) -> str:
    """Put the partition into SQL, so that a key stays a value whatever it holds."""

    def filled(part: str) -> str:
        if part.startswith(("--", "/*")):
            return part
        if part.startswith("'"):
            escaped = {name: _sql_string(name, values[name]) for name in partition_variables(part) & values.keys()}
            return _put(part, escaped, _IN_SQL_STRING, "an SQL string")
        return _put(part, values, _IN_SQL_CODE, "SQL without single quotes around it")

    return "".join(map(filled, _SQL_PARTS.split(sql)))


def in_name(name: str, values: Mapping[str, str], *, is_path: bool) -> str:
    """Put the partition into a stream's name or an object, so that a key cannot point at another table or folder."""
    values = {key: value if key == "{partition_key}" else value.replace(" ", "T") for key, value in values.items()}
    return _put(name, values, *((_IN_PATH, "a path") if is_path else (_IN_TABLE_NAME, "a table's name")))


def in_settings(value: Any, values: Mapping[str, str], *, to_files: bool, key: str = "") -> Any:
    """Put the partition into nested settings, each by the rule for its kind."""
    if isinstance(value, dict):
        return {name: in_settings(item, values, to_files=to_files, key=name) for name, item in value.items()}
    if isinstance(value, list):
        return [in_settings(item, values, to_files=to_files, key=key) for item in value]
    if not isinstance(value, str) or key == "description":
        return value
    if key in ("object", "table_tmp"):
        return in_name(value, values, is_path=to_files)
    return in_sql(value, values) if key in _SQL_KEYS else _put(value, values, _IN_PATH, f"`{key}`")


def _sql_string(name: str, value: str) -> str:
    if re.search(r"\\('|$)", value):  # to some databases, that backslash escapes the quote
        raise ValueError(f"{name} has a backslash before a quote, which cannot safely stand in an SQL string")
    return value.replace("'", "''")


def _put(text: str, values: Mapping[str, str], allowed: re.Pattern[str], place: str) -> str:
    def replace(found: re.Match[str]) -> str:
        if found[0] not in values:
            raise ValueError(f"{found[0]} has no value, since the run's partition is not a window of time")
        value = values[found[0]]
        if found[0] == "{partition_key}" and not allowed.fullmatch(value):
            raise ValueError(f"{found[0]} is {value!r}, which cannot safely stand in {place}")
        return value

    return PARTITION_VARIABLE.sub(replace, text)
