"""A resource's code version: the functions that make its rows, and the hints that shape its table."""

import ast
import functools
import inspect
import linecache
import textwrap
import tokenize
from collections.abc import Mapping
from types import CodeType
from typing import Any

from dlt.extract import DltResource

import rivers_integration_kit as kit
from rivers_dlt.compat import internals
from rivers_dlt.definition.sources import lineage

_HINTS = ("table_name", "write_disposition", "primary_key", "merge_key", "columns", "schema_contract", "table_format")


def code_version(resource: DltResource) -> str:
    """The same in every process. Arguments and data are left out, since they can hold secrets, or today's date."""
    hints = internals.hints_of(resource)
    functions = [function for each in lineage(resource) for function in internals.functions_of(each)]
    return kit.code_version([_described(hints.get(name)) for name in _HINTS], list(map(_described, functions)))


def _described(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, str | int | float):
        return value
    function = inspect.unwrap(value) if inspect.isfunction(value) else value
    code = getattr(function, "__code__", None) or getattr(function, "gi_code", None)
    if not isinstance(code, CodeType):
        return None
    # An upgrade of a library is no edit of the user's.
    is_library = any(part in code.co_filename for part in ("site-packages", "dist-packages"))
    return code.co_name if is_library else _text(code, code.co_filename)


@functools.lru_cache(maxsize=1024)
def _text(code: CodeType, file: str) -> str:
    """Without comments and layout. Remembered, since the file may be edited while this code goes on running."""
    # Not `inspect.getsource`, which first looks through every module that is loaded.
    linecache.checkcache(file)
    if not (lines := linecache.getlines(file)[code.co_firstlineno - 1 :]):  # typed in, or passed with `python -c`
        return code.co_name
    try:
        text = textwrap.dedent("".join(inspect.getblock(lines)))
    except tokenize.TokenError:
        return lines[0]
    try:
        return ast.unparse(ast.parse(text))
    except SyntaxError:  # the lines of a lambda, from the middle of a statement
        return text
