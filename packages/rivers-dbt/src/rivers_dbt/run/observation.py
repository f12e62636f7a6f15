"""Observes a source through `dbt source freshness`."""

from typing import Any

import rivers as rs

from rivers_dbt.errors import REFRESH_MANIFEST, DbtError
from rivers_dbt.run.run import DbtInvocation


async def observation(invocation: DbtInvocation, unique_id: str) -> rs.Observation:
    """dbt fails for a source that is stale. That is still an observation."""
    try:
        await invocation.async_wait()
    except DbtError:
        if not any(result.max_loaded_at for result in invocation.results):
            raise
    for result in invocation.results:
        if result.unique_id == unique_id and result.max_loaded_at:
            metadata: dict[str, Any] = {
                "dbt/freshness": result.status,
                "dbt/max_loaded_at": result.max_loaded_at.isoformat(),
                "dbt/age": rs.MetadataValue.duration(result.age or 0.0),
            }
            return rs.Observation(metadata=metadata, data_version=result.max_loaded_at.isoformat())
    raise DbtError(f"dbt source freshness said nothing about {unique_id}. {REFRESH_MANIFEST}")
