"""Reads a stream's CSV or JSON files before Sling does, for their columns' types and for what Sling would lose."""

import codecs
import csv
import dataclasses
import fnmatch
import functools
import gzip
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TextIO

from rivers_sling.definition.connections import Endpoint
from rivers_sling.plan import file_formats
from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.file_columns import Profile
from rivers_sling.plan.loads import Load, Route, column_key

_CARRY_THEIR_TYPES = re.compile(r"\.(parquet|avro|arrow|xlsx|sas7bdat|xml)(\.|$)", re.IGNORECASE)
_XML = re.compile(r"\.xml(\.|$)", re.IGNORECASE)
_UNKNOWN_PACKING = re.compile(r"\.(zip|zst|zstd|snappy)$", re.IGNORECASE)
_RESHAPE_RECORDS = ("jmespath", "jq", "skip_lines", "transforms")
_SCHEME = re.compile(r"^file://|^\w+://[^/]*/?")

_File = tuple[str, float, Callable[[], io.RawIOBase]]  # its path, the time of its last change, and how to open it


class Unreadable(Exception):
    """Only Sling can read these files."""


def with_types(
    load: Load, route: Route, newer_than: float, stored: Mapping[str, StoredColumn], *, staged: bool
) -> Load:
    """The load, with a type for each column that holds all of the column's values.

    `stored` has the columns of the table that gets the rows, by `column_key`.

    Raises:
        ValueError: Sling would lose a row or change a value whatever the types.
        Unreadable: We cannot read the files.
    """
    options = load.source_options
    if load.settings.get("sql") or options.get("format") not in (None, "csv", "json", "jsonlines"):
        return load  # DuckDB reads these for Sling, or they carry their own types
    if own := next((key for key in _RESHAPE_RECORDS if options.get(key) or load.settings.get(key)), None):
        raise Unreadable(f"it uses {own}")
    profiles: dict[str, Profile] = {}
    delimiters: set[str] = set()  # the empty one stands for JSON, and for XML, which Sling reads as JSON
    for path, changed, opener in _files(load, route.source):
        if changed <= newer_than:
            continue
        if not options.get("format") and _CARRY_THEIR_TYPES.search(path):
            delimiters.update([""] if _XML.search(path) else [])
            continue
        if _UNKNOWN_PACKING.search(path):
            raise Unreadable(f"{path} is packed with something else than gzip")
        try:
            with io.BufferedReader(opener()) as file, _as_text(file, options) as text:
                if (delimiter := _add(path, text, load, profiles)) is not None:
                    delimiters.add(delimiter)
        except (OSError, EOFError) as error:
            raise ValueError(f"{path} cannot be read: {error}") from None
        except UnicodeError:
            raise ValueError(f"{path} is not UTF-8 text. Save it as that, or tell Sling its encoding.") from None
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}: {error}") from None
    if "" in delimiters and len(delimiters) > 1:
        raise ValueError(
            "It has CSV files among JSON or XML files, and Sling would read them all in one format. "
            "Give each format a stream of its own, such as `*.csv` with `single: true`."
        )
    if len(delimiters) == 1 and "" not in delimiters:  # Sling's own guess can differ from ours
        load = load.having(source_options={**options, "delimiter": min(delimiters)})
    if route.target.is_database and load.target_options.get("column_casing") != "source":
        _refuse_twins(profiles)
    types = {
        name: kind
        for name, profile in profiles.items()
        if (kind := load.type_of(name) or _type(profile, stored.get(column_key(name))))
    }
    if not options.get("header", True) and len(load.own_types) == len(profiles):
        return load  # the user's `columns` name the columns in their order, and type them all
    if staged:
        if lost := next((name for name, profile in profiles.items() if profile.has_text_like_null), None):
            raise ValueError(
                f"The column {lost} holds the text \\N, which Sling turns into NULL on the way to DuckDB. If it means "
                "NULL, set `null_if: \\N` under `source_options`. Otherwise replace it in the file."
            )
        # Sling drops the minutes of an offset on the way.
        zoned = [name for name, kind in types.items() if kind == "timestampz" and not load.type_of(name)]
        types |= dict.fromkeys(zoned, "string")
        load = dataclasses.replace(load, casts={(None, column_key(name)): "timestamptz" for name in zoned})
    return load.with_types(types, None if "" in delimiters else len(profiles))


def _type(profile: Profile, stored: StoredColumn | None) -> str | None:
    if stored and stored.is_text:  # or 1.50 would pass through a number on its way there
        return "string"
    if stored and "unclear_time" in profile.kinds:
        raise ValueError(
            f"The column {stored.name} of {stored.table} is not text, and the file has dates such as 01-02-2020 or "
            "03-Apr-55 for it, whose day or century would be a guess. Set `datetime_format` under `source_options`."
        )
    return profile.sling_type


def _refuse_twins(names: Iterable[str]) -> None:
    first: dict[str, str] = {}
    for name in names:
        if (twin := first.setdefault(name.lower(), name)) != name:
            raise ValueError(f"The keys {twin} and {name} would be one column. Rename one of them in the file.")


def _as_text(file: "io.BufferedReader[Any]", options: Mapping[str, Any]) -> TextIO:
    encoding = str(options.get("encoding") or "utf8").replace("windows", "cp").removesuffix("_bom")
    buffered: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    if buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    try:
        return io.TextIOWrapper(buffered, "utf-8-sig" if encoding == "utf8" else encoding, newline="")
    except LookupError:
        raise Unreadable(f"its encoding is {options['encoding']}") from None


def _add(path: str, text: TextIO, load: Load, profiles: dict[str, Profile]) -> str | None:
    """Add a file's values to the profiles. Returns its delimiter: empty for JSON, and None for a blank file."""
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
        batches = file_formats.csv_columns(itertools.chain(io.StringIO(start, newline=""), text), delimiter, options)
    has_own_dates = str(options.get("datetime_format") or "auto").lower() != "auto"
    for name, values in batches:
        if name not in profiles:
            profiles[name] = Profile(str(options.get("null_if", "NULL")), delimiter == ";", has_own_dates)
        profiles[name].add(values)
    return delimiter if start.strip() else None


def _files(load: Load, source: Endpoint) -> Iterator[_File]:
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
        path = file[0].removeprefix("./")
        if listed:
            if any(path.startswith(own) or fnmatch.fnmatchcase(path, f"*{own}") for own in listed):
                yield file
        elif not is_glob or fnmatch.fnmatchcase(path, pattern.removeprefix("./")):
            yield file


def _local_files(root: str) -> Iterator[_File]:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(root or ".") for name in sorted(names))
    for path in [root] if os.path.isfile(root) else filter(os.path.isfile, below):
        yield path, os.path.getmtime(path), functools.partial(io.FileIO, path)


def _s3_files(name: str, root: str, options: Mapping[str, Any]) -> Iterator[_File]:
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
            yield one["path"], one["last_modified"].timestamp(), functools.partial(_Download, store, one["path"])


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
