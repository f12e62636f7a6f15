"""Tells rivers what to pass to a function that we have made. It reads the signature and the annotations."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any


def positional(name: str, annotation: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)


def declare(function: Callable[..., Any], parameters: Sequence[inspect.Parameter]) -> None:
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
