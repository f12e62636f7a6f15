"""Notes on appends. One is written before its rows, so the next run knows what may have arrived."""

import contextlib
import dataclasses
import hashlib
import json
from typing import Any, Literal

from etl_entities.hwm import HWM, ColumnHWM, HWMTypeRegistry

from rivers_onetl.errors import OnetlError

FORMAT = 2


@dataclasses.dataclass(frozen=True)
class Note:
    """One append.

    Attributes:
        run: Its run.
        attempt: Tells the attempts of that run's step apart.
        target: Its table or folder.
        read: A hash of what it read. None for an append with a mark.
        state: `"still_writing"` when its step has ended and Spark's tasks had not.
        up_to: The mark that covers its rows, as onETL serializes it.
    """

    run: str
    attempt: str
    target: str
    read: str | None = None
    state: Literal["begun", "still_writing", "finished"] = "begun"
    up_to: dict[str, Any] | None = None

    def is_covered_by(self, hwm: HWM[Any] | None) -> bool:
        end = self.up_to and HWMTypeRegistry.parse(dict(self.up_to))
        if not end or end.value is None:  # the source had no rows
            return True
        if hwm is None or hwm.value is None:
            return False
        return bool(hwm.value >= end.value if isinstance(hwm, ColumnHWM) else hwm.value == end.value)


@dataclasses.dataclass(frozen=True)
class AppendNotes:
    """The notes under one name, in one object of an obstore store. Change them only with the claim on that name."""

    store: Any
    path: str

    def exists(self) -> bool:
        try:
            return bool(self.store.head(self.path))
        except FileNotFoundError:
            return False

    def read(self) -> list[Note]:
        try:
            return self.parse(json.loads(bytes(self.store.get(self.path).bytes())))
        except FileNotFoundError:
            return []
        except (ValueError, KeyError, TypeError) as error:
            raise OnetlError(
                f"{self.path} in the store of marks is not readable ({type(error).__name__}: {error}). Make sure that "
                "the target holds no part of an append, and call clear_append()."
            ) from None

    def parse(self, document: dict[str, Any]) -> list[Note]:
        if document["format"] != FORMAT:
            raise OnetlError(f"{self.path} has format {document['format']!r}, not {FORMAT}. Upgrade rivers-onetl.")
        return [Note(**note) for note in document["appends"]]

    def write(self, notes: list[Note]) -> dict[str, Any]:
        document = {"format": FORMAT, "appends": [dataclasses.asdict(note) for note in notes]}
        self.store.put(self.path, json.dumps(document, indent=1).encode())
        return document


def format_1_notes(store: Any, own: Note, output: str, keys: list[str]) -> list[Note]:
    """What the first release noted: an append of this run that broke off, and the last one that finished."""
    found, run, target, read = [], own.run, own.target, own.read
    places: dict[Any, tuple[str, object]] = {
        "begun": ("append", {"run": run, "asset": output, "target": target}),
        "finished": ("appended", [output, target, keys]),
    }
    for state, (kind, about) in places.items():
        path = f"onetl-{kind}-{hashlib.sha256(json.dumps(about).encode()).hexdigest()[:32]}.json"
        with contextlib.suppress(FileNotFoundError):
            note = json.loads(bytes(store.get(path).bytes()))
            found.append(Note(note["run"], note.get("attempt", ""), target, read, state))
    return found
