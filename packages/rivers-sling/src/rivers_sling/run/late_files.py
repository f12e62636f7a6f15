"""Finds files that Sling would skip for ever, since their time of change is not after the start of the last load.

That is so of a file that was moved into place, and of one that was written in the very second when that load began.
"""

import hashlib
from collections.abc import Sequence

import rivers_integration_kit as kit
from rivers_sling.run.source_files import File

_NOTE = "sling/files"
_MOST_NAMES = 10


def refuse_late(
    files: Sequence[File], listed_at: float, last_load: float, journal: kit.Journal, output: str, name: str
) -> None:
    """Compare a stream's files with those of its last run, and note them for the next.

    Args:
        files: Its files.
        listed_at: When they were listed.
        last_load: When its last load began. 0 if Sling will read all files.
        journal: Keeps the note.
        output: Its output.
        name: Its name.

    Raises:
        ValueError: A file is late.
    """
    by_stamp = {_stamp(file): file for file in files if file.size}
    if last_load and (before := journal.read(output, f"{_NOTE} {name}")):
        new = (by_stamp[stamp] for stamp in by_stamp.keys() - set(before["files"]))
        # Sling compares whole seconds. It has found those that came between our listing and its start.
        late = sorted(
            file.path
            for file in new
            if int(file.changed) <= last_load and not before["listed_at"] <= file.changed < int(last_load)
        )
        if late:
            raise ValueError(
                f"Sling would skip {', '.join(late[:_MOST_NAMES])}, which came after the last run but has no later "
                "time of change. Touch each such file to load it, or take it away if the table has its rows."
            )
    journal.write(output, f"{_NOTE} {name}", {"listed_at": listed_at, "files": sorted(by_stamp)})


def _stamp(file: File) -> str:
    """Without its folder, since a file that is done may be moved to another."""
    name = file.path.rpartition("/")[2]
    return hashlib.sha256(ascii((name, int(file.changed), file.size)).encode()).hexdigest()[:12]
