"""Keeps an append from writing a row twice. The rows and the mark cannot be saved in one transaction.

So a note goes before the rows. A run that finds one asks the target what has arrived, and refuses if it cannot tell.
"""

import contextlib
import dataclasses
import functools
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

import rivers_integration_kit as kit
from rivers_onetl.errors import CannotTell, OnetlError
from rivers_onetl.plan.plan import Plan
from rivers_onetl.run import destination
from rivers_onetl.run.run import Run
from rivers_onetl.state.append_notes import Note
from rivers_onetl.state.marks import MarkStore, mark_name

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Append:
    """One transfer's append. Its notes are under the name of its mark, or else of its output and each partition."""

    def __init__(self, run: Run, plan: Plan, store: MarkStore, mark: str | None) -> None:
        self._run, self._plan, self._store, self._mark = run, plan, store, mark
        self._keys = [partition.key for partition in plan.partitions]
        self._names = [mark] if mark else [mark_name(run.output, key) for key in self._keys] or [run.output]
        read = None if mark else plan.read_version
        self._own = Note(run.context.run_id or "", _attempt_of(run.context), plan.target, read)
        self._journal = kit.Journal(run.context)
        self._notes: dict[str, list[Note]] = {}
        self._doubts: list[Note] = []

    def restore(self) -> None:
        """A store that has never seen this append may be a new one, in place of one that was lost with its disk."""
        for name in self._names:
            copy = self._journal.read(self._run.output, f"onetl/appends/{name}")
            if copy and not self._store.was_ever_claimed(name):
                notes = self._store.append_notes(name)
                notes.write(notes.parse(copy))

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Enter it with the mark held."""
        run = self._run
        with contextlib.ExitStack() as claims:
            for name in [] if self._mark else self._names:
                claims.enter_context(self._store.claim("append", name, run.context.log))
            self._notes = {name: self._read(name) for name in self._names}
            self._doubts = [note for notes in self._notes.values() for note in notes if self._is_doubt(note)]
            try:
                yield
            except BaseException:
                with contextlib.suppress(Exception):  # the note that is there already is the careful one
                    if run.progress.still_writing:
                        self._note(dataclasses.replace(self._own, state="still_writing"))
                    elif not run.progress.unmarked:
                        self._note(None)
                raise
            if not self._mark:
                self._note(dataclasses.replace(self._own, state="finished"))

    @property
    def has_doubts(self) -> bool:
        """Whether `prepare` will read the batch, and may leave rows out."""
        return any(map(self._is_doubt, self._doubts))

    def prepare(self, source: "DataFrame", batch: "DataFrame") -> "DataFrame":
        """Note that this batch is about to be written. Returns those of its rows that the target does not have."""
        if self._run.mark:
            self._doubts = list(filter(self._is_doubt, self._doubts))
        if self._doubts:
            batch = self._missing(source, batch)
        if self._mark:
            hwm = self._plan.strategy.hwm
            # An earlier note that reaches further stands until the mark has passed it.
            further = [note.up_to for note in self._doubts if not note.is_covered_by(hwm)]
            self._own = dataclasses.replace(self._own, up_to=further[0] if further else hwm.serialize())
        self._note(self._own)
        return batch

    def batch_is_marked(self) -> None:
        """Should a later batch fail and leave nothing, this one's note is the one to go back to."""
        self._notes = {name: self._with(self._own, notes) for name, notes in self._notes.items()}

    def _read(self, name: str) -> list[Note]:
        notes = self._store.append_notes(name)
        if self._mark or notes.exists():
            return notes.read()
        return self._store.format_1_notes(self._own, self._run.output, self._keys)

    def _is_doubt(self, note: Note) -> bool:
        own, mark = self._own, self._run.mark
        if mark:
            return note.read is None and not note.is_covered_by(mark.saved.hwm)
        if note.read is None or note.target != own.target:
            return False
        if note.state != "finished":
            return True
        # rivers retries a plain asset whatever it has done. And a partition's rows are the same on any day.
        retried = bool(own.run) and note.run == own.run and note.attempt != own.attempt
        return not self._plan.may_skip and (retried or (self._has_fixed_rows and note.read == own.read))

    @property
    def _has_fixed_rows(self) -> bool:
        """A window of time has them also when the user's own `where` or `transform` selects it."""
        return bool(self._plan.limits) or any(partition.start for partition in self._plan.partitions)

    def _missing(self, source: "DataFrame", batch: "DataFrame") -> "DataFrame":
        try:
            if any(note.state == "still_writing" for note in self._doubts):
                raise CannotTell("Spark's tasks were still writing when that step ended")
            if any(note.target != self._plan.target for note in self._doubts):
                raise CannotTell(f"this run writes {self._plan.target}")
            missing = destination.missing_rows(self._plan, source, batch)
        except CannotTell as why:
            self._run.refused = True
            raise OnetlError(self._refusal(why)) from None
        if missing is None:  # the target is empty, so nothing of any earlier append is left
            self._notes = {name: [n for n in notes if not self._is_doubt(n)] for name, notes in self._notes.items()}
            self._doubts = []
            return batch
        self._run.context.log.info(f"{self._run.output}: only rows that an earlier append has not left are written.")
        return missing

    def _refusal(self, why: CannotTell) -> str:
        note, mark = self._doubts[0], self._run.mark
        who = "an earlier attempt of this run" if note.run == self._own.run else f"the run {note.run}"
        what = "has appended its rows to" if note.state == "finished" else "broke off, and may have left rows in"
        value = mark and mark.saved.hwm and mark.saved.hwm.value
        rows = "its rows" if value is None else f"the rows whose {self._plan.reader.hwm.expression} is above {value}"
        calls = " and ".join(f"clear_append({name!r})" for name in self._names)
        fix = "Drop the target" if self._plan.may_skip else f"Delete {rows} there"
        return (
            f"Nothing was written: {who} {what} {note.target}. Which rows are missing cannot be told, because {why}. "
            f"{fix}, call the resource's {calls}, and run again."
        )

    def _note(self, note: Note | None) -> None:
        """Store the earlier notes, with this one in place of those that it outdates."""
        for name, notes in self._notes.items():
            document = self._store.append_notes(name).write(self._with(note, notes) if note else notes)
            self._journal.write(self._run.output, f"onetl/appends/{name}", document)

    def _with(self, new: Note, notes: list[Note]) -> list[Note]:
        def outdated(note: Note) -> bool:
            if note.read == new.read and (self._mark or note.target == new.target):
                return True
            return note.state == "finished" and note.run != new.run and not self._has_fixed_rows

        return [*(note for note in notes if not outdated(note)), new]


@functools.lru_cache(maxsize=1024)
def _attempt_of(context: kit.Context) -> str:
    """rivers does not number a step's attempts, but gives each a context of its own."""
    return uuid.uuid4().hex
