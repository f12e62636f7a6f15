"""The secrets that this process has seen in onETL's models and in the resource."""

from typing import Any

import pydantic

import rivers_integration_kit as kit
from rivers_onetl.compat import masking

# One for the process, as are the JVM and the libraries' loggers.
masker = kit.Masker()
_known: set[str] = set()
_words: set[str] = set()


def install() -> None:
    masking.install(masker, learn)


def learn(value: object) -> None:
    """Hide the secrets in these models or mappings from now on."""
    _known.update(found := list(kit.secrets_in(value)))
    masker.add(*found)


def teach(other: kit.Masker) -> None:
    """Give a step's masker all that this process has seen."""
    other.add(*_known)
    for word in list(_words):
        other.add_word(word)


def resolved(value: Any) -> Any:
    """`kit.resolve`, with the values that it reads hidden from now on."""
    return kit.resolve(value, _Learner())


class _Learner(kit.Masker):
    def add(self, *secrets: str) -> None:
        learn([pydantic.SecretStr(secret) for secret in secrets])

    def add_word(self, value: str) -> None:
        _words.add(value)
        masker.add_word(value)
