"""The metadata of an output."""

from collections.abc import Sequence
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_airbyte.definition.connection import AirbyteStream
from rivers_airbyte.results.events import StreamCounts, SyncReport


def of_job(report: SyncReport, connection_id: str, note: str | None) -> dict[str, Any]:
    return {
        "airbyte/job_url": rs.MetadataValue.url(report.link),
        "airbyte/note": note,
        "airbyte/joined_running_job": report.joined or None,
        "airbyte/job_id": report.job.job_id,
        "airbyte/connection_id": connection_id,
    }


def of_stream(
    stream: AirbyteStream, counts: StreamCounts | None, columns: Sequence[kit.Column], masker: kit.Masker
) -> dict[str, Any]:
    described = {
        "airbyte/stream": stream.label,
        "rivers/schema": kit.column_schema(columns, masker) if columns else None,
    }
    if not counts:
        return described
    size = counts.bytes_committed
    return described | {
        "airbyte/records_committed": counts.records_committed,
        "airbyte/bytes_committed": None if size is None else rs.MetadataValue.bytes(size),
    }
