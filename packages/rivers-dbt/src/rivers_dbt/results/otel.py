"""The `otel` log of dbt v2, as the same events that v1's log gives."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic_core import from_json

from rivers_dbt.compat.report_options import BUILT, OUTPUT_TYPES
from rivers_dbt.definition.manifest import Entry
from rivers_dbt.results.events import (
    Built,
    DbtResult,
    Event,
    Identified,
    Log,
    Planned,
    Raised,
    Started,
    Test,
    whole_words,
)

_LEVELS = {"TRACE": "debug", "DEBUG": "debug", "INFO": "info", "WARN": "warn"}
_TEST_STATUS = {"TEST_OUTCOME_PASSED": "pass", "TEST_OUTCOME_WARNED": "warn"}
_TESTS = ("test", "unit_test")
_RUN = "EXECUTION_PHASE_RUN"
_MOST_CANDIDATES = 10
# Only these messages tell that a clone or a materialized view was left as it is. Its result is a plain success.
_LEFT_ALONE = re.compile(
    r"Relation .* already exists$|No relation found in state manifest|.*`on_configuration_change` was set to `continue`"
)


class OtelDecoder:
    """Decodes the lines of one command, which needs `--show schedule nodes` to tell its plan.

    Args:
        prepared: Gives the nodes of the project's manifest. v2 writes the command's own only at its end.
        is_debug: The log has debug events. Only they tell a node that runs from one that waits for a connection.
    """

    def __init__(self, prepared: Callable[[], Mapping[str, Entry]], *, is_debug: bool) -> None:
        self._prepared, self._is_debug = prepared, is_debug
        self._waiting: dict[str, str] = {}
        self._parents: dict[str, list[str]] | None = None  # from the schedule, until the plan is whole
        self._selected: dict[str, str] = {}
        self._errors: dict[str, list[str]] = {}
        self._left_alone: set[str] = set()

    def decode(self, line: str) -> list[Event]:
        try:
            record = from_json(line)
            return list(self._events(record["event_type"].rpartition(".")[2], record, record["attributes"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            return [Log("raw", line)]

    def _events(self, kind: str, record: Mapping[str, Any], about: Mapping[str, Any]) -> Iterator[Event]:
        key, has_ended = about.get("unique_id", ""), record["record_type"] == "SpanEnd"
        if self._parents is not None and kind == "ListItemOutput":
            self._selected[key] = about["content"]
            return
        if self._parents is not None and self._selected:
            yield from self._plan()
        begins = (
            kind == "NodeEvaluated" and about.get("phase") == _RUN and not has_ended and "node_outcome" not in about
        )
        if begins:
            self._waiting[key] = _title(key, about)
        if key in self._waiting and not (self._is_debug and kind == "NodeEvaluated"):
            yield Started(key)
            is_brief = key.startswith("test.") and not self._is_debug  # without a time limit, its result says it all
            yield Log("debug" if is_brief else "info", f"START {self._waiting.pop(key)}", key)
        match kind:
            case "NodeProcessed" if has_ended and about.get("in_selection"):
                yield from self._finished(key, about)
            case "HookProcessed" if has_ended and about.get("hook_outcome") != "HOOK_OUTCOME_CANCELED":
                status = "success" if about.get("hook_outcome") == "HOOK_OUTCOME_SUCCESS" else "error"
                yield from self._result(key, about, status, (record.get("status") or {}).get("message") or "")
            case "LogMessage" | "UserLogMessage" | "StdoutMessage" | "StderrMessage":
                level, message = _LEVELS.get(record["severity_text"], "error"), whole_words(record["body"])
                yield Log(level, message, key)
                if level == "error":
                    self._errors.setdefault(key, []).append(message)
                    if key:
                        yield Raised(key, message)
                elif _LEFT_ALONE.match(message):
                    self._left_alone.add(key)
            case "ShowResult" if about["result_type"] == "schedule":
                self._parents = _parents_in(about["content"])
            case "ListItemOutput" | "ShowDataOutput" | "ShowResult":
                yield Log("info", about["content"], key)
            case "CompiledCodeInline":
                yield Log("info", about["sql"])
            case "QueryExecuted" if not has_ended:
                yield Log("debug", about["sql"], key)
            case "ProgressMessage":
                words = (about.get(part) for part in ("action", "target", "description"))
                yield Log(_LEVELS.get(record["severity_text"], "error"), " ".join(filter(None, words)), key)
            case "Invocation" if not has_ended:
                yield Identified(about["invocation_id"], about["process_info"]["version"])

    def _plan(self) -> Iterator[Planned]:
        """Without the parents of every test there is no plan, since any output might then be waiting for it."""
        parents, self._parents, prepared = self._parents or {}, None, self._prepared()
        tests = {}
        for key, fqn in self._selected.items():
            if key.partition(".")[0] in _TESTS:
                if key not in parents:
                    return
                tests[key] = _test(fqn, parents[key], prepared.get(key))
        batched = frozenset(key for key in self._selected if key in prepared and is_batched(prepared[key]))
        tables = frozenset(each.props["alias"] for each in map(prepared.get, self._selected) if each and each.is_table)
        sources = frozenset(key for key in self._selected if key.startswith("source."))
        yield Planned(tests, batched, exact=True, sources=sources, tables=tables)

    def _finished(self, key: str, about: Mapping[str, Any]) -> Iterator[Event]:
        """A node that was cancelled, or skipped for another reason than its upstream, is left to the final results."""
        outcome, skipped_for = about.get("node_outcome"), about.get("node_skip_reason")
        is_test, test = key.partition(".")[0] in _TESTS, about.get("node_test_detail")
        if key.startswith("source."):  # its result is in `sources.json`
            if (freshness := about.get("node_freshness_outcome")) is not None:
                word = freshness.get("node_freshness_outcome", "PASSED").rpartition("_")[2].removesuffix("ED")
                yield Log("info", f"{word} freshness of {key.split('.', 2)[2]}")
        elif outcome == "NODE_OUTCOME_ERROR":
            yield from self._result(key, about, "error", (test or {}).get("diff_table") or self._errors_of_no_node())
        elif outcome == "NODE_OUTCOME_SUCCESS" and is_test and test is not None:
            status = _TEST_STATUS.get(test.get("test_outcome", "TEST_OUTCOME_PASSED"), "fail")  # a default is left out
            yield from self._result(key, about, status, test.get("diff_table", ""), int(test.get("failing_rows", 0)))
        elif outcome == "NODE_OUTCOME_SUCCESS" and not is_test and about.get("last_phase") == _RUN:
            yield from self._result(key, about, "success", "No-op" if key in self._left_alone else "OK")
        elif skipped_for == "NODE_SKIP_REASON_CACHED" and not is_test:
            yield Started(key)
            yield from self._result(key, about, "reused", "Reused")
        elif skipped_for == "NODE_SKIP_REASON_UPSTREAM":
            yield from self._result(key, about, "skipped", "")

    def _errors_of_no_node(self) -> str:
        """v2 names no node when it cannot read a seed."""
        errors = list(dict.fromkeys(self._errors.get("", ())))[-_MOST_CANDIDATES:]
        return "\n".join(["dbt does not say which of these errors is this one's:", *errors] if errors[1:] else errors)

    def _result(
        self, key: str, about: Mapping[str, Any], status: str, message: str, failures: int | None = None
    ) -> Iterator[Event]:
        kind, seconds = key.partition(".")[0], int(about.get("duration_ms", 0)) / 1000
        word = {"success": "OK", "skipped": "SKIP"}.get(status, status.upper())
        count = f" {failures}" if failures else ""
        yield Log("warn" if status == "warn" else "info", f"{word}{count} {_title(key, about)} in {seconds:.2f}s", key)
        table = self._table(key, about) if kind in OUTPUT_TYPES else None
        yield DbtResult(
            unique_id=key,
            name=about.get("name") or key.rpartition(".")[2],
            resource_type=kind,
            status=status,
            relation=table.relation if table else None,
            message="\n".join(dict.fromkeys(self._errors.pop(key, ()))) or message,
            execution_time=seconds,
            failures=failures if kind == "test" else None,
            # 0 is also what a driver says that has no count, as DuckDB's does for a new table.
            rows_affected=int(about.get("rows_affected", 0)) or None if table else None,
        )
        if table and status in BUILT:
            yield table

    def _table(self, key: str, about: Mapping[str, Any]) -> Built:
        """The log has the parts of its name. The manifest knows how they are quoted."""
        database, schema, name = parts = [about.get(part) or None for part in ("database", "schema", "identifier")]
        props = entry.props if (entry := self._prepared().get(key)) and entry.is_table else {}
        relation = props.get("relation_name") or '"'
        if parts != [props.get(part) or None for part in ("database", "schema", "alias")]:
            quote = relation[0] if relation[0] in '"`' else ""
            relation = ".".join(f"{quote}{part}{quote}" for part in parts if part)
        return Built(key, database, schema, name or "", relation, about.get("relative_path", ""), props)


def is_batched(entry: Entry) -> bool:
    return entry.is_table and entry.props["config"].get("incremental_strategy") == "microbatch"


def _parents_in(schedule: str) -> dict[str, list[str]]:
    """The schedule is a table. Its first column is a node, and its last one what that depends on."""
    rows = (line.split("|") for line in schedule.splitlines()[2:])
    return {row[0].strip(): [key for key in row[-1].strip().split(", ") if key] for row in rows}


def _test(fqn: str, parents: list[str], prepared: Entry | None) -> Test:
    """A test that is newer than the manifest counts against all that it reads."""
    if not prepared:
        return Test(fqn.split("."), None, parents)
    if prepared.resource_type == "unit_test":  # it is scheduled before its model, and depends on that one's parents
        return Test(prepared.fqn, None, prepared.parents)
    return Test(prepared.fqn, prepared.attached, parents)


def _title(key: str, about: Mapping[str, Any]) -> str:
    kind = key.partition(".")[0]
    if kind in (*_TESTS, "operation"):
        return about.get("name") or key
    return f"{kind} {about.get('schema')}.{about.get('identifier')}"
