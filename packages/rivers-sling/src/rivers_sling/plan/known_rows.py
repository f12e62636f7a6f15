"""Tells at a glance that a piece of a file holds nothing new, so that its values need not be looked at one by one.

The patterns go to pydantic's engine, which takes a few nanoseconds for a character. Python's own would gain little.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import StringConstraints, TypeAdapter

from rivers_sling.plan.file_columns import Profile

_LONGEST_PATTERN = 20_000  # beyond this the engine outgrows its cache, and becomes slower than a look at each value
_SHORT_NUMBER = r"-?(?:0|[1-9][0-9]{0,14})|-?(?:0|[1-9][0-9]{0,6})\.[0-9]{1,6}"
_JSON_TEXT = r'"(?:[^"\\]|\\["/bfnrt]|\\u[0-9a-fA-F]{4})*"'  # no escaped backslash, as in \N


def in_csv(chunk: str, columns: Sequence[Profile | None], delimiter: str) -> bool:
    """Whether it is whole rows of these columns, with no line end inside a value and no value of a new kind."""
    if not columns or None in columns or delimiter not in ",;|\t":
        return False
    text = rf'[^"{delimiter}\r\n\\][^{delimiter}\r\n\\]*|"(?:[^"\r\n\\]|"")*"'
    fields = (
        text if "text" in one.kinds else f'{(known := _known(one))}|"(?:{known})"' for one in filter(None, columns)
    )
    return _matches(rf"(?:{f'[{delimiter}]'.join(f'(?:{field}|)' for field in fields)}\r?\n)*", chunk)


def in_json(chunk: str, like: Iterable[Any], profiles: Mapping[str, Profile] | None, depth: int) -> bool:
    """Whether it is whole records with the keys of those `like` it, no long number, and no value of a new kind.

    Without `profiles`, the records are not flattened, and may hold any value.
    """
    return _matches(rf"(?:[ \t\r\n,]|{_record(like, profiles, depth, '')})*", chunk)


def _record(records: Iterable[Any], profiles: Mapping[str, Profile] | None, depth: int, prefix: str) -> str:
    inner: dict[str, list[Any]] = {}
    for key, value in (item for record in records if isinstance(record, dict) for item in record.items()):
        inner.setdefault(key, []).extend([value] if isinstance(value, dict) else [])
    members = []
    for key in sorted(filter(_is_plain, inner)):
        profile, values = (profiles or {}).get(prefix + key), []
        if profiles is None or (profile and "text" in profile.kinds):
            values += [_JSON_TEXT, _SHORT_NUMBER, "true|false|null"]
        elif profile:
            bare = (one for one in profile.known(most_digits=13) if one.startswith(("-", "true")))
            values += [f'"(?:{_known(profile)})"', *bare, "null"]
        if inner[key] and (depth != 1 or profiles is None):
            values.append(_record(inner[key], profiles, depth - 1, f"{prefix}{key}__"))
        members += [f'"{key}" ?: ?(?:{"|".join(values)})'] if values else []
    return rf"\{{(?:(?:{'|'.join(members)})(?:, ?)?)+\}}"


def _known(profile: Profile) -> str:
    return "|".join([*profile.known(), *filter(_is_plain, [profile.null]), ""])


def _is_plain(text: str) -> bool:
    """Whether it stands for itself, in a pattern and in JSON."""
    return bool(re.fullmatch(r"[\w @-]+", text)) and json.dumps(text)[1:-1] == text


def _matches(pattern: str, chunk: str) -> bool:
    try:
        return len(pattern) <= _LONGEST_PATTERN and _validator(pattern)(chunk) is not None
    except ValueError:
        return False


@functools.lru_cache(maxsize=8)
def _validator(pattern: str) -> Callable[[str], str]:
    matching: Any = Annotated[str, StringConstraints(pattern=rf"\A(?:{pattern})\z")]
    adapter: TypeAdapter[str] = TypeAdapter(matching)
    return adapter.validate_python
