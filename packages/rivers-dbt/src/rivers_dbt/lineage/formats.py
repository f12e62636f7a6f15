"""Prints a part of the lineage as a tree, a Mermaid chart or JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rivers_dbt.lineage.graph import ColumnLineage, DbtColumn, Direction

_MISSING = "not in the table now"
_CONDITION = "joins, filters, groups or sorts by it"


@dataclass
class View:
    """What lies within `depth` links of `starts`. With no starts, it is the whole project."""

    lineage: ColumnLineage
    starts: Sequence[DbtColumn]
    directions: Sequence[Direction]
    depth: int | None = None

    def __post_init__(self) -> None:
        lineage = self.lineage
        self.columns = dict.fromkeys(self.starts or lineage.columns)
        self.links: dict[tuple[DbtColumn, DbtColumn], None] = {}
        self.unknown = {} if self.starts else lineage.gaps(lineage.reasons, "upstream")
        for direction in self.directions if self.starts else ("downstream",):
            reached = lineage.walk(self.starts or lineage.columns, direction, self.depth)
            self.columns |= dict.fromkeys(reached)
            inner = [column for column, distance in reached.items() if distance != self.depth]
            self.unknown |= lineage.gaps(inner, direction)
            for column in inner:
                for other in lineage.neighbours(column, direction):
                    self.links[(other, column) if direction == "upstream" else (column, other)] = None


def as_tree(view: View) -> str:
    lineage, lines = view.lineage, []
    for start in view.starts:
        for direction in view.directions:
            if len(view.directions) == 1 or lineage.neighbours(start, direction) or direction == "downstream":
                lines += [f"{direction.capitalize()} of {_label(view, start)}", *_branches(view, start, direction), ""]
    for column in () if view.starts else (each for each in lineage.columns if lineage.parents[each]):
        parents = lineage.parents[column]
        lines.append(_label(view, column))
        lines += [f"{'└──' if each == parents[-1] else '├──'} {_label(view, each)}" for each in parents]
    if view.unknown:
        lines += ["Unknown, so there may be more:", *(f"  {name}: {why}" for name, why in view.unknown.items())]
    return "\n".join(lines).rstrip()


def _branches(view: View, start: DbtColumn, direction: Direction) -> Iterator[str]:
    """A column's branches are drawn once, at its shortest distance."""
    distances, drawn = view.lineage.walk([start], direction, view.depth), {start}

    def below(column: DbtColumn, indent: str) -> list[tuple[DbtColumn, str, bool, int]]:
        others = view.lineage.neighbours(column, direction) if distances[column] != view.depth else ()
        return [(other, indent, other == others[-1], distances[column] + 1) for other in reversed(others)]

    if not (stack := below(start, "")):
        yield "(nothing)"
    while stack:
        column, indent, is_last, distance = stack.pop()
        branches = below(column, indent + ("    " if is_last else "│   "))
        is_here = column not in drawn and distances[column] == distance
        more = " ..." if branches and not is_here else ""
        yield f"{indent}{'└──' if is_last else '├──'} {_label(view, column)}{more}"
        if is_here:
            drawn.add(column)
            stack += branches


def _label(view: View, column: DbtColumn) -> str:
    note = _CONDITION if not column.name else _MISSING if column in view.lineage.missing else ""
    return _printable(f"{column} ({note})" if note else str(column))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def as_mermaid(view: View) -> str:
    ids = {column: f"c{number}" for number, column in enumerate(view.columns)}
    lines = ["flowchart LR"]
    for column, node in ids.items():
        lines.append(f'  {node}["{_escaped(_label(view, column) if column.name else column.table)}"]')
    for parent, child in view.links:
        lines.append(f"  {ids[parent]} {'-->' if child.name else '-. rows .->'} {ids[child]}")
    lines += [f'  u{number}{{{{"unknown: {_escaped(name)}"}}}}' for number, name in enumerate(view.unknown)]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() or each in " ._()" else f"#{ord(each)};" for each in text)


def as_json(view: View) -> str:
    missing = view.lineage.missing
    columns = [each for each in view.columns if each.name]
    content = {
        "columns": [{"id": str(each), **each._asdict(), "missing": each in missing} for each in columns],
        "links": [{"from": str(parent), "to": str(child)} for parent, child in view.links if child.name],
        "filters": [{"from": str(parent), "to": child.table} for parent, child in view.links if not child.name],
        "unknown": view.unknown,
    }
    return json.dumps(content, indent=2)
