"""What dbt reports, as typed events, and how v1's JSON log and the result files give them."""

import json
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

import rivers_integration_kit as kit
from rivers_dbt.compat.report_options import OUTPUT_TYPES

# How v2 lists a node that needs no run, such as an ephemeral model, and each node after an error that came before any.
_NEVER_RAN = (("skipped", "Skipped"), ("error", "Compilation Error"))
_VERSION = re.compile(r"Running with dbt=(\S+)")
_EXCERPT = re.compile(r"LINE \d+: .*")
_CUT_WORD = re.compile(r"(?<=: \.\.\.)\S+|(?<!\S)\S+\.\.\.(?=$|\\n)")  # dbt also logs the `repr` of an error


class DbtResult(BaseModel):
    """What dbt reported for one node.

    Attributes:
        unique_id: Such as `model.shop.orders`.
        name: The node's name.
        resource_type: `model`, `seed`, `snapshot`, `test`, `unit_test`, `source`, `operation` for a hook, and so on.
        status: dbt's own word: `success`, `no-op`, `reused`, `partial success`, `pass`, `warn`, `fail`, `error`,
            `runtime error` or `skipped`.
        relation: Its table or view, quoted as in SQL.
        message: The adapter's message, or the error, with secrets masked.
        execution_time: In seconds.
        failures: For a data test, the number of failing rows.
        rows_affected: When the adapter reports it.
        tested: For a test, the unique ids of the nodes that it is about.
        failed_batches: For a microbatch model, the start and end of each batch that failed or was skipped.
        max_loaded_at: For a source's freshness, the time of its newest row.
        age: For a source's freshness, the seconds since then.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    unique_id: str
    name: str
    resource_type: str
    status: str
    relation: str | None = None
    message: str = ""
    execution_time: float = 0.0
    failures: int | None = None
    rows_affected: int | None = None
    tested: tuple[str, ...] = ()
    failed_batches: tuple[tuple[datetime, datetime], ...] = ()
    max_loaded_at: datetime | None = None
    age: float | None = None

    @property
    def failed(self) -> bool:
        """Whether the node ran and went wrong. A skipped node did not run."""
        return self.status in ("error", "fail", "partial success", "runtime error")


class Test(NamedTuple):
    fqn: list[str]
    attached: str | None
    parents: list[str]


@dataclass(frozen=True)
class Log:
    level: str
    message: str
    unique_id: str = ""  # of the node that it is about


@dataclass(frozen=True)
class Identified:
    """Which command this is, and which version of dbt runs it."""

    invocation_id: str
    version: str = ""


@dataclass(frozen=True)
class Planned:
    """dbt is about to run its nodes. Unless `exact`, some of `tests` may not be selected."""

    tests: Mapping[str, Test] = field(default_factory=dict)
    batched: frozenset[str] = frozenset()
    exact: bool = False
    sources: frozenset[str] = frozenset()  # only v2 says which are selected
    tables: frozenset[str] = frozenset()  # the identifiers of the selected tables, also only from v2


@dataclass(frozen=True)
class Started:
    """`unique_id` is empty if dbt did not say which node it is."""

    unique_id: str


@dataclass(frozen=True)
class Unreported:
    """A node has finished, and dbt could not say which, or how."""


@dataclass(frozen=True)
class Described:
    """More about a node that was built.

    Attributes:
        kept_its_rows: Its statement touched no row, and its table has some.
        is_declared: The columns are the YAML's, which need not be the table's.
    """

    unique_id: str
    columns: list[kit.Column]
    compiled_sql: str | None = None
    row_count: int | None = None
    kept_its_rows: bool = False
    is_declared: bool = False


@dataclass(frozen=True)
class Built:
    """Where v2 has put a table. `props` is its entry in the project's manifest, if it has one."""

    unique_id: str
    database: str | None
    schema: str | None
    identifier: str
    relation: str
    file: str
    props: Mapping[str, Any]


@dataclass(frozen=True)
class Raised:
    """The only place where dbt says why a batch failed."""

    unique_id: str
    message: str


