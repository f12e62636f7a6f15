"""Looks at what only Sling can read, by way of its copies: files in other stores, workbooks and documents."""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rivers_sling.compat.versions import SLING
from rivers_sling.definition.connections import Endpoint
from rivers_sling.plan import columns, file_formats, ties
from rivers_sling.plan.file_types import Contents
from rivers_sling.plan.loads import Load
from rivers_sling.run import source_files, source_rows
from rivers_sling.run.command import Command
from rivers_sling.run.probes import Probe
from rivers_sling.run.source_files import CARRY_THEIR_TYPES, DECODED_BY_SLING, File, Unreadable

_URL = "_sling_stream_url"
_AS_TEXT = {"*": "string"}
# Delimiters and quotes that no text has, so that each line is one value.
_LINES = {"format": "csv", "header": False, "delimiter": "\x01", "null_if": "\x02", "fields_per_rec": 1}
_NO_QUOTES = {"quote": "\x02", "escape": "\x02"}


class Copies:
    """Finds what one stream holds. We read its files ourselves where we can.

    Args:
        load: The stream.
        source: Its connection.
        newer_than: Older files are left out.
        command: Starts Sling.
        log: Told why Sling reads the stream once more.
    """

    def __init__(self, load: Load, source: Endpoint, newer_than: float, command: Command, log: logging.Logger) -> None:
        self._load, self._source, self._newer_than, self._command, self._log = load, source, newer_than, command, log
        self._options = {key: value for key, value in load.source_options.items() if key != "columns"}

    def contents(self) -> Contents | None:
        """None where the values carry their own types, or DuckDB reads them for Sling.

        Raises:
            ValueError: Sling would misread a file.
            SlingError: Sling cannot read them either.
        """
        load, options = self._load, self._options
        if not self._source.is_files:
            return self._of_values(None)
        if load.settings.get("sql") or options.get("format") not in (None, "csv", "json", "jsonlines", "xlsx", "xml"):
            return None
        if not options.get("format") and CARRY_THEIR_TYPES.search(load.name):
            return None
        if load.name.lower().endswith(".zip"):
            self._refuse_bent_archive()
            return None
        is_decoded = DECODED_BY_SLING.search(f".{options.get('format') or load.name}")
        if (options.get("jmespath") or options.get("jq")) and not is_decoded:
            return self._of_json()
        try:
            written = source_files.contents(load, self._files())
            is_blank = not written.delimiters and not written.is_partial
            if is_blank and any(CARRY_THEIR_TYPES.search(file.path) for file in self._files()):
                return None
        except Unreadable as why:
            self._log.info(f"Sling reads {load.name} once more, as text, to find the types of its columns: {why}.")
            first = self._first_row()
            kind = f".{options.get('format') or first.get(_URL)}".lower()
            if not first or CARRY_THEIR_TYPES.search(kind):
                return None
            if ".json" in kind:
                return self._of_json()
            if DECODED_BY_SLING.search(kind):
                return self._of_values(Contents(options, delimiters={""} if ".xml" in kind else set()))
            written = self._of_lines()
        if written.is_partial:
            written.refuse_mixed_formats()
            return self._of_values(written)
        if options.get("skip_lines"):
            self._refuse_unskipped(written)
        has_transforms = options.get("transforms") or load.settings.get("transforms")
        return self._of_values(written) if has_transforms and written.profiles else written

    def _files(self) -> Iterator[File]:
        return (file for file in source_files.files_of(self._load, self._source) if file.changed > self._newer_than)

    def _copy(self, options: Mapping[str, Any], **keys: Any) -> Probe:
        load = self._load
        own = {key: load.settings[key] for key in ("files", "sql", "where") if load.settings.get(key)}
        # With no type to guess, Sling takes no sample, and then thinks that there are no rows.
        env = {"SLING_ALLOW_EMPTY": "true", "SLING_STREAM_URL_COLUMN": str(self._source.is_files).lower()}
        env |= {"SAMPLE_SIZE": size} if (size := self._command.setting("SAMPLE_SIZE")) else {}
        stream = {**own, "source_options": options, **keys}
        return source_rows.one(self._source, load.name, stream, self._command, self._newer_than, env)

    def _of_json(self) -> Contents:
        """Each record is the value of one column."""
        load, found = self._load, Contents(self._options, delimiters={""})
        probe = self._copy({**self._options, "flatten": False}, transforms=load.settings.get("transforms"))
        for inside in itertools.islice(ties.of_source(next(probe.rows(load.name), {})), 1):
            with probe.file(load.name).open(encoding="utf-8") as lines:
                for name, texts in file_formats.json_columns(lines, self._options, load.type_of, {}, inside):
                    found.add(name, texts, "")
        return found

    def _of_values(self, written: Contents | None) -> Contents:
        """The values after Sling's transforms, as text, which no guess of a type can bend."""
        load = self._load
        found = dataclasses.replace(written, profiles={}) if written else Contents(self._options, delimiters={""})
        keys = {key: one for key, one in columns.reading_keys(load).items() if key in ("select", "transforms")}
        is_json = written and written.delimiters == {""} and not written.is_partial  # where `*` loses all values
        as_text = dict.fromkeys(written.profiles, "string") if written and is_json else _AS_TEXT
        rows = self._copy(self._options, columns=as_text, **keys).rows(load.name)
        while batch := list(itertools.islice(rows, 5000)):
            for name in dict.fromkeys(name for row in batch for name in ties.of_source(row)):
                values = [str(value) for row in batch if (value := row.get(name)) is not None]
                found.add(name, values, min(found.delimiters, default=""))
        if "*" in found.profiles:  # Sling renames a lone column
            found.profiles = dict.fromkeys(ties.of_source(self._first_row()), found.profiles["*"])
        return found

    def _first_row(self) -> dict[str, Any]:
        return next(self._copy({**self._options, "limit": 1}).rows(self._load.name), {})

    def _of_lines(self) -> Contents:
        """Sling copies the lines of CSV files without their ends. Only inside a value do those matter."""
        own = {key: self._options[key] for key in ("compression", "encoding") if key in self._options}
        load = self._load.having(source_options={**self._options, "encoding": None, "format": "csv"})
        lines = self._copy(own | _LINES | _NO_QUOTES, columns=_AS_TEXT)
        found = source_files.contents(load, self._rebuilt(lines, {}))
        if not found.line_ends or "16" in str(own.get("encoding")):
            return found
        # Read as UTF-16, a whole file is one value, whose characters have the bytes of each line end.
        own.pop("encoding", None)
        whole = self._copy(own | _LINES, columns=_AS_TEXT, transforms=["decode_utf16"]).rows(load.name)
        ends = {row[_URL]: re.findall(rb"\r?\n|\r\xff\xfd$", _value(row).encode("utf-16-be")) for row in whole}
        if not ends or not all(ends.values()):
            raise ValueError(str(SLING.lapsed("see the line ends inside its values", self._command.version())))
        return source_files.contents(load, self._rebuilt(lines, ends))

    def _rebuilt(self, lines: Probe, ends: Mapping[str, list[bytes]]) -> list[File]:
        folder, paths = self._command.new_folder(), dict[str, Path]()
        waiting = collections.defaultdict(lambda: iter(()), {url: iter(own) for url, own in ends.items()})
        for url, rows in itertools.groupby(lines.rows(self._load.name), lambda row: str(row[_URL])):
            with paths.setdefault(url, folder / str(len(paths))).open("ab") as file:
                for row in rows:
                    end = b"\n" if next(waiting[url], b"\n") == b"\n" else b"\r\n"
                    file.write(_value(row).encode() + end)
        names = {url: re.sub(r"\.(zst|zstd|snappy)$", "", url) for url in paths}
        return [File(names[url], 0, 0, functools.partial(io.FileIO, path)) for url, path in paths.items()]

    def _refuse_unskipped(self, written: Contents) -> None:
        if not ties.of_source(self._first_row()).keys() <= written.profiles.keys():
            version = self._command.version()
            raise ValueError(f"Sling {version} ignores skip_lines. Upgrade it, or remove those lines from the file.")

    def _refuse_bent_archive(self) -> None:
        """Sling takes neither types nor options for a zip archive, so its guesses must be right as they are."""
        load, sample = self._load.having(source_options={}), int(self._command.setting("SAMPLE_SIZE") or 900)
        try:
            found = source_files.contents(load, (member for file in self._files() for member in self._members(file)))
        except Unreadable as why:
            raise ValueError(f"We cannot look into this zip archive, since {why}. Unpack it, or use gzip.") from None
        count, bent = 0, None
        for count, row in enumerate(self._copy({}).rows(load.name), 1):  # noqa: B007
            bent = bent or next((name for name, value in row.items() if found.was_guessed(name, value)), None)
        if count > sample:
            raise ValueError(
                f"Sling takes no types for a zip archive, and would bend its values to fit the first {sample} rows. "
                f"Unpack it, or set SAMPLE_SIZE above its {count} rows."
            )
        if bent := bent or next((name for name, ends in found.line_ends.items() if "\r\n" in ends), None):
            raise ValueError(f"Sling takes no types for a zip archive, and would change the column {bent}. Unpack it.")

    def _members(self, file: File) -> Iterator[File]:
        with contextlib.ExitStack() as stack:
            copy = stack.enter_context((self._command.new_folder() / "archive").open("w+b"))
            shutil.copyfileobj(stack.enter_context(file.open()), copy)
            try:
                archive = stack.enter_context(zipfile.ZipFile(copy))
            except zipfile.BadZipFile as error:
                raise ValueError(f"{file.path} cannot be read: {error}") from None
            for member in (one for one in archive.infolist() if one.file_size):
                opener: Any = functools.partial(archive.open, member)
                yield File(f"{file.path}/{member.filename}", file.changed, member.file_size, opener)


def _value(row: Mapping[str, Any]) -> str:
    return str(next(iter(ties.of_source(row).values())) or "")
