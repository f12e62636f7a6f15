"""Checks the shape of a replication. Sling ignores a key that it does not know, so a slip would change the load."""

import difflib
import enum
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from rivers_sling.definition import document
from rivers_sling.definition.variables import VARIABLE, by_name, is_unquoted_variable

_KEYS = {
    "replication": "source target hooks defaults streams env",
    "stream": """id description mode object select files where primary_key update_key sql tags source_options
        target_options change_capture_options schedule disabled single transforms columns hooks""",
    "source_options": """empty_as_null header flatten fields_per_rec compression format null_if datetime_format
        skip_blank_lines skip_lines delimiter escape quote max_decimals jmespath jq sheet range limit offset chunk_size
        chunk_count chunk_expr encoding columns transforms trim_space""",
    "target_options": """header compression concurrency batch_limit batch_max_duration datetime_format delimiter
        file_max_rows file_max_bytes format max_decimals use_bulk ignore_existing delete_missing add_new_columns
        adjust_column_type column_casing column_typing encoding direct_insert table_keys table_tmp table_ddl pre_sql
        post_sql isolation_level merge_strategy""",
}
_KNOWN = {level: frozenset(keys.split()) for level, keys in _KEYS.items()}
_KINDS: dict[str, type] = {
    **dict.fromkeys(("source", "target", "object", "mode", "sql", "where", "update_key"), str),
    **dict.fromkeys(("defaults", "streams", "env", "hooks", "source_options", "target_options"), dict),
    **dict.fromkeys(("disabled", "single"), bool),
    "tags": list,
}
_NOUNS = {str: "text", dict: "a mapping", bool: "true or false", list: "a list", int: "a number", float: "a number"}


def load(config: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """A checked copy of the replication, in plain dicts and lists."""
    try:
        found = _plain(config if isinstance(config, Mapping) else document.read(Path(config)))
        _check(found)
        if _filled_size(found, by_name(found.get("env") or {})) > document.MAX_BYTES:
            raise ValueError(f"with its variables filled in, it holds more than {document.MAX_BYTES:,} characters")
    except ValueError as error:
        origin = "The replication" if isinstance(config, Mapping) else config
        raise ValueError(f"{origin}: {error}.") from None
    return dict(found)


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > document.MAX_DEPTH:
        raise ValueError(f"it is nested more than {document.MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {_key(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, enum.Enum):
        return _plain(value.value, depth)
    return value if value is None or isinstance(value, int | float | SecretStr) else str(value)


def _key(key: Any) -> str:
    return key if isinstance(key, document.BareKey) else document.as_text(key)


def _check(config: Any) -> None:
    if config is None:
        raise ValueError("it is empty, and needs `source`, `target` and `streams`")
    variables = config["env"] if isinstance(config, dict) and isinstance(config.get("env"), dict) else {}

    def check(section: Any, level: str, path: str) -> None:
        if not isinstance(section, dict):
            raise ValueError(f"{f'`{path[:-1]}`' if path else 'it'} must be a mapping, not {_noun(section)}")
        for key, value in section.items():
            if key not in _KNOWN[level]:
                if meant := _slip_for(key, level):
                    raise ValueError(f"`{path}{key}` is not a key of Sling's. It looks like a slip for `{meant}`")
            elif value is not None and not is_unquoted_variable(value, variables):
                kind = _KINDS.get(key, object)
                if not isinstance(value, kind) and not (key in ("source", "target") and isinstance(value, SecretStr)):
                    raise ValueError(f"`{path}{key}` must be {_NOUNS[kind]}, not {_noun(value)}")
                if key in _KNOWN:
                    check(value, key, f"{path}{key}.")

    check(config, "replication", "")
    if not config.get("streams"):
        raise ValueError("`streams` is missing or empty")
    check(config.get("defaults") or {}, "stream", "defaults.")
    for name, stream in config["streams"].items():
        check({} if stream is None else stream, "stream", f"streams.{name}.")


def _filled_size(value: Any, variables: Mapping[str, Any]) -> int:
    if isinstance(value, str):
        used = VARIABLE.findall(value) if variables else ()
        return len(value) + sum(len(str(variables.get(name, ""))) for name in used)
    items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(_filled_size(item, variables) for item in items)


def _noun(value: Any) -> str:
    return _NOUNS.get(type(value), "text")


@functools.lru_cache(maxsize=1024)
def _slip_for(key: str, level: str) -> str | None:
    """The known key that this one nearly is. A key unlike any other may be from a newer Sling."""
    typed = key.lower().replace("-", "_")
    for known in sorted(_KNOWN[level]):
        one_letter_off = len(typed) == len(known) > 2 and sum(a != b for a, b in zip(typed, known, strict=True)) == 1
        if one_letter_off or sorted(typed) == sorted(known):
            return known
    return next(iter(difflib.get_close_matches(typed, _KNOWN[level], n=1, cutoff=0.85)), None)
