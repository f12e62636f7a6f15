"""Reads a stream's CSV or JSON files before Sling does, for their columns' types and for what Sling would lose."""

import codecs
import collections
import csv
import fnmatch
import functools
import gzip
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TextIO

from rivers_sling.definition.connections import Endpoint, with_connections
from rivers_sling.errors import SlingError
from rivers_sling.plan import file_formats, ties
from rivers_sling.plan.file_types import Contents
from rivers_sling.plan.loads import Load
from rivers_sling.results.events import NO_FILE
from rivers_sling.run.command import Command
from rivers_sling.run.probes import Probe, run_all

_CARRY_THEIR_TYPES = re.compile(r"\.(parquet|avro|arrow|xlsx|sas7bdat|xml)(\.|$)", re.IGNORECASE)
_XML = re.compile(r"\.xml(\.|$)", re.IGNORECASE)
_UNKNOWN_PACKING = re.compile(r"\.(zip|zst|zstd|snappy)$", re.IGNORECASE)
_RESHAPE_RECORDS = ("jmespath", "jq", "skip_lines", "transforms")
_SCHEME = re.compile(r"^file://|^\w+://[^/]*/?")


class File(NamedTuple):
    path: str
    changed: float
    size: int
    open: Callable[[], io.RawIOBase]


class Unreadable(Exception):
    """Only Sling can read these files."""


def contents(load: Load, source: Endpoint, newer_than: float) -> Contents | None:
    """What the stream's newer files hold. None where they carry their own types, or DuckDB reads them for Sling.

    Raises:
        ValueError: Sling would misread a file.
        Unreadable: We cannot read the files.
    """
    options, found = load.source_options, Contents(load.source_options)
    if load.settings.get("sql") or options.get("format") not in (None, "csv", "json", "jsonlines"):
        return None
    if own := next((key for key in _RESHAPE_RECORDS if options.get(key) or load.settings.get(key)), None):
        raise Unreadable(f"it uses {own}")
    for path, changed, _, opener in files_of(load, source):
        if changed <= newer_than:
            continue
        if not options.get("format") and _CARRY_THEIR_TYPES.search(path):
            found.delimiters.update([""] if _XML.search(path) else [])
            continue
        if _UNKNOWN_PACKING.search(path):
            raise Unreadable(f"{path} is packed with something else than gzip")
        try:
            with io.BufferedReader(opener()) as file, _as_text(file, options) as text:
                _add(path, text, load, found)
        except (OSError, EOFError) as error:
            raise ValueError(f"{path} cannot be read: {error}") from None
        except UnicodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as that, or tell Sling its encoding.") from None
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}: {error}") from None
    return found


def contents_by_sling(load: Load, source: Endpoint, newer_than: float, command: Command) -> Contents | None:
    """The same for files that only Sling can read. It copies their values as text, which no guess of a type can bend.

    Raises:
        ValueError: Sling would misread a file.
        SlingError: Sling cannot read them either.
    """
    options = {key: value for key, value in load.source_options.items() if key != "columns"}
    if not options.get("format") and _CARRY_THEIR_TYPES.search(load.name):
        return None
    stream = {key: load.settings[key] for key in ("files", "transforms") if key in load.settings}
    # With no type to guess, Sling takes no sample, and then thinks that there are no rows.
    env = {"SLING_ALLOW_EMPTY": "true", "SLING_STREAM_URL_COLUMN": "true"}
    if newer_than and "://" not in source.name:
        newer = Endpoint(source.name, {**source.properties, "SLING_FS_TIMESTAMP": str(int(newer_than))})
        env = with_connections(env, [newer])

    def copy(own: Mapping[str, Any], **more: Any) -> Probe:
        streams = {load.name: {**stream, "source_options": {**options, "flatten": False, **own}, **more}}
        run_all([probe := Probe(source, streams, command, env=env)])
        if probe.errors and not (newer_than and probe.errors[load.name] == NO_FILE):
            raise SlingError(probe.errors[load.name])
        return probe

    if load.name.lower().endswith(".zip"):
        sample = int(command.setting("SAMPLE_SIZE") or 900)
        if (count := sum(1 for _ in copy({}).rows(load.name))) > sample:
            raise ValueError(
                f"Sling takes no types for a zip archive, and would bend its values to fit the first {sample} rows. "
                f"Unpack it, or set SAMPLE_SIZE above its {count} rows."
            )
        return None
    found, first = Contents(options), next(copy({"limit": 1}).rows(load.name), {})
    names, kind = list(ties.of_source(first)), f".{options.get('format') or first.get('_sling_stream_url')}".lower()
    if not names or _CARRY_THEIR_TYPES.search(kind):
        return None
    if ".json" in kind:  # each record is then the value of one column
        found.delimiters.add("")
        with copy({}).file(load.name).open(encoding="utf-8") as lines:
            for name, texts in file_formats.json_columns(lines, options, load.type_of, inside=names[0]):
                found.add(name, texts, "")
        return found
    rows = copy({}, columns={"*": "string"}).rows(load.name)
    while batch := list(itertools.islice(rows, 5000)):
        for name in dict.fromkeys(name for row in batch for name in ties.of_source(row)):
            values = [str(value) for row in batch if (value := row.get(name)) is not None]
            found.add(
                names[0] if name == "*" else name, values, options.get("delimiter") or ""
            )  # a lone one is renamed
    return found


