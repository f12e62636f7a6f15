"""The metadata of a materialization."""

from collections.abc import Mapping

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.results.events import DbtResult, Described


def metadata_of(
    result: DbtResult, about: Described, tests: Mapping[str, str] | None, invocation_id: str, masker: kit.Masker
) -> dict[str, object]:
    return {  # by use, since the web UI's side panel shows only the first few
        "dbt/row_count": about.row_count,
        "dbt/tests": tests,
        "dbt/execution_time": rs.MetadataValue.duration(result.execution_time),
        "dbt/message": result.message,
        "dbt/compiled_sql": rs.MetadataValue.sql(about.compiled_sql) if about.compiled_sql else None,
        "dbt/rows_affected": result.rows_affected,
        "dbt/invocation_id": invocation_id,
        "rivers/schema": kit.column_schema(about.columns, masker) if about.is_declared and about.columns else None,
    }
