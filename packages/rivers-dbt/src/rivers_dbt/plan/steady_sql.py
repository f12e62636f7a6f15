"""Tells whether a query must give the same rows again, as long as the tables that it names are the same."""

import functools
import re
from collections.abc import Collection
from itertools import pairwise

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from rivers_dbt.plan.reuse import Reading

# By sqlglot's class names, some of which only its later releases have.
_UNSTEADY = (
    *("Current", "Localtime", "Utc", "Systimestamp", "SessionUser", "Rand", "Uuid", "NextValueFor", "Seq"),
    *("Uniform", "Normal", "Zipf", "Shuffle", "ArrayShuffle", "Encrypt", "Secret", "TableSample"),
    *("Read", "TableFromRows", "Directory", "HistoricalData", "Version", "Changes", "Into"),
    *("AI", "ML", "Generate", "Predict", "FeaturesAtTime", "VectorSearch"),
    *("Parameter", "SessionParameter", "Placeholder", "Command", "Insert", "Update", "Delete", "Merge"),
)
_STEADY = ("GenerateSeries", "GenerateDateArray", "GenerateTimestampArray", "Generator", "Normalize")
# Any other function without an argument can only tell of the time, the session or chance.
_NEED_NO_ARGUMENT = ("RowNumber", "Rank", "DenseRank", "PercentRank", "CumeDist", "Count", "Pi", "Array", "Struct")
# PostgreSQL reads `'now()'` and `'10:00 today'` as times too.
_MOMENT = re.compile(r"(?<![a-z])(now|today|yesterday|tomorrow)(?![a-z])", re.IGNORECASE)
_TEXTS = (exp.Literal, exp.RawString, exp.ByteString, exp.UnicodeString, exp.National, exp.Heredoc)
_PSEUDO_COLUMNS = """
    current_aws_account current_catalog current_date current_role current_schema current_time current_timestamp
    current_user currval localtime localtimestamp nextval session_user sysdate system_user systimestamp user
""".split()  # noqa: SIM905
# Built into the warehouses, and unknown to sqlglot. Any other such function may be a user's, and read anything.
_PURE = """
    array_dims array_ndims array_position array_positions array_remove array_replace array_upper bit_length bool_and
    bool_or btrim cardinality convert_timezone date_part datepart daterange dayname div0 div0null epoch epoch_ms
    every farm_fingerprint gcd generate_subscripts hash hashtext ifnull isfinite json_agg json_array_elements
    json_array_elements_text json_array_length json_build_array json_build_object json_each json_each_text
    json_object_keys json_strip_nulls json_typeof json_valid jsonb_agg jsonb_array_elements
    jsonb_array_elements_text jsonb_array_length jsonb_build_array jsonb_build_object jsonb_each jsonb_each_text
    jsonb_extract_path jsonb_extract_path_text jsonb_object_keys jsonb_pretty jsonb_set jsonb_strip_nulls
    jsonb_typeof justify_days justify_hours justify_interval lcm list_aggregate list_distinct list_extract list_sum
    list_unique make_date make_interval make_time make_timestamp mode monthname num_nonnulls num_nulls octet_length
    pg_sleep quote_ident quote_literal regexp_match regexp_matches regexp_split_to_array regexp_split_to_table row
    row_to_json string_to_table struct_extract time_bucket timezone to_date to_json to_jsonb to_number
    to_timestamp_ltz to_timestamp_ntz to_timestamp_tz translate trunc try_strptime try_to_date try_to_number
    try_to_timestamp tsrange tstzrange typeof unnest weekofyear width_bucket zeroifnull
""".split()  # noqa: SIM905
# Any other function in the place of a table may name one. An unknown one is judged as anywhere else.
_MAKE_ROWS = (exp.GenerateSeries, exp.Explode, exp.Unnest, exp.Anonymous)
_STARTS = (TokenType.SELECT, TokenType.WITH, TokenType.L_PAREN, TokenType.FROM, TokenType.VALUES, TokenType.PIVOT)

_Name = tuple[str, ...]


def read_sql(sql: str, dialect: str | None, relations: Collection[str], itself: str = "") -> Reading:
    """The query may read `relations`, and `itself`, which is reported. All are quoted as in SQL."""
    if dialect is None:
        return Reading("is in a dialect that sqlglot does not know")
    try:
        query = normalize_identifiers(_parse(sql, dialect), dialect=dialect)
        allowed, own = {_name_of(each, dialect) for each in relations if each}, itself and _name_of(itself, dialect)
    except (SqlglotError, RecursionError, AttributeError, IndexError, KeyError, TypeError, ValueError):
        return Reading("is not one query that sqlglot can parse")
    reads_itself = False
    for node in query.walk():
        if isinstance(node, exp.Table) and not isinstance(node.this, _MAKE_ROWS):
            name = _parts(node)
            reads_itself |= name == own
            if name != own and name not in allowed and not _is_cte(node):
                # A URL can hold a token, which the masker would not know in another case.
                shown = ".".join(name) if name and all(map(str.isidentifier, name)) else "a table or a file"
                return Reading(f"reads {shown}, which is none of its refs and sources")
        elif doubt := _doubt_about(node, dialect):
            return Reading(doubt)
    return Reading(reads_itself=reads_itself)


