"""Finds files that Sling would skip for ever, since their time of change is not after the start of the last load.

That is so of a file that was moved into place, and of one that was written in the very second when that load began.
"""

import dataclasses
import hashlib
import math
import re
import time
from collections.abc import Collection

import rivers_integration_kit as kit
from rivers_sling.definition.connections import Endpoint, with_connections
from rivers_sling.definition.tables import with_date
from rivers_sling.errors import SlingError
from rivers_sling.plan.loads import Load
from rivers_sling.run import probes, source_files, source_rows
from rivers_sling.run.command import Command
from rivers_sling.run.source_files import File

_NOTE, _NOTE_OF_NAMES = "sling/files", "sling/file names"
_MOST_NAMES = 10


def refuse_late(
    load: Load, source: Endpoint, last_load: float, journal: kit.Journal, output: str, command: Command
) -> None:
    """Compare a stream's files with those of its last run, and note them for the next.

    Args:
        load: The stream.
        source: Its connection.
        last_load: When its last load began. 0 if Sling will read all files.
        journal: Keeps the note.
        output: Its output.
        command: Starts Sling, which lists the files that we cannot.

    Raises:
        ValueError: A file is late.
        SlingError: The files cannot be listed.
    """
    listed_at = time.time()
    try:
        files = [file for file in source_files.files_of(load, source) if file.size]
        note, paths = f"{_NOTE} {load.name}", {_stamp(file): file.path for file in files}

        def changed_after(instant: float) -> Collection[str]:
            return {file.path for file in files if file.changed >= instant}

    except source_files.Unreadable:
        note, paths = f"{_NOTE_OF_NAMES} {load.name}", {_digest(one): one for one in _listed(load, source, 0, command)}

        def changed_after(instant: float) -> Collection[str]:
            return _listed(load, source, math.floor(instant) - 1, command)

    if last_load and (before := journal.read(output, note)):
        # Sling compares whole seconds. It has found those that came between our listing and its start.
        late = {paths[stamp] for stamp in paths.keys() - set(before["files"])}
        late = late and late.difference(changed_after(int(last_load) + 1))
        late = late and late - {*changed_after(before["listed_at"])}.difference(changed_after(int(last_load)))
        if late:
            raise ValueError(
                f"Sling would skip {', '.join(sorted(late)[:_MOST_NAMES])}, which came after the last run but has no "
                "later time of change. Touch each such file to load it, or take it away if the table has its rows."
            )
    journal.write(output, note, {"listed_at": listed_at, "files": sorted(paths)})


def _listed(load: Load, source: Endpoint, newer_than: float, command: Command) -> Collection[str]:
    """Sling tells no times, but can leave the older files out."""
    if source.type == "http":  # it has no listing, and is read in each run
        return ()
    source = dataclasses.replace(source, name="RIVERS_SLING_SOURCE")
    pattern = re.sub(r"\{\w+\}", "*", source_files.SCHEME.sub("", with_date(load.name)))
    env = with_connections(probes.AS_JSON, [source]) | source_rows.newer_files(source, newer_than)
    process = command.sling("conns", "discover", source.name, "--pattern", pattern, "--recursive", env=env)
    rows = probes.answer_of(process).get("rows") or ()
    if process.returncode:
        raise SlingError(f"Its files could not be listed: {probes.failure_of(process)}")
    return {path for _, path, kind, *_ in rows if kind == "file" and source_files.is_chosen(load, path)}


def _stamp(file: File) -> str:
    """Without its folder, since a file that is done may be moved to another."""
    return _digest((file.path.rpartition("/")[2], int(file.changed), file.size))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