def _as_text(file: "io.BufferedReader[Any]", options: Mapping[str, Any]) -> TextIO:
    encoding = str(options.get("encoding") or "utf8").replace("windows", "cp").removesuffix("_bom")
    buffered: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    if buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    try:
        return io.TextIOWrapper(buffered, "utf-8-sig" if encoding == "utf8" else encoding, newline="")
    except LookupError:
        raise Unreadable(f"its encoding is {options['encoding']}") from None


def _add(path: str, text: TextIO, load: Load, found: Contents) -> None:
    options = load.source_options
    start = text.read(file_formats.SAMPLE) + text.readline(file_formats.SAMPLE)
    named = options.get("format") or next(iter(re.findall(r"\.(csv|json)l?(?:ines)?(?:\.|$)", path.lower())), None)
    if named != "csv" and (named or start.lstrip().startswith(("[", "{"))):
        chunks = itertools.chain([start], iter(lambda: text.read(1 << 18), ""))
        batches, delimiter = file_formats.json_columns(chunks, options, load.type_of), ""
    else:
        delimiter = options.get("delimiter") or file_formats.delimiter_of(start)
        if len(delimiter) != 1:
            raise Unreadable("its delimiter is more than one character")
        start += "" if start.endswith("\n") else text.readline()
        lines, line_ends = (
            itertools.chain(io.StringIO(start, newline=""), text),
            collections.defaultdict[str, set[str]](set),
        )
        batches = file_formats.csv_columns(lines, delimiter, options, line_ends)
    for name, values in batches:
        found.add(name, values, delimiter)
    found.delimiters.update([delimiter] if start.strip() else [])
    for name, ends in line_ends.items() if delimiter else ():
        found.line_ends[name] |= ends
        # Sling then takes every CR for the end of a line, and can drop the rest of the file.
        if ends != {"\n"} and "\n" not in [*start.split("\r", 2), "\n"][1]:
            raise ValueError(f"the column {name} holds a CR that Sling would take for the end of a row. Remove it.")


def files_of(load: Load, source: Endpoint) -> Iterator[File]:
    """The stream's files. As in Sling, a folder stands for everything below it, and `*` matches `/` too."""
    pattern = _SCHEME.sub("", load.name)
    if "{" in pattern:
        raise Unreadable("only Sling can fill in its name")
    root = re.split(r"[*?]", pattern)[0].rpartition("/")[0] if re.search(r"[*?]", pattern) else pattern.rstrip("/")
    is_glob = root != pattern.rstrip("/")
    if source.type == "file":
        found = _local_files(root)
    elif source.type == "s3":
        found = _s3_files(load.name, root, source.options)
    else:
        raise Unreadable(f"its files are in {source.type}")
    listed = [_SCHEME.sub("", str(path)) for path in load.settings.get("files") or ()]
    for file in found:
        path = file.path.removeprefix("./")
        if listed:
            if any(path.startswith(own) or fnmatch.fnmatchcase(path, f"*{own}") for own in listed):
                yield file
        elif not is_glob or fnmatch.fnmatchcase(path, pattern.removeprefix("./")):
            yield file


def _local_files(root: str) -> Iterator[File]:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(root or ".") for name in sorted(names))
    for path in [root] if os.path.isfile(root) else filter(os.path.isfile, below):
        yield File(path, os.path.getmtime(path), os.path.getsize(path), functools.partial(io.FileIO, path))


def _s3_files(name: str, root: str, options: Mapping[str, Any]) -> Iterator[File]:
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    options = {key.lower().removeprefix("aws_"): value for key, value in options.items()}
    if options.keys() & {"profile", "role_arn"} or not options.get("access_key_id"):
        raise Unreadable("its connection has no access_key_id, so only Sling can sign in")
    keys = ("access_key_id", "secret_access_key", "session_token", "endpoint", "region")
    config: Any = {key: str(options[key]) for key in keys if options.get(key)}
    if "://" not in config.get("endpoint", "://"):
        config["endpoint"] = f"https://{config['endpoint']}"
    bucket = name.split("/")[2] if "://" in name else options.get("bucket")
    try:
        store = S3Store(
            bucket, client_options={"allow_http": True, "timeout": "1day"}, retry_config={"max_retries": 2}, **config
        )
        objects = [one for batch in store.list(root or None) for one in batch] or [store.head(root)]
    except FileNotFoundError:
        return
    except BaseError as error:
        raise Unreadable(f"its bucket cannot be listed ({str(error).splitlines()[0]})") from None
    for one in objects:
        if one["size"]:
            download = functools.partial(_Download, store, one["path"])
            yield File(one["path"], one["last_modified"].timestamp(), one["size"], download)


class _Download(io.RawIOBase):
    """An object in S3, read as it arrives."""

    def __init__(self, store: Any, path: str) -> None:
        self._chunks = (chunk for _ in [path] for chunk in store.get(path).stream(1 << 20))
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        from obstore.exceptions import BaseError

        try:
            self._rest = self._rest or memoryview(next(self._chunks, b""))
        except BaseError as error:
            raise OSError(str(error).splitlines()[0]) from None
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
