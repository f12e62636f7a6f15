"""SQL text to sqlglot's tree."""

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from rivers_dbt.lineage.relations import Untraceable


def parse(sql: str, dialect: str | None) -> exp.Expr:
    sql = sql.replace("\ufeff", " ")  # dbt keeps the byte order mark of each file that it includes
    try:
        statements = sqlglot.parse(sql, dialect, error_message_context=0)  # or its warnings would quote the SQL
    except SqlglotError as error:
        where = f" at line {error.errors[0]['line']}" if isinstance(error, ParseError) and error.errors else ""
        raise Untraceable(f"sqlglot cannot parse its compiled SQL{where}") from None
    found = [each for each in statements if each and not isinstance(each, exp.Semicolon)]
    if len(found) != 1 or not isinstance(found[0], exp.Query | exp.Values | exp.Pivot):
        raise Untraceable("its compiled SQL is not one query")
    return found[0]


def address_of(table: exp.Table) -> tuple[str, ...]:
    """dbt-duckdb writes a source in a file as a call, such as `read_csv('a.csv')`."""
    return tuple(part.name.casefold() if isinstance(part, exp.Identifier) else part.sql() for part in table.parts)
