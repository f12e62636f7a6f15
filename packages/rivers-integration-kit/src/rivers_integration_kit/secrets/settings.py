"""Finds the secrets in settings, by their type, their name or their place in a text."""

import re
from collections.abc import Iterator, Mapping

from pydantic import BaseModel, SecretBytes, SecretStr

from rivers_integration_kit.secrets.secret_encodings import inner_secrets

_SECRET_NAME = re.compile(
    r"pass(word|wd|phrase)|(?<![a-z])pass$|(?<!old)pwd|secret|token(?!iz)|credential|jaas|authorization|cookies?$"
    r"|(api|access|account|certificate|encryption|keystore|private)[._-]?key|(auth|conn|connection)[._-]?str(ing)?$",
    re.IGNORECASE,
)
_ABOUT_A_SECRET = re.compile(
    r"(class|dir|enabled|endpoint|file|location|max_?tokens|method|path|provider|timeout|ttl|type|ur[il])$",
    re.IGNORECASE,
)


def is_secret_name(name: str) -> bool:
    """Whether a setting of this name holds a secret, as `client_secret` does and `token_url` does not."""
    return bool(_SECRET_NAME.search(name)) and not _ABOUT_A_SECRET.search(name)


def secrets_in(value: object, name: str = "") -> Iterator[str]:
    """The secrets in a model, a mapping or a list, however deep.

    Those are each `SecretStr`, each value under a secret's name, and a password inside a URL or a connection string.
    """
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, SecretBytes):
        yield value.get_secret_value().decode(errors="replace")
    elif isinstance(value, BaseModel):
        # A field that is typed as a number is a setting such as `token_limit`. In YAML, a password can be one.
        numbers = {key for key in type(value).model_fields if isinstance(getattr(value, key, None), int | float)}
        yield from secrets_in({key: item for key, item in value if key not in numbers})
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from secrets_in(item, name)
    elif value and isinstance(value, str | int | float) and not isinstance(value, bool):
        yield from [str(value)] if is_secret_name(name) else inner_secrets(str(value))
