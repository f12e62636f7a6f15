"""Makes a test's SQL show which rows fail. `not_null` selects only its null, and `expression_is_true` only a 1."""

import sqlglot
from sqlglot import TokenType, exp

_PLAIN = {"expressions", "from", "from_", "where", "with", "with_"}
_DEPTH = {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}


def with_whole_rows(sql: str, dialect: str | None) -> str:
    """The same text with `*`, if it only filters one relation and selects one column or constant of it."""
    try:
        select, tokens = sqlglot.parse_one(sql, dialect=dialect), sqlglot.tokenize(sql, dialect=dialect)
    except (sqlglot.errors.SqlglotError, RecursionError):
        return sql
    if not isinstance(select, exp.Select) or not {name for name, part in select.args.items() if part} <= _PLAIN:
        return sql
    if len(select.expressions) != 1 or not isinstance(select.expressions[0], exp.Column | exp.Literal):
        return sql
    depth, outermost = 0, []
    for token in tokens:
        depth += _DEPTH.get(token.token_type, 0)
        outermost += [] if depth else [token]
    kinds = [token.token_type for token in outermost]
    if TokenType.SELECT not in kinds or TokenType.FROM not in kinds[(start := kinds.index(TokenType.SELECT)) :]:
        return sql
    first, last = outermost[start + 1], outermost[kinds.index(TokenType.FROM, start) - 1]
    return f"{sql[: first.start]}*{sql[last.end + 1 :]}"
