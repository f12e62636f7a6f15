"""The lasting gate: marks on assets that hold bad data, and the check that stops their readers."""

import functools
import json
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import rivers as rs

from rivers_integration_kit import host
from rivers_integration_kit.errors import BadInput
from rivers_integration_kit.steps import journal, unproven
from rivers_integration_kit.steps.unproven import Unproven

_MARKS = "rivers-integrations-bad-data"
_MOST_LISTED = 20

Partitions = Sequence[str]  # as JSON, which a worker can send


class _Mark(NamedTuple):
    asset: str
    partition: str | None

    @property
    def member(self) -> str:
        return urllib.parse.quote(json.dumps(self), safe="")


def check_gate(context: host.Context) -> None:
    """Raise `BadInput` while something that this asset reads holds bad data. The kit's own steps call it for you."""
    if context.run_id:
        host.on_run(context, refuse_bad_input, outputs_of(context), partitions_as_json(context))


def outputs_of(context: host.Context) -> list[str]:
    return list(getattr(context, "output_selection", None) or [context.asset_name])


def partitions_as_json(context: host.Context) -> Partitions:
    return [key.to_json() for key in context.partition.keys] if context.partition else []


def refuse_bad_input(run: host.Run, outputs: Sequence[str], partitions: Partitions) -> None:
    if not (marks := _marks(run)):
        return
    if unknown := [name for name in outputs if name not in run.reads]:
        raise BadInput(
            f"This step did not run: some asset holds bad data, and rivers' storage does not say what {unknown[0]} "
            "reads. Other definitions have replaced these there. Load these again, or give each repository a storage."
        )
    own, inputs = set(_names(partitions)), set(_inputs(run, outputs, bool(partitions)))
    found = [
        mark
        for mark in marks
        if (mark.asset, False) in inputs or ((mark.asset, True) in inputs and mark.partition in {None, *own})
    ]
    if found:
        lines = [f"- {_describe(run, mark)}" for mark in found[:_MOST_LISTED]]
        more = [f"- and {len(found) - len(lines)} more"] if len(found) > len(lines) else []
        advice = (
            "Fix the cause, and materialize what is listed again. Passing its tests also opens the gate. "
            'To run this step all the same, give it gate="never".'
        )
        raise BadInput("\n".join(["This step did not run, because it reads bad data:", *lines, *more, advice]))


def marked(run: host.Run, partitions: Partitions) -> set[str]:
    """The assets that hold bad data in these partitions."""
    return {mark.asset for mark in _within(partitions, _marks(run))}


def reasons(run: host.Run, output: str, partitions: Partitions) -> list[str]:
    """Why the output is marked in these partitions."""
    own = _within(partitions, [mark for mark in _marks(run) if mark.asset == output])
    return [entry["reason"] for mark in own if (entry := journal.read(run, "bad", *mark))]


def mark(run: host.Run, output: str, partitions: Partitions, reason: str, since: str | None = None) -> None:
    """`since` is the run that spoiled it, if that is another."""
    for partition in _names(partitions):
        journal.write(run, {"run": since or run.id, "reason": reason}, "bad", output, partition)
        run.add_member(_MARKS, _Mark(output, partition).member)


def unmark(run: host.Run, output: str, partitions: Partitions) -> None:
    # No other run can have marked it in the last moment of our own write, so a list that old will do.
    for each in _within(partitions, [mark for mark in _marks(run, max_age=0.05) if mark.asset == output]):
        run.store(run.storage.delete_dynamic_partition, _MARKS, each.member)
        journal.write(run, None, "bad", *each)


def add_note(run: host.Run, note: Unproven) -> None:
    run.add_member(_MARKS, note.member)


def remove_note(run: host.Run, note: Unproven) -> None:
    run.remove_member(_MARKS, note.member)


def keys_of(partitions: Partitions) -> list[rs.PartitionKey | None]:
    return [*map(rs.PartitionKey.from_json, partitions)] or [None]


def _names(partitions: Partitions) -> list[str | None]:
    return [str(key) if key else None for key in keys_of(partitions)]


def _within(partitions: Partitions, marks: list[_Mark]) -> list[_Mark]:
    if not (partitions and marks):
        return marks
    names = {None, *_names(partitions)}
    return [mark for mark in marks if mark.partition in names]


def _marks(run: host.Run, max_age: float = 0.0) -> list[_Mark]:
    members = run.members(_MARKS, always=f"format-{journal.FORMAT}", max_age=max_age)
    read = [_read(member) for member in members if not member.startswith("format-")]
    if abandoned := [each for each in read if isinstance(each, Unproven) and each.is_abandoned(run)]:
        for note in abandoned:
            _mark_unproven(run, note)
        return _marks(run)
    return [each for each in read if isinstance(each, _Mark)]


@functools.lru_cache(maxsize=8192)
def _read(member: str) -> _Mark | Unproven:
    if member.startswith(unproven.PREFIX):
        return Unproven.of(member)
    return _Mark(*json.loads(urllib.parse.unquote(member)))


def _mark_unproven(run: host.Run, note: Unproven) -> None:
    """Every write looks at the marks before it is recorded, so no later run has mended one of these yet."""
    if run.storage.has_dynamic_partition(_MARKS, note.member):  # or its command has ended since the list was read
        for output in note.outputs:
            for key in keys_of(note.partitions):
                last = run.storage.get_latest_materialization(output, str(key) if key else None)
                if not (last and last.run_id == note.run and last.timestamp >= note.since):
                    mark(run, output, [key.to_json()] if key else [], unproven.REASON, since=note.run)
                    run.show_as_missing(output, [key])
    remove_note(run, note)


def _inputs(run: host.Run, outputs: Sequence[str], is_partitioned: bool) -> Iterator[tuple[str, bool]]:
    """What the outputs read, also through views, and whether they read only their own partition of it."""
    stack = [(name, is_partitioned) for name in outputs]
    own, seen = set(outputs), set(stack)
    while stack:
        reader, is_narrow = stack.pop()
        for name in run.reads.get(reader, ()):
            found = (name, is_narrow and run.reads_own_partition(reader, name))
            if name not in own and found not in seen:
                seen.add(found)
                yield found
                if (getattr(run.definition(name), "metadata", None) or {}).get("table/view") == "true":
                    stack.append(found)


def _describe(run: host.Run, mark: _Mark) -> str:
    place = f"{mark.asset}, partition {mark.partition}" if mark.partition else mark.asset
    entry = journal.read(run, "bad", *mark)
    return f"{place}, since run {entry['run']}: {entry['reason']}" if entry else place
