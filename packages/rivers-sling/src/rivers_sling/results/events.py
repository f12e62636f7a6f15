"""Reads Sling's log, which is the only account of what it did. It is asked for as JSON lines."""

import json
import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from rivers_sling.compat import wordings
from rivers_sling.compat.versions import SLING
from rivers_sling.definition.tables import comparable

NO_FILE = "no file matches it"

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LEVELS = {"trace": logging.DEBUG, "debug": logging.DEBUG, "info": logging.INFO}
# Sling quotes the SQL that failed, and then gives PostgreSQL's reason.
_BLOCK_START, _BLOCK_END = "do 'declare staged regclass", "end'"
_OUR_BLOCK = re.compile(rf"{_BLOCK_START}.*?\n{_BLOCK_END}(?:\s*pq: ([^\n]*))?", re.DOTALL)
_MOST_ERROR_TEXT = 4_000_000


@dataclass(frozen=True)
class Message:
    level: int
    text: str
    is_record: bool


@dataclass
class Outcome:
    """What became of one stream.

    Attributes:
        error: Why it failed.
        skipped: Why it rightly wrote nothing.
        touched: Rows reached the target, even if the stream then failed.
        in_doubt: It ended at a point where nobody knows whether they did.
        emptied: Sling got as far as truncating the table, or creating it anew.
        streamed: Sling began to write, to a file or to its staging table.
        is_refused: SQL of ours has failed it, and has left the table as it was.
        unlicensed: What Sling has left out, for lack of a licence.
    """

    name: str
    error: str | None = None
    skipped: str | None = None
    touched: bool = False
    in_doubt: bool = False
    emptied: bool = False
    rows: int | None = None
    size: int | None = None
    object: str | None = None
    seconds: float | None = None
    parts_started: int = 0
    parts_succeeded: int = 0
    parts_ended: int = 0
    streamed: bool = False
    is_refused: bool = False
    unlicensed: str = ""

    def without(self, repeats: int) -> "Outcome":
        """The outcome, less the rows that the table had already."""
        if not repeats or not self.rows:
            return self
        rows = self.rows - repeats
        return replace(self, rows=rows, touched=rows > 0, size=self.size and self.size * rows // self.rows)

    @property
    def lost_race(self) -> bool:
        """Whether it failed by bad timing alone, before it wrote to its table.

        Another process created the schema, or switched the SQLite source to WAL, just as this one tried to. Or, on a
        very busy machine, Sling found its staging table in DuckDB empty.
        """
        error = self.error or ""
        return bool(
            wordings.STAGING_WAS_EMPTY.search(error) or (not self.streamed and wordings.LOST_RACE.search(error))
        )

    @property
    def reached_table(self) -> bool:
        """Whether a failed stream may have got beyond its staging table."""
        return self.streamed and not wordings.FAILED_WHILE_STAGING.search(self.error or "")

    @property
    def broke_off(self) -> bool:
        """Whether it failed while writing, and its error does not show that the target was spared."""
        unfinished = self.streamed and self.parts_succeeded < max(self.parts_started, 1)
        return unfinished and self.error is not None and not wordings.NO_ROW_CHANGED.search(self.error)


def message_of(line: str) -> Message:
    if found := wordings.RECORD.match(line):
        try:
            record = json.loads(found[1])
            return Message(_LEVELS.get(record["lvl"], logging.WARNING), _COLOUR.sub("", record["msg"]).strip(), True)
        except (ValueError, KeyError, TypeError):
            pass
    return Message(logging.WARNING, line, False)


def started(message: Message) -> str | None:
    """The stream that starts with this message."""
    found = wordings.START.fullmatch(message.text) if message.is_record else None
    return found[1] if found else None


class LogReader:
    """Follows one Sling process.

    Args:
        names: Its streams.
        version: Gives Sling's version, for the error about a log that we cannot read.
        held: The streams that can still fail after Sling says that they succeeded: through a hook, or a later chunk.
        may_skip: The streams with `ignore_existing`, for which Sling may write nothing and not say so.
        in_order: False when Sling runs threads, whose lines cannot be told apart.
    """

    def __init__(
        self,
        names: Sequence[str],
        version: Callable[[], str],
        *,
        held: Collection[str] = (),
        may_skip: Collection[str] = (),
        in_order: bool = True,
    ) -> None:
        self._version, self._may_skip = version, may_skip
        self._open = {name: Outcome(name) for name in names}
        self._names = {comparable(name).strip(): name for name in names} | {name: name for name in names}
        self._held, self._in_order = held, in_order
        self._unattributed = Outcome("")
        self._current, self._since = self._unattributed, 0.0
        self._failures: int | None = None
        self._errors: list[str] = []
        self._error_size = 0
        self.problem: str | None = None
        self.is_quoting_us = False
        self._last = ""

    @property
    def stream(self) -> str:
        """The stream that is running."""
        return self._current.name

    def read(self, message: Message, now: float) -> Outcome | None:
        """Take in one message. Returns a stream's outcome once nothing can change it."""
        text, current = message.text, self._current
        goes_on = self.is_quoting_us and not self._last.startswith(_BLOCK_END)
        self.is_quoting_us, self._last = not message.is_record and (goes_on or _BLOCK_START in text), text
        if not message.is_record:
            self._keep_error(text)
        elif feature := wordings.UNLICENSED.match(text):
            current.unlicensed += f"{feature[1]} "
        elif summary := wordings.SUMMARY.match(text):
            self._failures, self._current = int(summary[1]), self._unattributed
        elif (name := started(message)) is not None:
            self._current = self._outcome_of(name) if self._in_order else self._unattributed
            self._current.parts_started += 1
            self._since = now
        elif rows := wordings.ROWS.fullmatch(text):
            current.rows, current.object = (current.rows or 0) + int(rows["rows"]), rows["object"]
            current.touched = current.touched or current.rows > 0
            if rows["size"]:
                size = float(rows["size"]) * 1000 ** " kMGTP".index(rows["unit"] or " ")
                current.size = (current.size or 0) + round(size)
        elif text.startswith(wordings.STREAMING):
            current.streamed, current.touched = True, current.touched or text.endswith(wordings.DIRECT)
        elif text.startswith(wordings.EMPTIED):
            current.emptied = current.streamed  # before that, it is the staging table
        elif text == wordings.POST_SQL:
            current.in_doubt = True
        elif text == wordings.NO_FILES:
            current.error = NO_FILE
        elif text.startswith((wordings.SUCCEEDED, wordings.FAILED)):
            return self._end(current, now, succeeded=text.startswith(wordings.SUCCEEDED))
        elif why := next((why for start, why in wordings.NOTHING_WRITTEN.items() if start.match(text)), None):
            current.skipped = why
        return None

    def finish(self, returncode: int | None) -> list[Outcome]:
        """The outcomes of all other streams. A failure that belongs to none of them is left in `problem`."""
        general, *sections = wordings.SECTION.split("\n".join(self._errors))
        errors = [
            (self._outcome_of(name), text.strip()) for name, text in zip(sections[::2], sections[1::2], strict=True)
        ]
        strays = [
            f"{name}: {text}" for name, (outcome, text) in zip(sections[::2], errors, strict=True) if not outcome.name
        ]
        for outcome, text in errors:
            outcome.error = _OUR_BLOCK.sub("", text)
            if (block := _OUR_BLOCK.search(text)) and block[1]:
                outcome.error, outcome.is_refused = block[1], True
                outcome.streamed = outcome.emptied = outcome.in_doubt = False
        if returncode and (strays or not errors):
            self.problem = "\n".join(strays) or general.strip() or f"Sling ended with exit code {returncode}."
        every_failure_is_known = returncode == 0 or (not strays and self._failures == len(errors) > 0)
        remaining = [outcome for outcome in self._open.values() if not outcome.error]
        for outcome in remaining:
            if not self._in_order:
                self._guess(outcome, enough=self._unattributed.parts_succeeded >= len(remaining))
            if every_failure_is_known and outcome.parts_succeeded >= max(outcome.parts_started, 1):
                self._succeed(outcome)
            elif outcome.parts_succeeded:
                outcome.error = "its rows were written, but the replication then failed or was stopped"
            elif returncode == 0:
                self._give_up(outcome)
            else:
                outcome.error = "Sling ended before it finished this stream"
                outcome.in_doubt |= outcome.parts_started > outcome.parts_ended or not self._in_order
        return list(self._open.values())

    def _end(self, outcome: Outcome, now: float, *, succeeded: bool) -> Outcome | None:
        outcome.seconds = (outcome.seconds or 0) + now - self._since
        outcome.parts_ended += 1
        outcome.parts_succeeded += succeeded
        if not succeeded or outcome.error or outcome.name in self._held or outcome.name not in self._open:
            return None
        self._succeed(outcome)
        return self._open.pop(outcome.name)

    def _succeed(self, outcome: Outcome) -> None:
        if outcome.rows:
            outcome.skipped = None  # it was only one empty chunk
        elif outcome.rows is None and self._in_order and not outcome.skipped:
            if outcome.name in self._may_skip and not outcome.streamed:
                outcome.skipped = "the target exists, and the stream has ignore_existing"
            else:
                self._give_up(outcome)

    def _give_up(self, outcome: Outcome) -> None:
        outcome.error, outcome.in_doubt = str(SLING.lapsed("tell from the log what was written", self._version())), True

    def _guess(self, outcome: Outcome, *, enough: bool) -> None:
        outcome.parts_succeeded, outcome.touched = int(enough), self._unattributed.touched
        if self._unattributed.skipped or self._unattributed.error:
            outcome.skipped = "a stream wrote nothing, and with SLING_THREADS the log does not tell which"

    def _outcome_of(self, logged: str) -> Outcome:
        name = self._names.get(logged) or self._names.get(comparable(wordings.PART.sub("", logged)).strip(), "")
        return self._open.get(name) or Outcome("")

    def _keep_error(self, line: str) -> None:
        if line == wordings.REPORT:  # the closing report repeats every error, under its stream's name
            self._errors, self._error_size = [], 0
        elif self._error_size < _MOST_ERROR_TEXT and not line.startswith(wordings.REPORT_TITLE):
            self._errors.append(line.removeprefix("~ "))
            self._error_size += len(line) + 50
