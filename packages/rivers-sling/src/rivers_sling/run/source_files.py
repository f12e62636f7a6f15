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
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TextIO

from rivers_sling.definition.connections import Endpoint
from rivers_sling.definition.tables import with_date
from rivers_sling.plan import file_formats
from rivers_sling.plan.file_types import Contents
from rivers_sling.plan.loads import Load

CARRY_THEIR_TYPES = re.compile(r"\.(parquet|avro|arrow|sas7bdat)(\.|$)", re.IGNORECASE)
DECODED_BY_SLING = re.compile(r"\.(xlsx|xml)(\.|$)", re.IGNORECASE)  # into text, whose types it then guesses
SCHEME = re.compile(r"^file://|^\w+://[^/]*/?")

_XML = re.compile(r"\.xml(\.|$)", re.IGNORECASE)
_UNKNOWN_PACKING = re.compile(r"\.(zst|zstd|snappy)$", re.IGNORECASE)
_CHUNK = 1 << 18


class File(NamedTuple):
    path: str
    changed: float
    size: int
    open: Callable[[], io.RawIOBase]


class Unreadable(Exception):
    """Only Sling can read these files."""


def contents(load: Load, files: Iterable[File]) -> Contents:
    """What these files of a stream hold, but for those that are neither CSV nor JSON.

    Raises:
        ValueError: Sling would misread a file.
        Unreadable: We cannot read the files.
    """
    options, found = load.source_options, Contents(load.source_options)
    for path, _, size, opener in files:
        kind = f".{options['format']}" if options.get("format") else path
        if not size and kind.lower().endswith(".csv") and path == _pattern_of(load):
            raise ValueError(f"{path} is empty, without even a header.")  # Sling fails on it, or now and then hangs
        if DECODED_BY_SLING.search(kind):
            found.delimiters.update([""] if _XML.search(kind) else [])
            found.is_partial = True
            continue
        if CARRY_THEIR_TYPES.search(kind):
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


def _as_text(file: "io.BufferedReader[Any]", options: Mapping[str, Any]) -> TextIO:
    encoding = str(options.get("encoding") or "utf8").replace("windows", "cp").removesuffix("_bom")
    buffered: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    if buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    try:
        return io.TextIOWrapper(buffered, "utf-8-sig" if encoding == "utf8" else encoding, newline="")
    except LookupError:
        raise ValueError(f"the encoding {options['encoding']} is not known") from None


def _add(path: str, text: TextIO, load: Load, found: Contents) -> None:
    options = load.source_options
    for _ in range(int(options.get("skip_lines") or 0)):
        text.readline()
    start = text.read(file_formats.SAMPLE) + text.readline(file_formats.SAMPLE)
    named = options.get("format") or next(iter(re.findall(r"\.(csv|json)l?(?:ines)?(?:\.|$)", path.lower())), None)
    line_ends = collections.defaultdict[str, set[str]](set)
    if named != "csv" and (named or start.lstrip().startswith(("[", "{"))):
        chunks = itertools.chain([start], iter(lambda: text.read(_CHUNK) + text.readline(_CHUNK), ""))
        batches, delimiter = file_formats.json_columns(chunks, options, load.type_of, found.profiles), ""
    else:
        delimiter = options.get("delimiter") or file_formats.delimiter_of(start)
        start += "" if start.endswith("\n") else text.readline()
        chunks = itertools.chain([start], iter(lambda: text.read(_CHUNK) + text.readline(), ""))
        batches = file_formats.csv_columns(chunks, delimiter, options, line_ends, found.profiles)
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
    pattern = _pattern_of(load)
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
    for file in found:
        is_match = not is_glob or fnmatch.fnmatchcase(file.path.removeprefix("./"), pattern.removeprefix("./"))
        if is_chosen(load, file.path) if load.settings.get("files") else is_match:
            yield file


def _pattern_of(load: Load) -> str:
    return SCHEME.sub("", with_date(load.name))


def is_chosen(load: Load, path: str) -> bool:
    """Whether the stream's `files`, if it has any, name this one."""
    listed, path = [SCHEME.sub("", str(own)) for own in load.settings.get("files") or ()], path.removeprefix("./")
    return not listed or any(path.startswith(own) or fnmatch.fnmatchcase(path, f"*{own}") for own in listed)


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
