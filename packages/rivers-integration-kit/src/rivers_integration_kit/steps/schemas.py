"""Each output's columns in the journal: those of its last load, or those that were last accepted."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.steps import gate, journal
from rivers_integration_kit.tables.schema_change import SchemaChange

_ADVICE = "Nothing else opens the gate for it."
_CHANGED_BACK = (
    "its columns changed, and have changed back. A table that keeps its old rows needs a full refresh, "
    "because the rows that came in between may lack values."
)


class Comparison(NamedTuple):
    """`is_new` says that no earlier load has met the change. `refusal` is why the table is now bad data."""

    change: SchemaChange | None = None
    is_new: bool = False
    refusal: str | None = None


def read_ahead(run: host.Run, outputs: Sequence[str]) -> dict[str, Any]:
    """The entries that only the table's writer changes. An action can accept a refused change at any time."""
    entries = journal.for_each(outputs, lambda output: journal.read(run, "columns", output) or {})
    return {output: entry for output, entry in entries.items() if "refused" not in entry}


def compare(
    run: host.Run, output: str, partitions: gate.Partitions, columns: Mapping[str, str], strict: bool, entry: Any
) -> Comparison:
    """Once `strict` has refused a change, it refuses each load until `accept_schema`. `entry` may be read ahead."""
    if strict or entry is None:
        entry = journal.read(run, "columns", output) or {}
    refused, refusal = entry.get("refused") or {}, None
    # A load that does not know its columns, such as an empty one, changes nothing.
    if not (columns := columns or refused.get("columns") or {}):
        return Comparison()
    change = SchemaChange.between(entry.get("known", columns), columns)
    advice = f"To go on, run the action accept_schema on {output}. {_ADVICE}"
    if strict and change and change.breaks_readers:
        refusal = f"{warning(change)} {advice}"
    elif strict and refused:
        refusal = f"{_CHANGED_BACK} {advice}"
    if refusal:
        # In other partitions, the marks keep the reason that they were made with.
        reasons = refused.get("reasons", {}) | dict.fromkeys(partitions or [""], refusal)
        journal.write(run, {**entry, "refused": {"columns": columns, "reasons": reasons}}, "columns", output)
    elif entry != {"known": columns}:
        journal.write(run, {"known": columns}, "columns", output)
    return Comparison(change, refused.get("columns") != columns, refusal)


def warning(change: SchemaChange) -> str:
    rename = " After a rename, a table that keeps its old rows needs a full refresh to fill the new column."
    return f"its columns changed: {change}.{rename if change.added and change.removed else ''}"


def mark_again(run: host.Run, output: str) -> None:
    """Tests that pass do not accept a change."""
    for partition, reason in _refused(run, output).get("reasons", {}).items():
        gate.mark(run, output, [partition] if partition else [], reason)


def _refused(run: host.Run, output: str) -> Any:
    return (journal.read(run, "columns", output) or {}).get("refused") or {}


def _accept(run: host.Run, output: str) -> bool:
    if not (refused := _refused(run, output)):
        return False
    journal.write(run, {"known": refused["columns"]}, "columns", output)
    for partition in refused["reasons"]:
        partitions = [partition] if partition else []
        # A mark for another reason, such as a test that has failed since, stays.
        if all(reason.endswith(_ADVICE) for reason in gate.reasons(run, output, partitions)):
            gate.unmark(run, output, partitions)
    return True


def _accept_schema(context: Any) -> rs.ActionResult:
    name = context.asset_name
    reason = "its new columns are accepted" if host.on_run(context, _accept, name) else "no change was waiting"
    context.log.info(f"{name}: {reason}.")
    return rs.ActionResult.unchanged({"reason": reason})


ACCEPT_SCHEMA = rs.AssetAction(
    "accept_schema",
    rs.Outcome.Unchanged,
    partitioning=rs.ActionPartitioning.Keyless,
    description="Accept the columns of the last load, and let the steps that read this table run again.",
)(_accept_schema)
