"""Adds up the outcomes of an output's loads, and gives its verdict to the ledger."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.tables import table_of
from rivers_sling.plan.loads import Load
from rivers_sling.results.events import Outcome

Result = rs.Materialization | rs.Observation

# In other targets, a load that fails at its last step leaves the table empty.
_ROLL_BACK = ("postgres", "sqlite", "sqlserver")
# Here, as in a file, Sling keeps what it had read when the source breaks off. A merge that fails has deleted its rows.
_KEEP_HALF = ("duckdb", "motherduck", "ducklake")
_GAP = (
    "Some of its rows may have been written, and the next run would skip all others up to their highest update_key. "
    'Load it once with replicate(mode="full-refresh").'
)


class Verdicts:
    """Waits for every load of an output, since a wildcard has many.

    Args:
        ledger: Gets the verdicts.
        outputs: The output of each stream, by the stream's key.
        loads: What will run.
        wildcards: The keys of the streams that were expanded.
        target: Where they write.
    """

    def __init__(
        self,
        ledger: kit.Ledger,
        outputs: Mapping[str, str],
        loads: Sequence[Load],
        wildcards: set[str],
        target: Endpoint,
    ) -> None:
        self._ledger, self._outputs, self._wildcards, self._target = ledger, outputs, wildcards, target
        self._loads = {load.name: load for load in loads}
        self._expected = collections.Counter(load.stream for load in loads)
        self._outcomes: dict[str, list[Outcome]] = collections.defaultdict(list)

    def add(self, outcome: Outcome) -> Iterator[Result]:
        stream = self._loads[outcome.name].stream
        outcomes = self._outcomes[stream]
        outcomes.append(outcome)
        if len(outcomes) < self._expected[stream]:
            return
        del self._outcomes[stream]
        output, written = self._outputs[stream], [outcome for outcome in outcomes if not outcome.skipped]
        if any(outcome.error for outcome in outcomes):
            self._fail(stream, outcomes)
        elif written:
            yield self._ledger.written(output, self._metadata(stream, written))
        else:
            yield self._ledger.untouched(output, str(outcomes[0].skipped), {"sling/stream": stream})

    def abandon(self) -> None:
        """Fail the wildcards that were cut short, since a part of them may be written."""
        for stream, outcomes in self._outcomes.items():
            self._fail(stream, outcomes)

    def _fail(self, stream: str, outcomes: Sequence[Outcome]) -> None:
        failures = [outcome for outcome in outcomes if outcome.error]
        reasons = [
            f"{one.name}: {one.error}" if one.name != self._outputs[stream] else str(one.error) for one in failures
        ]
        keeps_half = self._target.is_files or self._target.type in _KEEP_HALF
        halves = [self._loads[one.name] for one in failures if keeps_half and one.broke_off and not one.taken_back]
        # A merge has dropped the old form of its rows, which stay missing until the next run.
        lacks_rows = any(one.taken_back and self._loads[one.name].settings.get("primary_key") for one in failures)
        written = [self._loads[one.name] for one in outcomes if one.touched or one.in_doubt]
        spoiled = any(one.touched or (one.emptied and self._target.type not in _ROLL_BACK) for one in failures)
        has_gap = self._target.is_database and any(load.resumes for load in halves)
        self._ledger.failed(
            self._outputs[stream],
            "\n".join([*reasons, _GAP] if has_gap else reasons) or "not all of its tables were loaded",
            bad_data=spoiled or lacks_rows or bool(halves),
            retry=not has_gap and not any(load.appends for load in (*written, *halves)),
        )

    def _metadata(self, stream: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        def total(attribute: str) -> Any:
            known = [value for outcome in outcomes if (value := getattr(outcome, attribute)) is not None]
            return sum(known) if known else None

        logged = [outcome.object for outcome in outcomes if outcome.object]
        objects = logged if self._target.is_files else [str(table_of(name) or name) for name in logged]
        size, seconds = total("size"), total("seconds")
        is_wildcard = stream in self._wildcards
        return {  # the web UI lists the first three
            "sling/rows_written": total("rows"),
            "sling/object": None if is_wildcard else min(objects, default=None),
            "sling/objects": sorted(objects) if is_wildcard else None,
            "sling/duration": None if seconds is None else rs.MetadataValue.duration(seconds),
            "sling/bytes": None if size is None else rs.MetadataValue.bytes(size),
            "sling/stream": stream,
        }
