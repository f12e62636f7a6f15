"""Sets a load from files up for what they hold, or refuses it."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rivers_sling.compat import wordings
from rivers_sling.plan.catalogs import StoredColumn
from rivers_sling.plan.file_columns import Profile
from rivers_sling.plan.loads import Load, Route, column_key
from rivers_sling.plan.readings import SourceColumn

_CRLF = (("\n", "\r\n"),)


@dataclass
class Contents:
    """What the files of a stream hold.

    Attributes:
        options: The stream's `source_options`.
        profiles: The values of each column.
        delimiters: That of each file. The empty one stands for JSON, and for XML, which Sling reads as JSON.
        line_ends: The kinds of line end inside the values of each CSV column that has any.
        is_partial: Some files were left out, whose values only Sling can decode.
    """

    options: Mapping[str, Any]
    profiles: dict[str, Profile] = field(default_factory=dict)
    delimiters: set[str] = field(default_factory=set)
    line_ends: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))
    is_partial: bool = False

    def add(self, name: str, values: Sequence[str], delimiter: str) -> None:
        if name not in self.profiles:
            has_own_dates = str(self.options.get("datetime_format") or "auto").lower() != "auto"
            self.profiles[name] = Profile(str(self.options.get("null_if", "NULL")), delimiter == ";", has_own_dates)
        self.profiles[name].add(values)

    def keep_as_text(self, names: Iterable[str]) -> None:
        """Give these columns no other type, but for dates that have a `datetime_format`."""
        for profile in filter(None, map(self.profiles.get, names)):
            if not (profile.has_own_dates and profile.has_times):
                profile.kinds.add("text")

    def refuse_mixed_formats(self) -> None:
        if "" in self.delimiters and len(self.delimiters) > 1:
            raise ValueError(
                "It has CSV files among JSON or XML files, and Sling would read them all in one format. "
                "Give each format a stream of its own, such as `*.csv` with `single: true`."
            )

    def was_guessed(self, name: str, value: object) -> bool:
        """Whether Sling, left to itself, has made a number or a time of this value of a column that is text."""
        profile = self.profiles.get(name)
        if not profile or value is None or profile.sling_type != "string":
            return False
        return not isinstance(value, str) or ("unclear_time" in profile.kinds and value.endswith(":00Z"))


def with_types(
    load: Load, contents: Contents, route: Route, stored: Mapping[str, StoredColumn], *, staged: bool, restores: bool
) -> Load:
    """The load, with a type for each column that holds all of the column's values.

    Args:
        load: A load from files.
        contents: What they hold.
        route: Its ends.
        stored: The columns of the table that gets the rows, by `column_key`.
        staged: It goes by way of a scratch DuckDB.
        restores: The target can undo what Sling does to a text.

    Raises:
        ValueError: Sling would lose a row or change a value whatever the types.
    """
    options, profiles, delimiters = load.source_options, contents.profiles, contents.delimiters
    contents.refuse_mixed_formats()
    if len(delimiters) == 1 and "" not in delimiters:  # Sling's own guess can differ from ours
        load = load.having(source_options={**options, "delimiter": min(delimiters)})
    if "" in delimiters and profiles and "*" in load.own_types:  # Sling would make a column `*`, and lose all values
        own = {name: kind for name, kind in load.own_types.items() if name != "*"}
        given = {name.lower() for name in own}
        rest = {name: load.own_types["*"] for name in profiles if name.lower() not in given}
        without = {key: one for key, one in load.source_options.items() if key != "columns"}
        load = load.having(columns=rest | own, source_options=without)
    if route.target.is_database and load.target_options.get("column_casing") != "source":
        _refuse_twins(profiles)
    types = {
        name: kind
        for name, profile in profiles.items()
        if (
            kind := load.type_of(name)
            or _type(profile, stored.get(column_key(name)), route)
            or _sure_type(load, profile)
        )
    }
    if route.target.is_files and "parquet" not in f"{load.template} {load.target_options.get('format')}":
        # Sling drops the minutes of an offset when it writes CSV.
        types |= {name: "string" for name, kind in types.items() if kind == "timestampz" and not load.type_of(name)}
    with_crlf = _with_crlf(load, contents, restores=restores)
    load, types = (
        dataclasses.replace(load, replacements=dict.fromkeys(with_crlf, _CRLF)),
        types | dict.fromkeys(with_crlf, "string"),
    )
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


def scanning_every_row(load: Load) -> Load:
    """The load, whose `sql` on CSV files gets its types from all rows. DuckDB would round those after a sample."""
    query, kind = load.settings.get("sql") or "", load.source_options.get("format")
    is_csv = kind == "csv" if kind else re.search(r"\.csv(\.|$)", load.name, re.IGNORECASE)
    return load.having(sql=query.replace("{stream_scanner}", wordings.CSV_SCANNER)) if query and is_csv else load


def columns_of(load: Load, contents: Contents) -> list[SourceColumn]:
    """A file declares no types, so only their `kind` tells what the columns hold."""
    profiles = contents.profiles.items()
    return [SourceColumn(name, "text", kind=load.type_of(name) or one.shown_type) for name, one in profiles]


def are_certain(load: Load, contents: Contents) -> bool:
    """Whether the files have all columns of the stream. A batch of JSON records need not have every key."""
    return load.replaces or "" not in contents.delimiters


def _with_crlf(load: Load, contents: Contents, *, restores: bool) -> list[str]:
    """The columns in which every LF that arrives was a CRLF."""
    found = []
    for name, ends in contents.line_ends.items():
        if "\r\n" in ends and restores and "\n" not in ends and load.type_of(name) in (None, "text", "string"):
            found.append(name)
        elif "\r\n" in ends and not load.type_of(name):
            raise ValueError(
                f"The column {name} holds CRLF inside a value, which Sling turns into LF. To accept that, give it the "
                "type text under `columns`."
            )
    return found


def _type(profile: Profile, stored: StoredColumn | None, route: Route) -> str | None:
    if stored and stored.is_text:  # or 1.50 would pass through a number on its way there
        return "string"
    if stored and "unclear_time" in profile.kinds:
        raise ValueError(
            f"The column {stored.name} of {stored.table} is not text, and the file has dates such as 01-02-2020 or "
            "03-Apr-55 for it, whose day or century would be a guess. Set `datetime_format` under `source_options`."
        )
    if route.target.type == "sqlite" and profile.has_times:  # it keeps them as text, which Sling would cut short
        return "string"
    return profile.sling_type


def _sure_type(load: Load, profile: Profile) -> str | None:
    """An API's key may first come after Sling's sample, and Sling cannot add a column that has no type."""
    return profile.shown_type if load.endpoint and "other_time" not in profile.kinds else None


def _refuse_twins(names: Iterable[str]) -> None:
    first: dict[str, str] = {}
    for name in names:
        if (twin := first.setdefault(name.lower(), name)) != name:
            raise ValueError(f"The keys {twin} and {name} would be one column. Rename one of them in the file.")