def called_among(names: Collection[str], sql: str, dialect: str | None) -> str:
    """The first of these functions that a query may call. The names are in lower case."""
    try:
        tokens = sqlglot.tokenize(sql, dialect)
    except SqlglotError:
        return min(names)
    called = (each.text.lower() for each, after in pairwise(tokens) if after.token_type is TokenType.L_PAREN)
    return next((name for name in called if name in names), "")


def _parse(sql: str, dialect: str) -> exp.Expression:
    language = sqlglot.Dialect.get_or_raise(dialect)
    sql = sql.replace("\ufeff", " ")  # dbt keeps the byte order mark of a file
    tokens = language.tokenize(sql)
    # sqlglot logs the text of a statement that it does not know, and that can hold a secret.
    if tokens[0].token_type not in _STARTS or any(each.token_type is TokenType.SEMICOLON for each in tokens[:-1]):
        raise ValueError
    query = language.parser().parse(tokens, sql)[0]
    if not isinstance(query, exp.Expression):
        raise ValueError
    return query


@functools.lru_cache(maxsize=4096)
def _name_of(relation: str, dialect: str) -> _Name:
    return _parts(normalize_identifiers(exp.to_table(relation, dialect=dialect), dialect=dialect))


def _parts(table: exp.Table) -> _Name:
    return tuple(part.name for part in table.parts)


def _is_cte(table: exp.Table) -> bool:
    """A CTE hides a table of its name only after its own definition, unless it is recursive."""
    node, inside = table.parent, None
    while node and not table.db:
        if isinstance(node, exp.CTE):
            inside = node
        for clause in [each for each in node.args.values() if isinstance(each, exp.With)]:
            for cte in clause.expressions:
                if cte is inside and not clause.recursive:
                    break
                if cte.alias == table.name:
                    return True
        node = node.parent
    return False


def _doubt_about(node: object, dialect: str) -> str:
    if isinstance(node, _TEXTS):
        found = _MOMENT.search(node.name)
        return f"has '{found[0].lower()}', which can stand for a time" if found and not _is_a_result(node) else ""
    if isinstance(node, exp.In) and dialect == "clickhouse":
        values = [node.args.get("field"), *node.expressions]
        return (
            "has `in` before a name, which can be a table's" if any(isinstance(v, exp.Column) for v in values) else ""
        )
    if isinstance(node, exp.Column):
        is_bare = isinstance(node.this, exp.Identifier) and not node.this.quoted
        name = node.name.lower()
        is_pseudo = is_bare and name in _PSEUDO_COLUMNS and (not node.table or name in ("nextval", "currval"))
        return f"uses {name}, which changes by itself" if is_pseudo else ""
    if not isinstance(node, exp.Expression):
        return ""
    kind = type(node).__name__
    if isinstance(node, exp.Func):
        is_unknown = isinstance(node, exp.Anonymous | exp.AnonymousAggFunc)
        has_schema = isinstance(node.parent, exp.Dot | exp.Table) and _is_qualified(node)
        is_age = is_unknown and node.name.lower() == "age" and len(node.expressions) == 2  # with one, it is until now
        if kind not in _NEED_NO_ARGUMENT and not has_schema and not any(node.iter_expressions()):
            return f"uses {_called(node, dialect)}, which changes by itself"
        if has_schema or (is_unknown and node.name.lower() not in _PURE and not is_age):
            return f"calls {_called(node, dialect)}, which may read anything"
    if kind.startswith(_UNSTEADY) and kind not in _STEADY:
        return f"uses {_called(node, dialect)}, which changes by itself"
    return ""


def _is_a_result(literal: exp.Expression) -> bool:
    """Whether it is only a label, as in `then 'Today'` of a column."""
    node: object = literal
    while isinstance(node, exp.Expression) and node.arg_key in ("true", "default", "ifs"):
        node = node.parent
    if not isinstance(node, exp.Case):
        return False
    results = [each.args["true"] for each in node.args["ifs"]] + [node.args.get("default") or literal]
    return all(isinstance(each, exp.Literal) for each in results) and isinstance(node.parent, exp.Alias)


def _is_qualified(function: exp.Func) -> bool:
    parent = function.parent
    if isinstance(parent, exp.Table):
        return bool(parent.db)
    return isinstance(parent, exp.Dot) and parent.expression is function


def _called(node: exp.Expression, dialect: str) -> str:
    """Its name without its arguments, which can be long, or secret."""
    sql = node.sql(dialect, unsupported_level=sqlglot.ErrorLevel.IGNORE, comments=False)
    found = re.search(r"([\w$@]+)(\(?)", sql)
    return found[1].lower() + ("()" if found[2] else "") if found else "a parameter"
