"""Sends large tables to DuckDB as Parquet in place of `INSERT` text, wherever the table comes out the same.

The choice goes through the destination's capabilities. As an argument of `run` it would stay in the stored schema.
"""

import contextlib
import functools
import importlib.util
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from dlt import Pipeline, Schema
from dlt.common.configuration import resolve_configuration
from dlt.common.configuration.resolve import inject_section
from dlt.common.configuration.specs.config_section_context import ConfigSectionContext
from dlt.common.destination.configuration import ParquetFormatConfiguration
from dlt.common.schema.exceptions import SchemaException
from dlt.common.schema.utils import get_nested_tables
from dlt.common.storages import FileStorage, LoadPackageInfo

import rivers_integration_kit as kit
from rivers_dlt.compat.internals import with_capabilities
from rivers_dlt.compat.versions import is_tested
from rivers_dlt.definition.tables import is_duckdb
from rivers_dlt.errors import OutOfTime, is_interrupt

# Below this many bytes of JSON, the text is loaded in less time than pyarrow takes to import.
WORTH_PARQUET = 150_000
# DuckDB's time and memory for one INSERT grow faster than its length.
_LONGEST_STATEMENT = 100_000
_NEEDS_TEXT = (
    re.compile(rb"\\u0000"),  # as text, dlt drops NUL characters
    re.compile(rb'-0(?<![0-9A-Za-z]-0)(?:\.0*)?[",}\]]'),  # and DuckDB drops the sign of a zero
    re.compile(rb"'[^\"']*\":[\[{]"),  # a key with a quote, which may get into the name of a nested table's file
)
# dlt puts a file's path into SQL as it is. DuckDB takes a folder `id=7` to mean that every row's id is 7.
_ODD_PATH = re.compile("['=]")
_USERS_CHOICE = {"preferred_loader_file_format", "supported_loader_file_formats", "loader_file_format_selector"}


@contextlib.contextmanager
def fastest(
    pipeline: Pipeline,
    packages: Sequence[LoadPackageInfo],
    reading: Callable[[], contextlib.AbstractContextManager[None]],
) -> Iterator[bool]:
    """While these extracted packages are normalized, choose each table's format. Gives whether any is Parquet.

    Args:
        pipeline: The pipeline.
        packages: Its extracted packages.
        reading: Gives the lock under which the database may be opened.
    """
    is_open = is_tested() and is_duckdb(pipeline) and _USERS_CHOICE.isdisjoint(pipeline.destination.caps_params)
    tables = _parquet_tables(packages) if is_open and importlib.util.find_spec("pyarrow") else set()
    if tables:
        with reading():
            tables -= {table for package in packages for table in _cast_by_duckdb(pipeline, package.schema, tables)}
    if not tables or _has_parquet_settings(pipeline):
        yield False
        return
    with with_capabilities(pipeline, loader_file_format_selector=functools.partial(_select, tables)):
        yield True


def is_to_blame(error: BaseException) -> bool:
    """Whether pyarrow refused a value, as it does a decimal with too many places, which DuckDB would round."""
    # Only the text of an error comes back from dlt's worker processes, so blame is assumed unless it lies elsewhere.
    elsewhere = any(isinstance(cause, SchemaException | OutOfTime) for cause in kit.causes(error))
    return not (elsewhere or is_interrupt(error))


@contextlib.contextmanager
def frugal(pipeline: Pipeline, packages: Sequence[LoadPackageInfo], *, converted: bool) -> Iterator[None]:
    """While these packages are loaded, keep DuckDB's memory from growing with them.

    Several threads would hold rows back to keep their order. One reads Parquet forty times as fast as dlt writes it
    from dicts, so when we have `converted` the rows and no merge needs the threads, one is all that DuckDB gets.
    """
    if not (is_tested() and is_duckdb(pipeline)):
        yield
        return
    jobs = [(package, job.job_file_info) for package in packages for job in package.jobs["new_jobs"]]
    merges = any(package.schema.tables[job.table_name].get("write_disposition") == "merge" for package, job in jobs)
    # Short statements still share one transaction. dlt opens the file several times, which is quick while it is open.
    with with_capabilities(pipeline, max_query_length=_LONGEST_STATEMENT), pipeline.sql_client() as client:
        query = "SELECT name, value FROM duckdb_settings() WHERE name IN ('threads', 'write_buffer_row_group_count')"
        settings = client.execute_sql(query) if converted and not merges else None
        before = {setting[0]: setting[1] for setting in settings or ()}
        try:
            for name in before:
                client.execute_sql(f"SET GLOBAL {name} = 1")
            yield
        finally:
            for name, value in before.items():
                client.execute_sql(f"SET GLOBAL {name} = {int(value)}")


def _select(
    tables: Collection[str], preferred: str, supported: list[str], /, *, table_schema: Mapping[str, Any]
) -> tuple[str, list[str]]:
    return "parquet" if table_schema["name"] in tables and not table_schema.get("file_format") else preferred, supported


def _parquet_tables(packages: Sequence[LoadPackageInfo]) -> set[str]:
    sizes: Counter[str] = Counter()
    unfit = set()
    for package in packages:
        for job in package.jobs["new_jobs"]:
            table = job.job_file_info.table_name
            if job.job_file_info.file_format != "typed-jsonl" or table in unfit:
                continue
            with FileStorage.open_zipsafe_ro(job.file_path, "rb") as file:
                for line in file:
                    sizes[table] += len(line)
                    if any(pattern.search(line) for pattern in _NEEDS_TEXT):
                        unfit.add(table)
            if _has_coarse_times(package.schema, table) or _ODD_PATH.search(job.file_path):
                unfit.add(table)
    return sizes.keys() - unfit if sizes.total() >= WORTH_PARQUET else set()


def _cast_by_duckdb(pipeline: Pipeline, schema: Schema, roots: set[str]) -> set[str]:
    """The tables with a column whose type in the database may not be dlt's, as after a hint has changed.

    DuckDB casts a value of Parquet otherwise than a literal: 1.5 becomes the text 1.500000000, and 2.5 rounds to 2.
    """
    known = roots & schema.tables.keys()
    family = {str(table["name"]): root for root in known for table in get_nested_tables(schema.tables, root)}
    client: Any = pipeline.destination_client(schema.name)
    with client:
        query = "SELECT current_setting('enable_external_access') AND NOT current_setting('lock_configuration')"
        if not client.sql_client.execute_sql(query)[0][0]:
            return roots
        return {
            family[table]
            for table, columns in client.get_storage_tables(family)
            for name, column in columns.items()
            if column.get("data_type") != schema.tables[table]["columns"].get(name, {}).get("data_type")
        }


def _has_coarse_times(schema: Schema, root: str) -> bool:
    """pyarrow cuts a time down to its column's precision, where DuckDB rounds it or keeps it whole."""
    return any(
        column.get("precision") not in (None, 6) and column.get("data_type") in ("time", "timestamp", None)
        for table in get_nested_tables(schema.tables, root)
        for column in table["columns"].values()
    )


def _has_parquet_settings(pipeline: Pipeline) -> bool:
    """Settings that the user made for other files, such as `coerce_timestamps`, would change these tables too."""
    with inject_section(ConfigSectionContext(pipeline_name=pipeline.pipeline_name, sections=("normalize",))):
        return bool(resolve_configuration(ParquetFormatConfiguration()).as_dict_nondefault())