class Compiled(NamedTuple):
    """The code of a node that failed. `sql` is empty if it did not compile."""

    unique_id: str
    file: str
    sql: str


@dataclass(frozen=True)
class Strays:
    """dbt ran nothing, because it selected these, which are no outputs."""

    unique_ids: list[str]


Progress = Planned | Started | DbtResult | Unreported | Described | Raised
Event = Log | Identified | Built | Compiled | Progress | Strays


def decode(line: str) -> Iterator[Event]:
    """The events of one line. A line that is not of dbt's JSON log, such as a `print()`, has the level `raw`."""
    try:
        parsed = json.loads(line)
        info, data = parsed["info"], parsed.get("data", {})
        name, node = info["name"], data.get("node_info", {})
        log = Log(info["level"], whole_words(info["msg"]), node.get("unique_id", ""))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        yield Log("raw", line)
        return
    if info.get("invocation_id"):
        found = _VERSION.match(log.message)
        yield Identified(info["invocation_id"], found[1] if found else "")
    yield log
    # dbt leaves an event blank if it cannot serialize it. That node's result is then among the final ones.
    if name == "NodeFinished" and node.get("unique_id"):
        result = data["run_result"]
        more = {
            **node.get("node_relation", {}),
            "unique_id": node["unique_id"],
            "failures": result.get("num_failures", 0),
        }
        finished = _result(result | more, node["node_name"])
        if finished.failed or node.get("materialized") != "ephemeral":  # its success is only a compilation
            yield finished
    elif name == "NodeFinished" or (name == "Note" and log.message.startswith("type NodeFinishedMsg is not serial")):
        yield Unreported()
    elif name == "LogStartLine":
        yield Started(node.get("unique_id", ""))
    elif name == "Note" and log.message.startswith("type LogStartLineMsg is not serializable"):
        yield Started("")
    elif name == "GenericExceptionOnRun":
        yield Raised(data["unique_id"], whole_words(data["exc"].removeprefix("Exception on worker thread. ")))
    elif name == "RiversPlanned":
        tests = {key: Test(*test) for key, test in data["tests"].items()}
        yield Planned(tests, frozenset(data["batched"]), data["exact"])
    elif name == "RiversDescribed":
        yield Described(**{**data, "columns": [kit.Column(*column) for column in data["columns"]]})
    elif name == "RiversCompiled":
        yield Compiled(**data)
    elif name == "RiversStrays":
        yield Strays(**data)


def final_results(artifact: Mapping[str, Any], known: Container[str]) -> list[DbtResult]:
    """The results in `run_results.json` or `sources.json`, but for those of the nodes in `known`."""
    results = (_result(result, "") for result in artifact["results"] if result["unique_id"] not in known)
    return [result for result in results if (result.status, result.message) not in _NEVER_RAN]


def whole_words(message: str) -> str:
    """A database quotes only the middle of a long line, and the masker would not know a secret that is cut in two."""
    return _EXCERPT.sub(lambda line: _CUT_WORD.sub(lambda word: "." * len(word[0]), line[0]), message)


def _result(result: Mapping[str, Any], name: str) -> DbtResult:
    parts = result["unique_id"].split(".")
    status = result["status"].lower()
    if status == "warn" and parts[0] in OUTPUT_TYPES:  # v2 has built it, and logged a warning
        status = "success"
    rows = (result.get("adapter_response") or {}).get("rows_affected")
    return DbtResult(
        unique_id=result["unique_id"],
        name=name or (parts[2] if parts[0] in ("model", "test") else parts[-1]),
        resource_type=parts[0],
        status=status,
        relation=result.get("relation_name") or None,
        message=whole_words(str(result.get("message") or result.get("error") or "")),
        execution_time=result.get("execution_time") or 0.0,
        failures=result.get("failures") if parts[0] == "test" and status in ("pass", "warn", "fail") else None,
        rows_affected=int(rows) if isinstance(rows, int | float) and rows >= 0 else None,
        failed_batches=(result.get("batch_results") or {}).get("failed", ()),
        max_loaded_at=result.get("max_loaded_at"),
        age=result.get("max_loaded_at_time_ago_in_s"),
    )
