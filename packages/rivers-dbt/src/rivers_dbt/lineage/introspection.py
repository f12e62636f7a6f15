"""Finds the models whose Jinja can send a query of its own while dbt compiles them.

dbt's `--no-introspect` would also refuse to look up a table's columns, which many models need, and stops at the first.
"""

import functools
from collections.abc import Iterator

import jinja2

from rivers_dbt.definition.manifest import Macro, Manifest

_UNREADABLE = "Jinja that cannot be read"
# `context` can reach any macro by a name that is computed.
_QUERIES = {"run_query", "statement", "context", _UNREADABLE}
_LOOK_UPS = {"check_schema_exists", "get_columns_in_relation", "get_missing_columns", "get_relation", "list_schemas"}
_OFFLINE = {
    "Column",
    "Relation",
    "behavior",
    "config",
    "convert_type",
    "date_function",
    "dispatch",
    "type",
    "warn_once",
}
_HARMLESS = _LOOK_UPS | _OFFLINE | {"escape_sql_string", "quote", "quote_as_configured"}
_LEXER = jinja2.Environment()


class Introspection:
    """It goes by names, so a call counts even in a branch that is not taken."""

    def __init__(self, manifest: Manifest) -> None:
        macros = list(manifest.macros.values())
        prefixes = {"default", manifest.adapter, *(macro.package.removeprefix("dbt_") for macro in macros)}
        self._macros: dict[str, list[Macro]] = {}
        for macro in macros:
            prefix, _, name = macro.name.partition("__")
            if macro.package in ("dbt", f"dbt_{prefix}") and (name or prefix) in _LOOK_UPS:
                continue
            self._macros.setdefault(macro.name, []).append(macro)
            if name and prefix in prefixes:  # what `adapter.dispatch(name)` can give
                self._macros.setdefault(repr(name), []).append(macro)
        self._names_in = functools.cache(lambda code: frozenset(_names(code)))

    def query_in(self, code: str) -> str | None:
        """The name in this Jinja that leads to a query, if there is one."""
        seen = set[str]()
        for first in sorted(self._names_in(code)):
            stack = [first]
            while stack:
                if (name := stack.pop()) in _QUERIES or name.startswith("adapter."):
                    return first.strip("'")
                if name not in seen:
                    seen.add(name)
                    stack += [each for macro in self._macros.get(name, ()) for each in self._names_in(macro.sql)]
        return None


def _names(code: str) -> Iterator[str]:
    """Each name, each string in quotes, and `adapter.x` for a method that is not known to be harmless."""
    before = ("", "")
    try:
        tokens = list(_LEXER.lex(code))
    except jinja2.TemplateSyntaxError:  # v2 has a Jinja of its own
        yield _UNREADABLE
        return
    for _, kind, text in tokens:
        if kind == "whitespace":
            continue
        if kind == "string":
            yield repr(text[1:-1])
        elif kind == "name" and before != ("adapter", "."):
            yield text
        elif kind == "name" and text not in _HARMLESS:
            yield f"adapter.{text}"
        before = (before[1], text)
