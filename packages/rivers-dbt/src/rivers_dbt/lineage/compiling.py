"""Asks dbt for each model's compiled SQL."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rivers_dbt.definition.manifest import Manifest, read_manifest
from rivers_dbt.definition.selection import option, pattern
from rivers_dbt.errors import DbtError
from rivers_dbt.lineage.catalog import ANY_PARTITION, columns_of
from rivers_dbt.lineage.introspection import Introspection
from rivers_dbt.run.artifacts import read_artifact
from rivers_dbt.run.queries import query
from rivers_dbt.run.settings import Settings

_WITH_SQL = ("model", "snapshot")
_ATTEMPTS = 5


class Compiled(NamedTuple):
    """Each mapping is by unique id. `left_out` says why a model has no SQL."""

    manifest: Manifest
    sql: Mapping[str, str]
    columns: Mapping[str, list[str]]
    left_out: Mapping[str, str]


def compile_project(settings: Settings, *, run_queries: bool) -> Compiled:
    """Works from the files as they are now, and leaves the project's own manifest alone."""
    with query(["parse", "--write-json"], settings) as answer:
        manifest = read_manifest(answer.target_path / "manifest.json")
    is_v1 = manifest.dbt_version.startswith("1.")
    if not (is_v1 or run_queries) and any(each.resource_type == "operation" for each in manifest.entries.values()):
        raise DbtError(
            "dbt v2 runs a project's on-run-start and on-run-end hooks even to compile it, and this one has some. "
            "To allow that, pass run_queries=True, or --run-queries."
        )
    left_out = {} if run_queries else dict(_querying(manifest))
    sql = _compile(settings, manifest, left_out, is_v1)
    return Compiled(manifest, sql, columns_of(manifest, settings, is_v1=is_v1), left_out)


def _querying(manifest: Manifest) -> Iterator[tuple[str, str]]:
    introspection = Introspection(manifest)
    for key, entry in manifest.entries.items():
        if entry.resource_type in _WITH_SQL and (name := introspection.query_in(entry.props.get("raw_code") or "")):
            yield key, f"compiling it could run a query, through `{name}`. run_queries (--run-queries) allows that"


def _compile(settings: Settings, manifest: Manifest, left_out: dict[str, str], is_v1: bool) -> dict[str, str]:
    """dbt stops at a model that does not compile. That one joins `left_out`, and dbt starts again."""
    nodes = {key: entry.props for key, entry in manifest.entries.items() if entry.resource_type in _WITH_SQL}
    words = ["compile", "--write-json", "--indirect-selection", "empty"]
    if not is_v1:  # or it could refuse the very model that names a column which is gone
        words += ["--static-analysis", "off"]
    words += option("--select", [f"resource_type:{kind}" for kind in _WITH_SQL])
    attempts = 0
    while True:
        for key in nodes.keys() - left_out.keys():  # dbt compiles an ephemeral model with each that reads it
            for part in manifest.reads(key):
                if not part.is_table and part.unique_id in left_out:
                    left_out[key] = f"it includes {nodes[part.unique_id]['name']}: {left_out[part.unique_id]}"
        if nodes.keys() <= left_out.keys():
            return {}
        excluded = option("--exclude", [pattern(nodes[key]["fqn"]) for key in sorted(left_out)])
        try:
            with query([*words, *excluded], settings, partition=ANY_PARTITION) as answer:
                compiled = read_artifact(answer.target_path / "manifest.json")["nodes"]
            return {key: code for key in nodes if (code := compiled.get(key, {}).get("compiled_code"))}
        except DbtError as error:
            said = " ".join(dict.fromkeys(line.strip() for line in str(error).splitlines()[1:] if line.strip()))
            blamed = [
                key for key, props in nodes.items() if key not in left_out and props["original_file_path"] in said
            ]
            if not blamed or (attempts := attempts + 1) == _ATTEMPTS:
                raise
            left_out |= dict.fromkeys(blamed, f"dbt cannot compile it: {said}")
