"""Source freshness for dbt-core 2, which accepts the command and does nothing. Fusion has its own."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import rivers_integration_kit as kit
from rivers_dbt.definition.manifest import Manifest
from rivers_dbt.results.events import Log
from rivers_dbt.run.artifacts import SOURCES
from rivers_dbt.run.launch import Request
from rivers_dbt.run.warehouse import Answer, ask

_THIS = re.compile(r"\{\{-?\s*this\s*-?\}\}")
_NO_FIELD = "dbt-core 2 cannot read a table's age from the warehouse. Give the source a loaded_at_field."


def check_freshness(
    selected: Iterable[str], manifest: Manifest, invocation_id: str, request: Request, masker: kit.Masker
) -> Iterator[Log]:
    """Write the `sources.json` that dbt would. Each source that is stale or unreadable is logged as an error."""
    entries = (manifest.entries[key] for key in sorted(selected) if key in manifest.entries)
    sources = [each for entry in entries if entry.resource_type == "source" and _limits(each := entry.props)]
    queries = {source["unique_id"]: sql for source in sources if (sql := _query(source))}
    answers = dict(zip(queries, ask(request, masker, list(queries.values())), strict=True))
    results = [_result(source, answers.get(source["unique_id"], Answer(error=_NO_FIELD))) for source in sources]
    artifact = {"metadata": {"invocation_id": invocation_id}, "results": results}
    (request.target_path / SOURCES).write_text(json.dumps(artifact), "utf-8")
    for source, result in zip(sources, results, strict=True):
        level = {"pass": "info", "warn": "warn"}.get(result["status"], "error")
        line = f"{result['status'].upper()} freshness of {source['source_name']}.{source['name']}"
        yield Log(level, f"{line}: {result['error']}" if "error" in result else line)


def _setting(source: Mapping[str, Any], name: str) -> Any:
    return source.get(name) or source["config"].get(name)


def _limits(source: Mapping[str, Any]) -> dict[str, timedelta]:
    """By the status that each gives, the worst first."""
    given = {status: (_setting(source, "freshness") or {}).get(f"{status}_after") or {} for status in ("error", "warn")}
    return {
        status: timedelta(**{f"{limit['period']}s": limit["count"]})
        for status, limit in given.items()
        if limit.get("count") is not None and limit.get("period")
    }


def _query(source: Mapping[str, Any]) -> str | None:
    if query := _setting(source, "loaded_at_query"):
        return _THIS.sub(lambda _: source["relation_name"], query)
    if not (field := _setting(source, "loaded_at_field")):
        return None
    where = _setting(source, "freshness").get("filter")
    return f"select max({field}) from {source['relation_name']}" + (f" where {where}" if where else "")


def _result(source: Mapping[str, Any], answer: Answer) -> dict[str, Any]:
    """As in dbt, a time with no zone is UTC, and an empty table is as old as can be."""
    key = source["unique_id"]
    if answer.error:
        return {"unique_id": key, "status": "runtime error", "error": answer.error}
    text = answer.rows[0][0] if answer.rows else None
    try:
        newest = datetime.fromisoformat(text) if text else datetime.min
    except ValueError:
        return {"unique_id": key, "status": "runtime error", "error": f"its newest load is not a time, but {text!r}"}
    newest = newest.astimezone(UTC) if newest.tzinfo else newest.replace(tzinfo=UTC)
    age = datetime.now(UTC) - newest
    return {
        "unique_id": key,
        "status": next((status for status, limit in _limits(source).items() if age > limit), "pass"),
        "max_loaded_at": newest.isoformat(),
        "max_loaded_at_time_ago_in_s": age.total_seconds(),
    }
