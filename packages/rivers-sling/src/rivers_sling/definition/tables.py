"""Works out which table or file a stream writes, by Sling's rules."""

import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from rivers_sling.definition.variables import VARIABLE

_WORD = re.compile(r'"([^"]*)"|`([^`]*)`|([^."`]+)')
_FILE = re.compile(r"[/\\]|\.(csv|tsv|jsonl?|jsonlines|ndjson|parquet|xlsx|xml|avro|arrow|gz|zst)$", re.IGNORECASE)


class Table(NamedTuple):
    database: str | None
    schema: str | None
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


def table_of(text: str) -> Table | None:
    """The parts of a table's name, without quotes. None for a query."""
    words = _WORD.findall(text.strip())
    if not 1 <= len(words) <= 3 or any(re.search(r"[\s()']", bare) for _, _, bare in words):
        return None
    database, schema, name = ["", "", *map("".join, words)][-3:]
    return Table(database or None, schema or None, name)


def looks_like_file(text: str) -> bool:
    return bool(_FILE.search(text))


def comparable(name: str) -> str:
    """Sling takes names that differ only in quotes and case for the same stream."""
    return name.replace('"', "").replace("`", "").lower()


def resolve_object(template: str, stream: str, known: Mapping[str, str]) -> str:
    """The object with the variables replaced that come from the stream's name or from `known`."""
    if "{" not in template:
        return template.strip()
    values = {**stream_variables(stream), **known}

    def replace(found: re.Match[str]) -> str:
        value = values.get(found[1].replace(".", "_"))
        if not value or "{" in value:  # a variable in the stream's name that has no value yet
            return value or found[0]
        cleaned = re.sub(r"\W+", "_", value.strip(), flags=re.ASCII)
        return f"_{cleaned}" if cleaned[:1].isdigit() else cleaned

    return VARIABLE.sub(replace, template).strip()


def stream_variables(stream: str) -> dict[str, str]:
    """What Sling takes from a stream's name, before it turns other characters than `A-Za-z0-9` into `_`."""
    path = re.sub(r"^file://|^\w+://[^/]*", "", stream.replace("\\", "/")).strip("/")
    folder, file = ["", *path.split("/")][-2:]
    stem, _, extension = file.rpartition(".") if "." in file else (file, "", "")
    if extension in ("gz", "zst", "snappy") and "." in stem:
        stem, extension = file, f"{stem.rpartition('.')[2]}_{extension}"
    values = {
        "stream_name": stream.lower(),
        "stream_file_path": path,
        "stream_file_folder": folder,
        "stream_file_name": stem,
        "stream_file_ext": extension,
    }
    if table := table_of(stream):
        for variable, part in (("stream_schema", table.schema or ""), ("stream_table", table.name)):
            values |= {variable: part, f"{variable}_lower": part.lower(), f"{variable}_upper": part.upper()}
    return values


def with_date(text: str) -> str:
    """The text with Sling's variables for the date filled in, as Sling would do it now."""
    codes = {"YYYY": "%Y", "YY": "%y", "MMM": "%b", "MM": "%m", "DD": "%d", "HH": "%H", "hh": "%I"}
    return re.sub(r"\{(\w+)\}", lambda found: time.strftime(codes[found[1]]) if found[1] in codes else found[0], text)
