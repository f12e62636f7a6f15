"""`rivers-integrations dbt`."""

import enum
import os
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
import yaml

import rivers_integration_kit as kit
from rivers_dbt.lineage import formats
from rivers_dbt.lineage.graph import Direction
from rivers_dbt.lineage.project import column_lineage
from rivers_dbt.resource import DbtResource, settings_of

app = typer.Typer(help="Inspect a dbt project.", no_args_is_help=True, add_completion=False)


class Format(enum.StrEnum):
    TREE = "tree"
    MERMAID = "mermaid"
    JSON = "json"


_PRINTERS = {Format.TREE: formats.as_tree, Format.MERMAID: formats.as_mermaid, Format.JSON: formats.as_json}


@app.command()
def lineage(
    columns: Annotated[
        list[str] | None,
        typer.Argument(help="model.column, source.table.column, or a table for all its columns. The default is all."),
    ] = None,
    upstream: Annotated[bool, typer.Option("--upstream", help="Only what they are made from.")] = False,
    downstream: Annotated[bool, typer.Option("--downstream", help="Only what they feed.")] = False,
    depth: Annotated[int | None, typer.Option(min=1, help="How many models to go through.")] = None,
    output: Annotated[Format, typer.Option("--format", help="How to print it.")] = Format.TREE,
    run_queries: Annotated[
        bool, typer.Option("--run-queries", help="Also compile the models whose Jinja runs queries.")
    ] = False,
    project_dir: Annotated[Path | None, typer.Option(help="The default is DBT_PROJECT_DIR, or here.")] = None,
    profiles_dir: Annotated[Path | None, typer.Option(help="dbt's --profiles-dir.")] = None,
    profile: Annotated[str | None, typer.Option(help="dbt's --profile.")] = None,
    target: Annotated[str | None, typer.Option(help="dbt's --target.")] = None,
    variables: Annotated[str, typer.Option("--vars", help="dbt's --vars.")] = "{}",
    executable: Annotated[str | None, typer.Option(help="Another dbt than the one installed here.")] = None,
) -> None:
    """Show what columns are made from, and what they feed."""
    given: dict[str, Any] = {"profiles_dir": profiles_dir, "profile": profile, "target": target}
    given = {name: value for name, value in (given | {"executable": executable}).items() if value is not None}
    directions: list[Direction] = ["upstream"] if upstream else ["downstream"]
    if upstream == downstream:
        directions = ["upstream", "downstream"]
    try:
        resource = DbtResource(project_dir or os.getenv("DBT_PROJECT_DIR") or ".", vars=_mapping(variables), **given)
        found = column_lineage(settings_of(resource), run_queries=run_queries)
    except (kit.ToolError, ValueError, OSError) as error:
        _fail(error)
    try:
        starts = list(dict.fromkeys(each for name in columns or () for each in found.find(name)))
    except LookupError as error:
        _fail(error)
    print(_PRINTERS[output](formats.View(found, starts, directions, depth)))


def _mapping(text: str) -> dict[str, Any]:
    try:
        return {**yaml.safe_load(text)}
    except (yaml.YAMLError, TypeError):
        raise ValueError("--vars must be a YAML mapping, such as '{region: north}'.") from None


def _fail(error: Exception) -> NoReturn:
    typer.echo(error, err=True)
    raise typer.Exit(1)
