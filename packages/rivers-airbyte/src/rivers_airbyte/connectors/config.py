"""A connector's config: what the user gave, with the changes that the connector has announced since.

A connector that spends a single-use token announces the next one. Its next call may be in another process, so the
changes are kept in a private file that lasts as long as the main process.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import rivers_integration_kit as kit
from rivers_airbyte.run import worker_cache

Json = dict[str, Any]
GivenConfig = Mapping[str, Any] | Callable[[], Mapping[str, Any]]


class Config:
    """For one call of a connector. The masker learns its secrets; `secret_keys` are those that the spec names."""

    def __init__(self, given: GivenConfig, secret_keys: Sequence[str], masker: kit.Masker) -> None:
        self._secret_keys, self._masker = secret_keys, masker
        self.given: Json = kit.resolve(dict(given() if callable(given) else given), masker)
        self._key, self._changes = ("changes", self.given), dict[str, Any]()
        masker.add_from(self.given)
        masker.add(*_secrets_in(self.given, secret_keys))
        self._learn(json.loads(worker_cache.read(self._key) or "{}"))

    @property
    def current(self) -> Json:
        return self.given | self._changes

    def change(self, changes: Json) -> None:
        self._learn(changes)
        worker_cache.write(self._key, json.dumps(self._changes))

    def _learn(self, changes: Json) -> None:
        self._changes |= changes
        # What a connector changes is a credential, whatever its spec says.
        new = set(_secrets_in(changes, (), True)) - set(_secrets_in(self.given, (), True))
        self._masker.add(*new)


def secret_keys(schema: Any) -> Iterator[str]:
    """The names of the properties that a connector's spec marks as secret, however deep."""
    for key, inner in _children(schema):
        if isinstance(inner, dict) and inner.get("airbyte_secret"):
            yield key
        yield from secret_keys(inner)


def _secrets_in(config: Any, keys: Sequence[str], inside_secret: bool = False) -> Iterator[str]:
    if inside_secret and type(config) in (str, int):
        yield str(config)
    for key, inner in _children(config):
        yield from _secrets_in(inner, keys, inside_secret or key in keys)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list):
        yield from (("", item) for item in value)
