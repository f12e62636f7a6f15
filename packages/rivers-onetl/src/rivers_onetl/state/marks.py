"""High-water marks on an object store. docs/onetl.md describes the format."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import re
import time
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from etl_entities.hwm import HWM, ColumnHWM, HWMTypeRegistry
from obstore.store import LocalStore, from_url

import rivers_integration_kit as kit
from rivers_onetl.errors import OnetlError
from rivers_onetl.state.append_notes import AppendNotes, Note, format_1_notes
from rivers_onetl.state.leases import claimed
from rivers_onetl.state.series import Series

FORMAT = 1
_REVISIONS_KEPT = 10
_SUBJECTS = {"mark": "the mark {}", "append": "the append of {}", "target": "the target {}"}
# obstore takes the settings of its HTTP client apart from the store's, and panics when they are mixed.
_OF_THE_CLIENT = re.compile(r"(allow|default|http[12]|pool|proxy|randomize)_\w+|\w*timeout|user_agent|root_certificate")


@dataclasses.dataclass(frozen=True)
class Owner:
    """The transfer that a mark belongs to. `filter` is a hash of the reader's `where`, and `source` its server."""

    asset: str
    target: str
    partition: str | None = None
    filter: str | None = None
    source: str | None = None


@dataclasses.dataclass(frozen=True)
class LastWindow:
    """What the transfer that moved a mark has read: `rows` of the source, `above` the mark as it was serialized."""

    above: dict[str, Any] | None
    rows: int
    read_at: float


@dataclasses.dataclass(frozen=True)
class Saved:
    hwm: HWM[Any] | None = None
    owner: Owner | None = None
    utc_offsets: list[int] | None = None
    window: LastWindow | None = None


def mark_name(name: str, partition: str | None) -> str:
    return name if partition is None else f"{name}@{partition}"


def _file_name(name: str) -> str:
    return f"{re.sub(r'[^a-z0-9]+', '_', name.lower())[:60]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _utc_offsets() -> list[int]:
    return [-time.timezone, -time.altzone]


