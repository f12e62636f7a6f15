"""`${VAR}` and `$<VAR>`, resolved in the process that runs the tool."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from pydantic import SecretStr

from rivers_integration_kit.secrets.masker import Masker
from rivers_integration_kit.secrets.settings import is_secret_name, secrets_in

_REFERENCE = re.compile(r"\$(?P<literal>\$)?(?:\{(?P<braced>[A-Za-z_]\w*)\}|<(?P<angled>[A-Za-z_]\w*)>)", re.ASCII)
# `;name=` starts JDBC's properties, which are not percent-encoded and may hold an `@`.
_URL = re.compile(r"[A-Za-z][\w+.:-]*://(?:(?P<login>(?:(?!;\w+=)[^/?#])*)@)?[^?#]*(?:\?(?P<query>.*))?")
_ENCODED = re.compile(r"(?:[\w.~-]|%[0-9A-Fa-f]{2})*", re.ASCII)
_ENCODED_LOGIN = re.compile(r"(?:[\w.~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*", re.ASCII)


def resolve(value: Any, masker: Masker, env: Mapping[str, str] = os.environ) -> Any:
    """Replace the references in a string, or in nested lists and dicts, and unwrap each `SecretStr`.

    `$${VAR}` and `$$<VAR>` give the reference itself. A value that lands in the login or the query of a URL is
    percent-encoded, unless it already is. The masker learns every value and every `SecretStr`. A value is a secret
    when its variable, its field or its place in the text says so. Any other is masked only as a whole word.

    Raises:
        ValueError: Names every variable that is not set.
    """
    unset: set[str] = set()

    def replace(is_secret: bool, reference: re.Match[str]) -> str:
        if reference["literal"]:
            return reference[0][1:]
        name = reference["braced"] or reference["angled"]
        if name not in env:
            unset.add(name)
            return ""
        in_secret_place = any(reference[0] in part for part in secrets_in(reference.string))
        (masker.add if is_secret or in_secret_place or is_secret_name(name) else masker.add_word)(env[name])
        return _encode_for_url(env[name], reference, masker)

    def walk(item: Any, is_secret: bool = False) -> Any:
        if isinstance(item, SecretStr):
            text = walk(item.get_secret_value(), True)
            masker.add(text)
            return text
        if isinstance(item, str):
            return _REFERENCE.sub(functools.partial(replace, is_secret), item)
        if isinstance(item, Mapping):
            return {key: walk(inner, is_secret or is_secret_name(str(key))) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [walk(inner, is_secret) for inner in item]
        return item

    resolved = walk(value)
    if unset:
        raise ValueError(
            f"Environment variables are not set: {', '.join(sorted(unset))}. Set them where the step runs, "
            "or double the $ to keep a reference as text."
        )
    return resolved


def _encode_for_url(value: str, reference: re.Match[str], masker: Masker) -> str:
    url, start = _URL.match(reference.string), reference.start()
    if url and url.start("login") <= start < url.end("login"):
        # A reference that is the whole login may hold `user:password`.
        parts = value.split(":", 1) if url["login"] == reference[0] else [value]
        masker.add(parts[-1])
        return ":".join(part if _ENCODED_LOGIN.fullmatch(part) else quote(part, safe="") for part in parts)
    if url and url.start("query") < start < url.end("query") and reference.string[start - 1] == "=":
        return value if _ENCODED.fullmatch(value) else quote(value, safe="")
    return value
