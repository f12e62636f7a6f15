"""Puts the masker where onETL would print a secret, and proves that it works there."""

import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

import onetl.log
import pydantic
from onetl.base import BaseConnection
from onetl.connection.file_connection.file_connection import FileConnection
from onetl.impl import BaseModel, GenericOptions
from pydantic_core import InitErrorDetails, PydanticCustomError

import rivers_integration_kit as kit
from rivers_onetl.compat.versions import ONETL

_LIBRARIES = ("etl_entities", "onetl", "paramiko", "py4j")
_CANARY = "canary-8d1f"

_installing = threading.Lock()

Learn = Callable[[object], object]


def install(masker: kit.Masker, learn: Learn) -> None:
    """Put in each hook that is not there, such as one that another library has replaced. `learn` feeds the masker."""
    with _installing:
        masker.add(_CANARY)
        if not _logs_are_masked():
            _mask_log_records(masker)
        if not _input_is_hidden():
            _hide_validation_input(masker, learn)
        if not (_logs_are_masked() and _input_is_hidden()):
            raise ONETL.lapsed("mask secrets")


def _logs_are_masked() -> bool:
    logger = getattr(onetl.log, "onetl_log", None)
    if not isinstance(logger, logging.Logger):
        return False
    return _CANARY not in logger.makeRecord(logger.name, logging.INFO, "", 0, "%s", (_CANARY,), None).getMessage()


class _Probe(FileConnection):
    """A connection that needs no client library."""


_Probe.__abstractmethods__ = frozenset()


def _input_is_hidden() -> bool:
    try:
        _Probe(password=_CANARY)  # type: ignore[abstract, call-arg]
    except ValueError as error:
        return _CANARY not in str(error)
    return False


def _mask_log_records(masker: kit.Masker) -> None:
    # A filter would not do: it is not inherited, and these libraries have a logger in every module.
    make_record = logging.getLogRecordFactory()

    def masked_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.name and record.name.partition(".")[0] in _LIBRARIES:
            masker.filter(record)
        return record

    logging.setLogRecordFactory(masked_record)
    for logger in map(logging.getLogger, _LIBRARIES):
        # rivers records every logger from INFO up, which would be three lines for each file and one for each JVM event.
        logger.setLevel(logger.level or logging.WARNING)


def _hide_validation_input(masker: kit.Masker, learn: Learn) -> None:
    validate = BaseModel.__init__

    def without_input(fault: Mapping[str, Any]) -> InitErrorDetails:
        kind = PydanticCustomError(fault["type"], masker.mask(fault["msg"]))
        return InitErrorDetails(type=kind, loc=fault["loc"], input=None)

    def initialize(self: BaseModel, /, **data: Any) -> None:
        if isinstance(self, BaseConnection | GenericOptions):
            learn(data)
        try:
            return validate(self, **data)
        except pydantic.ValidationError as error:
            # pydantic quotes the input with its middle cut out, and no masker knows half a password.
            faults = [without_input(fault) for fault in error.errors()]
            hidden = pydantic.ValidationError.from_exception_data(error.title, faults, hide_input=True)
        raise hidden

    vars(initialize)["__pydantic_base_init__"] = True  # or pydantic would route nested validation through it
    BaseModel.__init__ = initialize  # type: ignore[assignment]
