"""Reads and writes SQL. sqlglot takes a tenth of a second to import, so it is imported when there is SQL to read."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sqlglot.tokenizer_core import Token

_DIALECTS = {
    **dict.fromkeys(("sqlserver", "azuresql", "azuredwh"), "tsql"),
    **dict.fromkeys(("motherduck", "ducklake", "file", "s3", "gs", "azure"), "duckdb"),
    "mariadb": "mysql",
    "d1": "sqlite",
}


def name(identifier: str, kind: str = "") -> str:
    """An identifier, quoted for this kind of connection."""
    quote = "`" if kind in ("mysql", "mariadb", "starrocks", "bigquery", "databricks") else '"'
    return quote + identifier.replace(quote, quote * 2) + quote


def text(value: str) -> str:
    """A string, quoted for DuckDB or PostgreSQL."""
    return "'{}'".format(value.replace("'", "''"))


def replacing(value: str, pairs: Iterable[tuple[str, str]]) -> str:
    """For DuckDB or PostgreSQL. Line ends are spelled out, since a script may not keep them."""
    for pair in pairs:
        old, new = (re.sub(r"[\r\n]", lambda end: f"' || chr({ord(end[0])}) || '", text(one)) for one in pair)
        value = f"replace({value}, {old}, {new})"
    return value


def tokens(sql: str, kind: str) -> "list[Token]":
    """The words of SQL for this kind of connection, without comments.

    Raises:
        ValueError: A quote or a comment is not closed.
    """
    from sqlglot.errors import TokenError

    try:
        return list(_dialect(kind).tokenize(sql))
    except TokenError:
        raise ValueError("a quote or a comment in its SQL is not closed") from None


def statements(sql: str, kind: str) -> list[str]:
    """Each statement, without its semicolon and the comments around it."""
    found: list[list[Token]] = [[]]
    for token in tokens(sql, kind):
        if token.token_type.name == "SEMICOLON":
            found.append([])
        else:
            found[-1].append(token)
    return [sql[words[0].start : words[-1].end + 1] for words in found if words]


def parsed(sql: str, kind: str) -> Any:
    """The tree of a query, in which each of Sling's variables is a name. None when sqlglot cannot read it."""
    from sqlglot.errors import SqlglotError

    try:
        return _dialect(kind).parse(re.sub(r"\{where_(and|clause)\}|\{(\w+)\}", r"\2", sql))[0]
    except SqlglotError:
        return None


def as_text(value: str, kind: str) -> str:
    """A cast to this kind of connection's longest text."""
    from sqlglot import exp

    return f"cast({value} as {exp.DataType.build('text').sql(_dialect(kind))})"


def escapes_with_backslash(kind: str) -> bool:
    return "\\" in _dialect(kind).tokenizer_class.STRING_ESCAPES


def _dialect(kind: str) -> Any:
    from sqlglot import Dialect

    return (Dialect.get(_DIALECTS.get(kind, kind)) or Dialect)()
