"""Tells the step what dbt does, as lines in the shape of dbt's own JSON log. `events.py` reads them."""

import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dbt import flags, selected_resources
from dbt.adapters.factory import FACTORY
from dbt.version import __version__
from dbt_common.events.contextvars import get_node_info
from dbt_common.invocation import get_invocation_id

from .describer import Describer
from .report_options import BUILT, OUTPUT_TYPES, ReportOptions

_FAILED = ("error", "fail", "partial success")
# These go out with the result that follows at once, so that both take one write and one read.
_BEFORE_NODE_FINISHED = ("LogModelResult", "LogSeedResult", "LogSnapshotResult", "LogTestResult")


class _Strays(BaseException):
    """Ends the command from inside a callback."""


class Reporter:
    """The callback for `dbtRunner`. It takes over stdout: whatever else is printed goes to stderr."""

    def __init__(self, report: ReportOptions, target_path: Path) -> None:
        self._report, self._target_path = report, target_path
        self._pipe = os.fdopen(os.dup(1), "w", encoding="ascii")
        os.dup2(2, 1)
        self._sending = threading.Lock()
        self._silent = False
        self._unfinished: set[str] = set()
        self._batched: set[str] = set()
        self._nodes: Mapping[str, Any] = {}
        self._describer: Describer | None = None

    def __call__(self, event: Any) -> None:
        info = event.info
        if info.name == "ConcurrencyLine":  # the selection is final, and nothing has run yet
            try:
                self._start()
            except (AttributeError, LookupError, StopIteration, TypeError) as error:
                raise RuntimeError(f"rivers-dbt cannot read the plan of dbt {__version__}: {error!r}") from error
        elif info.name == "LogStartLine":
            self._send(info.name, {"node_info": {"unique_id": _unique_id(event.data)}}, info.level, info.msg)
            return
        elif info.name == "NodeFinished":
            self._send(info.name, outcome := _outcome(event.data))
            status = event.data.run_result.status or get_node_info().get("node_status")
            if status in _FAILED and (node := self._nodes.get(_unique_id(event.data))):
                sql = getattr(node, "compiled_code", None) or ""
                self._send("RiversCompiled", {"unique_id": node.unique_id, "file": node.original_file_path, "sql": sql})
            self._finished(
                _unique_id(event.data), status, outcome["run_result"]["adapter_response"].get("rows_affected")
            )
        elif info.name == "EndRunResult" and self._describer:
            self._describer.add(*self._batched)
            self._describer.close()
        elif info.name == "GenericExceptionOnRun":
            self._send(info.name, {"unique_id": event.data.unique_id, "exc": event.data.exc}, info.level, info.msg)
            return
        if info.level != "debug" or self._report.debug:
            about = {"node_info": {"unique_id": get_node_info().get("unique_id", "")}}
            self._send("", about, info.level, info.msg, now=info.name not in _BEFORE_NODE_FINISHED)

    def finish(self, outcome: Any) -> int:
        """Take `dbtRunner`'s result, and return the exit code."""
        try:
            return self._exit_code(outcome)
        finally:
            with self._sending:
                self._silent = True
                self._pipe.close()

    def _exit_code(self, outcome: Any) -> int:
        if outcome.exception is not None:
            self._send("", {}, "error", str(outcome.exception) or type(outcome.exception).__name__)
            return 2
        # Even under --no-write-json: only this file has the last word on microbatch models, sources and hooks.
        name = {"RunExecutionResult": "run_results", "RunResultsArtifact": "run_results", "FreshnessResult": "sources"}
        if (stem := name.get(type(outcome.result).__name__)) and not _flag("WRITE_JSON"):
            outcome.result.write(str(self._target_path / f"{stem}.json"))
        return 0 if outcome.success else 1

    def _start(self) -> None:
        adapter: Any = next(iter(FACTORY.adapters.values()))
        manifest = adapter.get_macro_resolver()
        selected = set(selected_resources.SELECTED_RESOURCES)  # `dbt retry` leaves it empty
        nodes = [node for key, node in manifest.nodes.items() if key in selected or not selected]
        outputs = [node for node in nodes if node.resource_type in OUTPUT_TYPES and not node.is_ephemeral_model]
        only = self._report.only
        if only is not None and (strays := sorted({node.unique_id for node in outputs}.difference(only))):
            self._send("RiversStrays", {"unique_ids": strays})
            self._silent = True
            raise _Strays
        self._unfinished, self._nodes = selected, manifest.nodes
        self._batched = {node.unique_id for node in outputs if node.config.get("incremental_strategy") == "microbatch"}
        tests = {
            node.unique_id: [node.fqn, getattr(node, "attached_node", None), node.depends_on.nodes]
            for node in (*nodes, *manifest.unit_tests.values())
            if node.resource_type in ("test", "unit_test")
        }
        self._send("RiversPlanned", {"tests": tests, "batched": sorted(self._batched), "exact": bool(selected)})
        if self._report.descriptions:
            relations = {node.unique_id: node for node in outputs}
            self._describer = Describer(adapter, relations, self._report, self._send, in_background=bool(selected))

    def _finished(self, unique_id: str, status: str | None, rows: float | None) -> None:
        if not self._describer:
            return
        if status in BUILT and unique_id not in self._batched:
            self._describer.add(unique_id, touched_no_row=rows == 0)
        was_awaited = unique_id in self._unfinished
        self._unfinished.discard(unique_id)
        # After its last node dbt closes every connection, the describer's too.
        if (was_awaited and not self._unfinished) or (status in _FAILED and _flag("FAIL_FAST")):
            self._describer.close()

    def _send(
        self, name: str, data: dict[str, Any], level: str = "debug", message: str = "", *, now: bool = True
    ) -> None:
        info = {"name": name, "level": level, "msg": message, "invocation_id": get_invocation_id()}
        line = json.dumps({"info": info, "data": data}, default=str)
        with self._sending:
            if not self._silent:
                self._pipe.write(line + "\n")
                if now:
                    self._pipe.flush()


def _unique_id(data: Any) -> str:
    """dbt leaves an event blank if protobuf cannot hold a value of it, such as a date in the node's `meta`."""
    return str(data.node_info.unique_id or get_node_info().get("unique_id", ""))


def _outcome(data: Any) -> dict[str, Any]:
    """Only what the step reads. dbt's own conversion is slow, and fails on an infinite number in `meta`."""
    node, result = data.node_info, data.run_result
    response = result.adapter_response
    return {
        "node_info": {
            "unique_id": node.unique_id,
            "node_name": node.node_name,
            "materialized": node.materialized,
            "node_relation": {"relation_name": node.node_relation.relation_name},
        },
        "run_result": {
            "status": result.status,
            "message": result.message,
            "execution_time": result.execution_time,
            "num_failures": result.num_failures,
            "adapter_response": {"rows_affected": response["rows_affected"]} if "rows_affected" in response else {},
        },
    }


def _flag(name: str) -> bool:
    return bool(getattr(flags.get_flags(), name))  # type: ignore[no-untyped-call]
