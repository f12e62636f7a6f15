"""Turns the manifest's nodes into rivers' outputs: their names, lineage and metadata."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.location import Location
from rivers_dbt.manifest import Entry, Manifest
from rivers_dbt.node import DbtNode, meta_of, node_of
from rivers_dbt.plan import Output, pattern
from rivers_dbt.profile import Target, target_of
from rivers_dbt.versions import Versions


class Outputs:
    """The outputs of one definition.

    Args:
        selected: The unique ids that the definition holds, tests included.
        asset_def_fn: Called for every table of the project, since one that is not selected can still be a dep.
        source_asset: Names the asset that loads a source.

    Attributes:
        defs: For each selected table, by unique id, its output with its deps.
        runs: For each, what a run needs to know of it.
        names: The output name of every table of the project.
    """

    def __init__(
        self,
        manifest: Manifest,
        location: Location,
        selected: frozenset[str],
        asset_def_fn: Callable[[DbtNode], rs.AssetDef],
        source_asset: Callable[[DbtNode], str | None],
    ) -> None:
        self._manifest, self._selected = manifest, selected
        self._target = target_of(location.args(["parse"]), location.project_dir)
        self.defs: dict[str, rs.AssetDef] = {}
        self.runs: dict[str, Output] = {}
        every = dict(self._define(asset_def_fn, Versions(manifest, location.project_dir)))
        kit.check_names(every.items())
        self.names = {key: output.name or "" for key, output in every.items()}
        reads = {key: manifest.reads(key) for key in self.defs}
        sources = {
            entry.unique_id: entry for read in reads.values() for entry in read if entry.resource_type == "source"
        }
        assets = {**self.names, **{key: source_asset(node_of(entry.props)) for key, entry in sources.items()}}
        for key, output in self.defs.items():
            kit.complete(output, deps=[name for entry in reads[key] if (name := assets.get(entry.unique_id))])

    def _define(
        self, asset_def_fn: Callable[[DbtNode], rs.AssetDef], versions: Versions
    ) -> Iterator[tuple[str, rs.AssetDef]]:
        for key, entry in self._manifest.entries.items():
            if not entry.is_table:
                continue
            props = entry.props
            is_output = key in self._selected and not entry.is_foreign
            version = versions.of(props) if is_output else None
            node = node_of(props, version)
            output = asset_def_fn(node)
            if not isinstance(output, rs.AssetDef):
                raise TypeError(f"asset_def_fn must return an rs.AssetDef, but gave {output!r} for {key}.")
            if is_output:
                metadata, deps = table_metadata(props, self._manifest, self._target), meta_of(node).deps
                deps = [deps] if isinstance(deps, str) else deps
                self.defs[key] = kit.complete(output, metadata=metadata, code_version=version, deps=deps)
                self.runs[key] = self._run(entry, props)
            yield key, output

    def _run(self, entry: Entry, props: Mapping[str, Any]) -> Output:
        reads, config = self._manifest.reads(entry.unique_id), props["config"]
        tests = [child for child in self._manifest.children(entry.unique_id) if child.is_test]
        replaces_rows = config.get("incremental_strategy") in ("microbatch", "insert_overwrite") or (
            config.get("unique_key") and config.get("incremental_strategy") != "append"
        )
        return Output(
            unique_id=entry.unique_id,
            pattern=pattern(entry.fqn),
            file=props["original_file_path"] if props["package_name"] == self._manifest.project else "",
            table=f"{props['database']}/{props['schema']}.{props['alias']}",
            appends=config["materialized"] == "incremental" and not replaces_rows,
            is_empty=entry.resource_type == "model" and not props.get("raw_code", "").strip(),
            sources=tuple(source_pattern(each) for each in reads if each.resource_type == "source"),
            needs=tuple(
                pattern(each.fqn)
                for each in reads
                if each.resource_type == "function" and each.unique_id in self._selected
            ),
            left_out=tuple(pattern(test.fqn) for test in tests if test.unique_id not in self._selected),
        )


def source_pattern(source: Entry) -> str:
    """A selector for one source. Its method has wildcards too, and takes a dot for a separator."""
    parts = (source.fqn[0], *source.fqn[-2:])
    return "source:" + ".".join("".join(c if c.isalnum() or c in "_-" else "?" for c in part) for part in parts)


def table_metadata(props: Mapping[str, Any], manifest: Manifest, target: Target) -> dict[str, str]:
    """Where the node's table is."""
    database, schema, table = props["database"], props["schema"], props.get("identifier") or props["alias"]
    metadata = kit.table_metadata(schema, table, database=database, duckdb=manifest.adapter == "duckdb")
    if manifest.adapter == "duckdb" and (why := _out_of_reach(props, target)):
        # Without these keys DuckDBIOHandler would fall back on the asset's name, and could find another table.
        metadata["duckdb/schema"] = f"{database}.{schema} ({why})"
    return metadata


def _out_of_reach(props: Mapping[str, Any], target: Target) -> str | None:
    """Why `DuckDBIOHandler`, which opens the target's own file, cannot read the node."""
    config, database, main = props["config"], props["database"] or "", target.main_database()
    if database == "memory" and main != "memory":
        return "in dbt's memory"
    if database.casefold() != main.casefold() if main else config.get("database"):
        return "in an attached database"
    if config.get("materialized") == "external":
        place = str(config.get("location") or target.settings.get("external_root") or ".")
        if not os.path.isabs(place) and "://" not in place and not target.project_dir.samefile("."):
            return "in a file whose path is relative to the dbt project"
    return None
