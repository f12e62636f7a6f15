"""Adds up the outcomes of an output's loads, and gives its verdict to the ledger."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence

import rivers_integration_kit as kit
from rivers_sling.definition.tables import table_of
from rivers_sling.plan import refusals
from rivers_sling.plan.loads import HOW_TO_REFRESH, Load
from rivers_sling.plan.plan import Plan
from rivers_sling.plan.readings import SourceColumn
from rivers_sling.results.events import Outcome
from rivers_sling.results.metadata import kit_column, metadata_of

# In other targets, a load that fails at its last step leaves the table empty, or gone.
_ROLL_BACK = ("postgres", "sqlite", "sqlserver")
# Here, as in a file, Sling keeps what it had read when the source breaks off. A merge that fails has deleted its rows.
KEEP_HALF = ("duckdb", "motherduck", "ducklake")
GAP = (
    "Some of its rows may have been written, and another run would skip all others up to their highest update_key. "
    f"Load it once with {HOW_TO_REFRESH}."
)


class Verdicts:
    """Waits for every load of an output, since a wildcard has many.

    Args:
        ledger: Gets the verdicts.
        outputs: The output of each stream, by the stream's key.
        loads: What will run.
        wildcards: The keys of the streams that were expanded.
        discovered: Those of them that stand only for tables without an output of their own.
        plan: Their plan.

    Attributes:
        columns: The columns that each load reads, where they are known, by its name.
    """

    def __init__(
        self,
        ledger: kit.Ledger,
        outputs: Mapping[str, str],
        loads: Sequence[Load],
        wildcards: Collection[str],
        discovered: Collection[str],
        plan: Plan,
    ) -> None:
        self._ledger, self._outputs, self._wildcards, self._plan = ledger, outputs, wildcards, plan
        self.columns: dict[str, list[SourceColumn]] = {}
        self._discovered, self._target = discovered, plan.route.target
        self._keeps_half = self._target.is_files or self._target.type in KEEP_HALF
        self._loads = {load.name: load for load in loads}
        self._expected = collections.Counter(load.stream for load in loads)
        self._outcomes: dict[str, list[Outcome]] = collections.defaultdict(list)

    def add(self, outcome: Outcome) -> Iterator[kit.Result]:
        stream = self._loads[outcome.name].stream
        if not outcome.error:
            outcome.error = refusals.without_licence(self._loads[outcome.name], outcome.unlicensed)
        outcomes = self._outcomes[stream]
        outcomes.append(outcome)
        if len(outcomes) < self._expected[stream]:
            return
        del self._outcomes[stream]
        output, written = self._outputs[stream], [outcome for outcome in outcomes if not outcome.skipped]
        changed = any(map(self._may_have_changed, outcomes))
        if any(outcome.error for outcome in outcomes):
            self._fail(stream, outcomes, changed=changed)
        elif written or changed:
            metadata = metadata_of(
                stream, written, is_wildcard=stream in self._wildcards, to_files=self._target.is_files
            )
            rows, edited = metadata["sling/rows_written"], stream in self._plan.edited
            columns = self._columns_of(stream, outcomes)
            if columns and self._plan.route.source.is_files:  # shown, but not compared: it varies with the values
                typed = (kit.Column(column.name, column.kind) for column in self.columns[outcome.name])
                metadata["rivers/schema"] = kit.column_schema(typed, self._ledger.masker)
            yield self._ledger.written(
                output, metadata, rows_written=rows, changed=changed, edited=edited, columns=columns
            )
        else:
            yield self._ledger.untouched(output, str(outcomes[0].skipped), {"sling/stream": stream})

    def writing(self, name: str) -> None:
        """Sling has begun to write this load straight into the target. After a kill, nobody could give a verdict."""
        load, target = self._loads[name], self._target
        is_in_place = target.is_files or load.replaces or (load.merges and target.type in KEEP_HALF)
        if is_in_place and target.type not in _ROLL_BACK:
            self._ledger.overwriting(self._outputs[load.stream], "Sling began to overwrite it, and has not finished")

    def abandon(self) -> None:
        """Fail the wildcards that were cut short, since a part of them may be written."""
        for stream, outcomes in self._outcomes.items():
            self._fail(stream, outcomes, changed=True)

    def _columns_of(self, stream: str, outcomes: Sequence[Outcome]) -> list[kit.Column]:
        """The source's, since a table keeps a column that was renamed there. A wildcard has `table.column`."""
        names = sorted(outcome.name for outcome in outcomes)
        if stream not in self._wildcards:
            return [kit_column(column, "") for column in self.columns.get(names[0], ())]
        if stream in self._discovered or self._plan.route.source.is_files or not all(map(self.columns.get, names)):
            return []  # its tables differ from run to run, which is no change of columns
        return [kit_column(column, f"{table_of(name)}.") for name in names for column in self.columns[name]]

    def _may_have_changed(self, outcome: Outcome) -> bool:
        load = self._loads[outcome.name]
        if outcome.skipped and not outcome.error:
            return False
        got_far = outcome.streamed if self._keeps_half else outcome.reached_table
        if outcome.touched or outcome.in_doubt or outcome.emptied or (outcome.error and got_far):
            return True
        runs_code = load.runs_own_code or load.compares_ends or bool(self._plan.config.get("hooks"))
        if outcome.error:
            return runs_code and outcome.parts_started > 0
        return outcome.rows != 0 or load.replaces or runs_code or self._target.is_files

    def _fail(self, stream: str, outcomes: Sequence[Outcome], *, changed: bool) -> None:
        failures = [outcome for outcome in outcomes if outcome.error]
        titled = [(self._loads[one.name].title, one.error) for one in failures]
        reasons = [f"{title}: {error}" if title != self._outputs[stream] else str(error) for title, error in titled]
        halves = [self._loads[one.name] for one in failures if self._keeps_half and one.broke_off]
        written = [self._loads[one.name] for one in outcomes if one.touched or one.in_doubt]
        has_gap = self._target.is_database and any(load.resumes for load in halves)
        self._ledger.failed(
            self._outputs[stream],
            "\n".join([*reasons, GAP] if has_gap else reasons) or "not all of its tables were loaded",
            bad_data=bool(halves) or any(map(self._spoiled, failures)),
            retry=not has_gap
            and not any(one.unlicensed for one in failures)
            and not any(load.appends for load in (*written, *halves)),
            changed=changed,
            edited=stream in self._plan.edited,
            columns=self._columns_of(stream, outcomes) if any(one.is_refused for one in failures) else (),
        )

    def _spoiled(self, failure: Outcome) -> bool:
        if failure.touched or self._target.type in _ROLL_BACK:
            return failure.touched
        # Sling drops the table of a full refresh without a word.
        return failure.emptied or (self._loads[failure.name].replaces and failure.reached_table)
