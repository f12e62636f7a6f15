"""The words that let someone act on a failure."""

import re
from collections.abc import Sequence

import rivers_integration_kit as kit
from rivers_dbt.results.events import Compiled, DbtResult

_WIDEST_CELL = 200
# v1's pointer to the code that ran, and v2's, which is relative to the target path and has no true line number.
_POINTER = re.compile(r"(?m)^\s*(compiled (code|SQL) at .*|(\(in|-->) (run|compiled)/.*)$\n?")


def without_paths_in(folder_name: str, message: str) -> str:
    """Leave out the pointers into a target path that ends with its command."""
    if folder_name not in message and "run/" not in message and "compiled/" not in message:
        return message
    path = rf"[^\s()]*{re.escape(folder_name)}"
    message = re.sub(rf" \({path}[^\n]*\)$", "", _POINTER.sub("", message), flags=re.M)
    return re.sub(rf"{path}[^\s()]*", "(a temporary file)", message).rstrip()


def code_of(result: DbtResult, compiled: Compiled, *, with_sql: bool) -> str:
    """The SQL has lines of its own, so that it can be pasted."""
    if not (with_sql and compiled.sql and compiled.sql.strip()):
        return f"{result.name} is in {compiled.file}"
    sql = re.sub(r"\A\s*\n", "", compiled.sql).rstrip()
    what = "this finds its failing rows" if result.resource_type == "test" else "its compiled code is"
    return f"{result.name} is in {compiled.file}, and {what}:\n{sql}\n"


def rows_of(names: Sequence[str], rows: Sequence[Sequence[str | None]], masker: kit.Masker) -> str:
    """Each value is masked before it is shortened, or a secret that is cut in two would show."""

    def cell(value: str | None) -> str:
        text = "NULL" if value is None else masker.mask(value).replace("\n", "\\n")
        return text if len(text) <= _WIDEST_CELL else f"{text[:_WIDEST_CELL]}..."

    lines = (" | ".join(map(cell, row)) for row in (names, *rows))
    return "\n".join([f"{len(rows)} of its failing rows:", *lines, ""])
