"""Puts the values of one run, its partition and `env=`, into a stream. A value stays a value whatever it holds."""

import bisect
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from rivers_sling.definition.document import as_text
from rivers_sling.definition.tables import table_of
from rivers_sling.definition.variables import VARIABLE, is_unquoted_variable, unquoted_value
from rivers_sling.plan import sql
from rivers_sling.plan.loads import Load, Route

_SOURCE_SQL = ("sql", "where", "select", "chunk_expr")
_TARGET_SQL = ("pre_sql", "post_sql", "table_ddl", "query", "columns")
# Sling builds SQL from these, and escapes nothing.
_PARTS_OF_SQL = ("range", "update_key", "primary_key", "table_keys")
_BOUNDS = ("partition_start", "partition_end")  # we spell these ourselves
_SLING_WOULD_FILL = re.compile(r"\{(?!partition_)[\w.]+\}|\x00")
_IN_SQL_CODE = re.compile(r"-?\w+(?:[-:.]\w+)*|-?[\d.]+(?:, ?-?[\d.]+)*")
_IN_TABLE_NAME = re.compile(r"[\w:+@=|-]+")
_IN_PATH = re.compile(r"(?!\.+$)[\w:+@=|&'. -]+")
_WITHOUT_QUOTES = re.compile(r"[^'\"`\\;(){}]*")


def in_load(load: Load, values: Mapping[str, Any], route: Route) -> Load:
    """The load with these variables replaced.

    Raises:
        ValueError: A value is not safe where it is used.
    """
    if route.source.is_files or table_of(load.name):
        name = _in_name(load.name, values, is_path=route.source.is_files)
    else:
        name = _in_sql(load.name, values, route.source.type)
    return dataclasses.replace(load, name=name, settings=in_settings(dict(load.settings), values, route))


def in_settings(value: Any, values: Mapping[str, Any], route: Route, key: str = "") -> Any:
    """Nested settings with these variables replaced, each by the rule for its key."""
    if is_unquoted_variable(value, values):
        return unquoted_value(value, values)
    if isinstance(value, dict):
        holds_columns = key in ("columns", "table_keys")
        return {
            in_settings(name, values, route, key): in_settings(item, values, route, key if holds_columns else name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [in_settings(item, values, route, key) for item in value]
    if not isinstance(value, str) or key == "description" or values.keys().isdisjoint(VARIABLE.findall(value)):
        return value
    if key in ("object", "table_tmp"):
        return _in_name(value, values, is_path=route.target.is_files)
    if key in (*_SOURCE_SQL, *_TARGET_SQL):
        return _in_sql(value, values, (route.source if key in _SOURCE_SQL else route.target).type)
    return _put(value, values, f"`{key}`", _IN_PATH, _WITHOUT_QUOTES if key in _PARTS_OF_SQL else None)


def _in_sql(text: str, values: Mapping[str, Any], kind: str) -> str:
    if values.keys().isdisjoint(VARIABLE.findall(text)):
        return text
    if (whole := VARIABLE.fullmatch(text)) and whole[1] != "partition_key":  # the caller gives the SQL itself
        return as_text(values[whole[1]])
    words = sql.tokens(VARIABLE.sub(lambda found: "x" * len(found[0]) if found[1] in values else found[0], text), kind)

    def replace(found: re.Match[str]) -> str:
        if found[1] not in values:
            return found[0]
        value = as_text(values[found[1]])
        at = bisect.bisect_right(words, found.start(), key=lambda word: word.start)
        if not at or words[at - 1].end < found.start():
            return found[0].strip("{}")  # in a comment, where Sling would fill it in unescaped
        word = words[at - 1]
        if word.token_type.name.endswith("STRING") and text[word.start : word.end + 1].endswith("'"):
            return _in_string(found, value, kind)
        if found[1] not in _BOUNDS and (
            not _IN_SQL_CODE.fullmatch(value) or text[found.start() - 1] + value[0] == "--"
        ):
            raise _unsafe(found, value, "SQL without single quotes around it")
        return value

    return VARIABLE.sub(replace, text)


def _in_string(found: re.Match[str], value: str, kind: str) -> str:
    # Whether a backslash escapes the quote after it can hang on a setting of the server.
    after_backslash = found.string[: found.start()].endswith("\\")
    if _SLING_WOULD_FILL.search(value) or re.search(r"\\('|$)", "\\" * after_backslash + value):
        raise _unsafe(found, value, "an SQL string")
    return (value.replace("\\", "\\\\") if sql.escapes_with_backslash(kind) else value).replace("'", "''")


def _in_name(name: str, values: Mapping[str, Any], *, is_path: bool) -> str:
    """A partition's key cannot point at another table or folder. `env=` may, but cannot turn a name into SQL."""
    values = {key: value.replace(" ", "T") if key in _BOUNDS else value for key, value in values.items()}
    if is_path:
        return _put(name, values, "a path", _IN_PATH, None)
    whole = VARIABLE.fullmatch(name)
    if whole and whole[1] != "partition_key" and table_of(given := as_text(values.get(whole[1]))):
        return given
    return _put(name, values, "a table's name", _IN_TABLE_NAME, re.compile(r"[\w$:+@=|.*?-]*"))


def _put(
    text: str, values: Mapping[str, Any], place: str, for_key: re.Pattern[str], for_env: re.Pattern[str] | None
) -> str:
    def replace(found: re.Match[str]) -> str:
        if found[1] not in values:
            return found[0]
        value, allowed = as_text(values[found[1]]), for_key if found[1] == "partition_key" else for_env
        if allowed and not allowed.fullmatch(value):
            raise _unsafe(found, value, place)
        return value

    return VARIABLE.sub(replace, text)


def _unsafe(found: re.Match[str], value: str, place: str) -> ValueError:
    return ValueError(f"{found[0]} is {value!r}, which cannot safely stand in {place}")
