"""Replaces tables of a DuckDB file, each whole or not at all, and many at once.

Sling talks to the DuckDB program through a pipe, and after each statement waits 25 ms in case an error follows. A
stream takes about 30 statements, so a small table is a second of waiting. Only one process can have the file open, so
each Sling process gets a scratch database, and DuckDB then copies the finished tables over. This also keeps
the old rows when a source breaks off: Sling itself would put what it had read in their place.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rivers_sling.definition.tables import sql_name, sql_text, table_of
from rivers_sling.plan.loads import Load, Route
from rivers_sling.results.events import Outcome
from rivers_sling.run.command import Cli

# A copy keeps a table's rows and column types, and these options shape nothing else.
_PLAIN_OPTIONS = {
    *("column_casing", "column_typing", "add_new_columns", "adjust_column_type"),
    *("batch_limit", "datetime_format", "max_decimals", "use_bulk"),
}
_PLAIN_PROPERTIES = {"type", "instance", "schema", "copy_method"}
_COPIED = "copied "


def can_stage(load: Load, route: Route) -> bool:
    """Whether a copy of the table is exactly what Sling would have left in the target."""
    target, table = route.target, load.table(route)
    return (
        load.mode == "full-refresh"
        and not load.settings.get("columns")
        and load.target_options.keys() <= _PLAIN_OPTIONS
        and target.options.keys() <= _PLAIN_PROPERTIES
        and table is not None
        and table.database is None
    )


def copy_tables(staged: Sequence[tuple[Path, Outcome]], target: str, cli: Cli) -> Iterator[Outcome]:
    """Replace each table in one statement, and yield its outcome. A table that cannot be replaced fails alone."""
    remaining = list(staged)
    while remaining:
        process = cli.duckdb_script(_statements(remaining, target), "-bail")
        errors, attached = [], False
        for line in process:
            if line.raw == _COPIED + "nothing":
                attached = True
            elif line.raw == _COPIED + "one":
                yield remaining.pop(0)[1]
            elif line.is_stderr:
                errors.append(line.raw)
        failed, remaining = (remaining[:1], remaining[1:]) if attached else (remaining, [])
        for _, outcome in failed:
            yield Outcome(outcome.name, "\n".join(errors[:20]) or f"DuckDB ended with exit code {process.returncode}")


def _statements(staged: Sequence[tuple[Path, Outcome]], target: str) -> Iterator[str]:
    aliases = {
        path: f"rivers_scratch_{number}" for number, path in enumerate(dict.fromkeys(path for path, _ in staged))
    }
    yield f"attach {sql_text(target)} as rivers_target;"
    for path, alias in aliases.items():
        yield f"attach {sql_text(str(path))} as {alias};"
    yield f".print {_COPIED}nothing"
    for path, outcome in staged:
        table = table_of(outcome.object or "")
        assert table
        schema, name = sql_name(table.schema or "main"), sql_name(table.name)
        yield f"create schema if not exists rivers_target.{schema};"
        yield f"create or replace table rivers_target.{schema}.{name} as from {aliases[path]}.{schema}.{name};"
        yield f".print {_COPIED}one"
