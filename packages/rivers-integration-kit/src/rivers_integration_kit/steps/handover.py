"""What one pod's attempts at a step leave in the journal, for the pod that rivers may start in its place.

What has finished is not in it: rivers' own events say that.
"""

import base64
import dataclasses
import datetime
from typing import Any

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.steps import journal


@dataclasses.dataclass
class Handover:
    """It must be true whenever the pod dies.

    Attributes:
        attempts: How many have begun, in all pods.
        unrepeatable: The outputs that a tool may have written, and whose rows another attempt could write twice.
        lead: The lead's result, while it is held back.
        refusal: Why no attempt may follow.
        error: That of the last attempt. None if its pod ended first.
    """

    attempts: int = 0
    unrepeatable: list[str] = dataclasses.field(default_factory=list)
    lead: dict[str, Any] | None = None
    refusal: str | None = None
    error: str | None = None


def read(run: host.Run, outputs: list[str]) -> tuple[Handover, list[str]]:
    """What earlier pods left, and the outputs that rivers has recorded from them."""
    stored = journal.read(run, "attempts", run.id, min(outputs))
    return Handover(**stored or {}), [name for name in outputs if stored and name in run.recorded_earlier]


def write(run: host.Run, first_output: str, handover: Handover) -> None:
    journal.write(run, dataclasses.asdict(handover), "attempts", run.id, first_output)


def packed(result: Any, metadata: dict[str, Any], version: str | None) -> dict[str, Any] | None:
    """A result as JSON, with what the body registered for it. An `Output` has a value, which cannot be kept."""
    if not isinstance(result, rs.Materialization | rs.Observation):
        return None
    return {
        "is_written": isinstance(result, rs.Materialization),
        "metadata": {key: _packed(value) for key, value in (metadata | (result.metadata or {})).items()},
        "data_version": version or result.data_version,
    }


def unpacked(output: str, result: dict[str, Any]) -> Any:
    kind = rs.Materialization if result["is_written"] else rs.Observation
    metadata = {key: _unpacked(value) for key, value in result["metadata"].items()}
    return kind(output_name=output, metadata=metadata, data_version=result["data_version"])


def _packed(value: Any) -> Any:
    if isinstance(value, rs.MetadataValue):
        return {"kind": type(value).__name__, "fields": _packed(value.__reduce__()[1])}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, datetime.datetime):
        return {"time": value.isoformat()}
    if isinstance(value, list | tuple):
        return [*map(_packed, value)]
    return value if isinstance(value, str | int | float | None) else str(value)


def _unpacked(value: Any) -> Any:
    match value:
        case {"kind": kind, "fields": fields}:
            return getattr(rs.MetadataValue, kind)(*_unpacked(fields))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"time": text}:
            return datetime.datetime.fromisoformat(text)
        case list():
            return [*map(_unpacked, value)]
    return value
