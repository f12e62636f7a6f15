"""Tells the kit's masker which of onETL's values are secrets, and puts it where onETL would print them."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
from onetl.base import BaseConnection
from onetl.impl import BaseModel, GenericOptions
from pydantic_core import InitErrorDetails, PydanticCustomError

import rivers_integration_kit as kit

_LIBRARIES = ("etl_entities", "onetl", "paramiko", "py4j")

# One for the process, as are the JVM and the libraries' loggers.
masker = kit.Masker()
_known: set[str] = set()


def learn(value: object) -> list[str]:
    """Hide the secrets in these models or mappings from now on. Returns all that this process has seen."""
    _known.update(found := list(_secrets(value)))
    masker.add(*found)
    return list(_known)


def resolved(value: Any) -> Any:
    """`kit.resolve`, with the values that it reads hidden from now on."""
    return kit.resolve(value, _Learner())


class _Learner(kit.Masker):
    def add(self, *secrets: str) -> None:
        learn([pydantic.SecretStr(secret) for secret in secrets])


def _secrets(value: object, name: str = "") -> Iterator[str]:
    """onETL types a connection's own password as a secret, but not those in `extra` or in options."""
    if isinstance(value, pydantic.SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, str) and kit.is_secret_name(name):
        yield value
    elif isinstance(value, pydantic.BaseModel | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else value:
            yield from _secrets(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, name)


def install() -> None:
    _mask_log_records()
    _hide_validation_input()
    for logger in map(logging.getLogger, _LIBRARIES):
        # rivers records every logger from INFO up, which would be three lines for each file and one for each JVM event.
        logger.setLevel(logger.level or logging.WARNING)


def _mask_log_records() -> None:
    # A filter would not do: it is not inherited, and these libraries have a logger in every module.
    make_record = logging.getLogRecordFactory()

    def masked_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.name and record.name.partition(".")[0] in _LIBRARIES:
            masker.filter(record)
        return record

    logging.setLogRecordFactory(masked_record)


def _hide_validation_input() -> None:
    validate = BaseModel.__init__

    def initialize(self: BaseModel, /, **data: Any) -> None:
        if isinstance(self, BaseConnection | GenericOptions):
            learn(data)
        try:
            return validate(self, **data)
        except pydantic.ValidationError as error:
            # pydantic quotes the input with its middle cut out, and no masker knows half a password.
            faults = [_without_input(fault) for fault in error.errors()]
            hidden = pydantic.ValidationError.from_exception_data(error.title, faults, hide_input=True)
        raise hidden

    vars(initialize)["__pydantic_base_init__"] = True  # or pydantic would route nested validation through it
    BaseModel.__init__ = initialize  # type: ignore[assignment]


def _without_input(fault: Mapping[str, Any]) -> InitErrorDetails:
    kind = PydanticCustomError(fault["type"], masker.mask(fault["msg"]))
    return InitErrorDetails(type=kind, loc=fault["loc"], input=None)