class MarkStore:
    def __init__(self, url: str, options: Mapping[str, Any], lease: float) -> None:
        self._lease = lease
        if "://" not in url or url.startswith("file://"):
            folder = url2pathname(url.removeprefix("file://")) if "://" in url else url
            self.url = str(Path(folder).expanduser().resolve())
            self._store: Any = LocalStore(self.url, mkdir=True)
        else:
            self.url = url.rstrip("/")
            client: Any = {name: value for name, value in options.items() if _OF_THE_CLIENT.fullmatch(name)}
            config = {name: value for name, value in options.items() if name not in client}
            self._store = from_url(url, client_options=client, **config)

    def names(self) -> list[str]:
        folders = self._store.list_with_delimiter("marks")["common_prefixes"]
        every = [Series(self._store, folder, _REVISIONS_KEPT) for folder in folders]
        records = [self._record(series, number) for series in every if (number := series.newest())]
        return sorted(record["name"] for record in records if record["hwm"])

    def read(self, name: str) -> Saved:
        revisions = self._series("marks", name, _REVISIONS_KEPT)
        return self._saved(revisions, revisions.newest())

    def was_ever_set(self, name: str) -> bool:
        return bool(self._series("marks", name, _REVISIONS_KEPT).newest())

    def was_ever_claimed(self, name: str) -> bool:
        return any(self._claims(kind, name).newest() for kind in ("mark", "append"))

    def append_notes(self, name: str) -> AppendNotes:
        return AppendNotes(self._store, f"appends/{_file_name(name)}.json")

    def format_1_notes(self, own: Note, output: str, keys: list[str]) -> list[Note]:
        return format_1_notes(self._store, own, output, keys)

    def clear_appends(self, name: str, log: logging.Logger) -> None:
        with self.claim("mark", name, log), self.claim("append", name, log):
            self.append_notes(name).write([])

    def overwrite(self, name: str, hwm: HWM[Any] | None, log: logging.Logger) -> None:
        """Set the mark without reading it, so that this also repairs a damaged one."""
        with self.claim("mark", name, log):
            revisions, notes = self._series("marks", name, _REVISIONS_KEPT), self.append_notes(name)
            before = Saved()
            with contextlib.suppress(OnetlError):
                before = self.read(name)
            Mark(name, revisions, revisions.newest(), Saved()).write(hwm)
            # Rows that are read again on purpose are no doubt. Those of an append that broke off still are.
            if notes.exists():
                notes.write([note for note in notes.read() if note.read or not note.is_covered_by(before.hwm)])

    def names_of(self, asset: str, partitions: Collection[str]) -> list[str]:
        """The marks that this asset last moved, but for those of its other partitions."""
        owners = {name: owner for name in self.names() if (owner := self.read(name).owner) and owner.asset == asset}
        return [
            name
            for name, owner in owners.items()
            if owner.partition in partitions or not name.endswith(f"@{owner.partition}")
        ]

    def start_again(self, mark: "Mark", run: str, owner: Owner | None = None) -> None:
        """Reset the mark, with a note that has the next append look for the rows which it covered.

        `owner` stands in where the mark has none, as after `set_mark`.
        """
        hwm, owner, notes = mark.saved.hwm, mark.saved.owner or owner, self.append_notes(mark.name)
        if hwm and owner:
            unfinished = [note for note in notes.read() if note.read or not note.is_covered_by(hwm)]
            notes.write([*unfinished, Note(run, "", owner.target, None, "finished", hwm.serialize())])
            mark.write(None)

    @contextlib.contextmanager
    def open(self, name: str, log: logging.Logger) -> Iterator["Mark"]:
        """Wait until no other run has the mark, and keep it for the block."""
        with self.claim("mark", name, log):
            revisions = self._series("marks", name, _REVISIONS_KEPT)
            number = revisions.newest()
            yield Mark(name, revisions, number, self._saved(revisions, number))

    @contextlib.contextmanager
    def claim(self, kind: str, name: str, log: logging.Logger) -> Iterator[None]:
        """Take turns with every run that uses this store. `kind` is "mark", "append" or "target"."""
        subject = _SUBJECTS[kind].format(name)
        with (
            kit.mutex(f"{subject} in {self.url}", log=log),
            claimed(self._claims(kind, name), subject, self._lease, log),
        ):
            yield

    def _claims(self, kind: str, name: str) -> Series:
        return self._series("claims" if kind == "mark" else f"{kind}-claims", name, 3)

    def _series(self, kind: str, name: str, keep: int) -> Series:
        return Series(self._store, f"{kind}/{_file_name(name)}", keep)

    def _saved(self, revisions: Series, number: int) -> Saved:
        if not number:
            return Saved()
        record = self._record(revisions, number)
        with self._reading(revisions, number):
            hwm, owner, window = record["hwm"], record["owner"], record.get("window")
            parsed, last = hwm and HWMTypeRegistry.parse(hwm), window and LastWindow(**window)
            return Saved(parsed, owner and Owner(**owner), record["utc_offsets"], last)

    def _record(self, revisions: Series, number: int) -> dict[str, Any]:
        with self._reading(revisions, number):
            record: dict[str, Any] = json.loads(revisions.read(number))
            if record["format"] != FORMAT:
                raise OnetlError(
                    f"{self.url}/{revisions.path(number)} has format {record['format']!r}, and this release reads "
                    f"format {FORMAT}. Upgrade rivers-onetl."
                )
        return record

    @contextlib.contextmanager
    def _reading(self, revisions: Series, number: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise OnetlError(
                f"{self.url}/{revisions.path(number)} is not a readable mark ({type(error).__name__}: {error}). "
                "Delete it to go back one revision, or use set_mark() or reset_mark()."
            ) from None


@dataclasses.dataclass
class Mark:
    """A mark that this run holds."""

    name: str
    revisions: Series
    number: int
    saved: Saved

    def check(self, wanted: HWM[Any], owner: Owner, *, rolling_target: bool = False) -> None:
        """Refuse a mark that was made by reading something else, or for another target. Either would skip data."""
        if difference := self._difference(wanted, owner):
            raise OnetlError(
                f"The mark {self.name} {difference}, so going on from it could skip data. Give this transfer's hwm "
                f"another name, or start again with reset_mark({self.name!r})."
            )
        previous = self.saved.owner
        if self.saved.hwm and previous and previous.target != owner.target and not rolling_target:
            raise OnetlError(
                f"The mark {self.name} covers what was written to {previous.target}, so {owner.target} would lack "
                f"that. To fill it from the start, call reset_mark({self.name!r}). If the data has moved there, call "
                f"set_mark(read_mark({self.name!r})). If each target is meant to get only what is new, as with a "
                "folder for each day, pass rolling_target=True."
            )

    def advance(self, hwm: HWM[Any] | None, owner: Owner, window: LastWindow | None = None) -> None:
        """Save the mark if it has moved forward. A strategy's `offset` can leave it behind the stored one."""
        before = self.saved.hwm
        if hwm is None or hwm.value is None or (before and before.value == hwm.value):
            return
        if not (isinstance(before, ColumnHWM) and before.value is not None and hwm.value < before.value):
            self.write(hwm, owner, window)

    def write(self, hwm: HWM[Any] | None, owner: Owner | None = None, window: LastWindow | None = None) -> None:
        hwm = hwm and hwm.model_copy(update={"name": self.name})
        record = {
            "format": FORMAT,
            "name": self.name,
            "saved_at": datetime.now(UTC).isoformat(),
            "utc_offsets": _utc_offsets(),
            "owner": owner and dataclasses.asdict(owner),
            "hwm": hwm and hwm.serialize(),
            **({"window": dataclasses.asdict(window)} if window else {}),
        }
        if not self.revisions.append(self.number, record):
            raise OnetlError(f"Another run moved the mark {self.name} after this one had lost its claim on it.")
        self.number, self.saved = self.number + 1, Saved(hwm, owner, _utc_offsets(), window)

    def _difference(self, wanted: HWM[Any], owner: Owner) -> str | None:
        hwm, previous = self.saved.hwm, self.saved.owner
        if hwm is None:
            return None
        if hwm.entity != wanted.entity:
            return f"is of the source {hwm.entity}, not of {wanted.entity}"
        if hwm.expression != wanted.expression:
            return f"follows {hwm.expression}, not {wanted.expression}"
        if previous and previous.source not in (None, owner.source):
            return (
                f"is of {previous.source}, not of {owner.source} (if that has only moved, keep the mark with "
                f"set_mark(read_mark({self.name!r})))"
            )
        # An asset may be renamed, and a rolling target changes too, but not both at once.
        if previous and previous.asset != owner.asset and previous.target != owner.target:
            return f"belongs to the asset {previous.asset}, which writes {previous.target}"
        if previous and previous.partition != owner.partition and previous.filter != owner.filter:
            return f"was made by the partition {previous.partition} with another `where` (see partition_column=)"
        # Spark hands a timestamp over as local time, without its zone.
        if isinstance(hwm.value, datetime) and not hwm.value.tzinfo and self.saved.utc_offsets != _utc_offsets():
            return "is a local time of another time zone (run every step with the same TZ)"
        return None
