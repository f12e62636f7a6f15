"""Links dbt sources to the assets that load them."""

import fnmatch
import glob
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.definition.node import DbtNode, meta_of

SourceAssetFn = Callable[[DbtNode], str | list[str] | None]

_NAME_IT = "`meta: {rivers: {asset: ...}}` on the source"
_ADD_METADATA = "Give it the metadata `table/schema` and `table/name`, or `table/none` if it writes no table."


def sources_from(*loader_assets: rs.Asset | Iterable[rs.Asset]) -> SourceAssetFn:
    """A `source_asset_fn` that links each source to the asset that loads its table.

    A source's schema and identifier are matched, ignoring case, to the `table/schema` and `table/name` metadata of the
    loaders' outputs, and else to their `table/pattern`. `table/database` decides only between loaders that differ in
    nothing else. When a loader might write a source but does not say so, the definition that reads the source fails.

    Args:
        loader_assets: Assets, multi-assets, or lists of them.

    Raises:
        ValueError: Two outputs load the same table.
    """
    return Loaders(loader_assets)


class _Pattern(NamedTuple):
    """`doubt` is empty if the output does load what matches, and else says what to add."""

    glob: str
    output: str
    doubt: str


class Loaders:
    """The tables that some assets write.

    Attributes:
        partitions: For each of their outputs that has partitions, by name, their definition.
    """

    def __init__(self, assets: Iterable[rs.Asset | Iterable[rs.Asset]]) -> None:
        self._exact: dict[tuple[str, str], dict[str, str]] = {}
        self._patterns: list[_Pattern] = []
        self.partitions: dict[str, object] = {}
        for name, metadata, partitions in _outputs(assets):
            if partitions:
                self.partitions[name] = partitions
            if "table/none" not in metadata:
                self._add(name, metadata)

    def __call__(self, source: DbtNode) -> str | list[str] | None:
        database, schema, table = (
            str(source.props.get(key) or "").casefold() for key in ("database", "schema", "identifier")
        )
        if by_database := self._exact.get((schema, table)):
            if len(by_database) > 1 and database not in by_database:
                raise ValueError(
                    f"{' and '.join(by_database.values())} all load a table {schema}.{table}, and none into the "
                    f"database of {source.unique_id}. Name its loader with {_NAME_IT}."
                )
            return by_database.get(database) or next(iter(by_database.values()))
        matches = [each for each in self._patterns if fnmatch.fnmatchcase(f"{schema}.{table}", each.glob)]
        if sure := list(dict.fromkeys(each.output for each in matches if not each.doubt)):
            return sure if len(sure) > 1 else sure[0]
        if matches:
            raise ValueError(
                f"{matches[0].output} might load {schema}.{table}, the table of {source.unique_id}, and dbt would then "
                f"read it too early. {matches[0].doubt} Or name the loader with {_NAME_IT}, where `asset: false` says "
                "that it has none."
            )
        return None

    def _add(self, name: str, metadata: Mapping[str, str]) -> None:
        database, schema, table, patterns = (
            metadata.get(f"table/{key}", "").casefold() for key in ("database", "schema", "name", "pattern")
        )
        doubt = metadata.get("table/unknown", "")
        globs = ["*".join(map(glob.escape, line.split("*"))) for line in patterns.splitlines()]
        self._patterns += [_Pattern(each, name, doubt) for each in globs]
        if schema and table:
            by_database = self._exact.setdefault((schema, table), {})
            for other_database, other in by_database.items():
                if other != name and (database == other_database or not database or not other_database):
                    raise ValueError(
                        f"{other} and {name} both load {schema}.{table}. Pass only one of them to sources_from(), "
                        f"or name the loader with {_NAME_IT}."
                    )
            by_database[database] = name
        elif table or not globs:
            known = f"{glob.escape(schema) or '*'}.{glob.escape(table) or '*'}"
            self._patterns.append(_Pattern(known, name, doubt or _ADD_METADATA))


def _outputs(assets: Iterable[rs.Asset | Iterable[rs.Asset]]) -> Iterator[tuple[str, dict[str, str], object]]:
    for asset in assets:
        if isinstance(asset, rs.MultiAsset):
            for output in asset.output_defs:
                yield output.name or "", output.metadata or {}, output.partitions_def or asset.partitions_def
        elif isinstance(asset, rs.Asset):
            yield asset.name, asset.metadata or {}, asset.partitions_def
        elif isinstance(asset, Iterable) and not isinstance(asset, str):
            yield from _outputs(asset)
        else:
            raise TypeError(f"sources_from() takes the loaders' assets, not a {type(asset).__name__}.")


def external_name(source: DbtNode, taken: Container[str]) -> str:
    """`taken` holds the names of the project's models, such as `raw_pots` beside the source `raw.pots`."""
    name = kit.asset_name(f"{source.props['source_name']}_{source.name}")
    return meta_of(source).name or (f"{name}_source" if name in taken else name)


def external_fields(source: DbtNode, name: str, where: Mapping[str, str], options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `rivers.Asset.external`. What the source's YAML says wins over `options`."""
    default, meta = source.output_def(), meta_of(source)
    own = {"partitions_def": meta.partitions and meta.partitions.definition(), "automation_condition": meta.condition}
    return {
        "io_handler": rs.InMemoryIOHandler(),
        "kinds": ["dbt"],
        "tags": default.tags,
        "group": default.group,
        **options,
        **{key: value for key, value in own.items() if value},
        "name": name,
        "metadata": {**(default.metadata or {}), **where, **options.get("metadata", {})},
    }


def has_limits(props: Mapping[str, Any]) -> bool:
    """Whether `dbt source freshness` measures this source."""
    limits = props.get("freshness") or props["config"].get("freshness") or {}
    return any((limits.get(key) or {}).get("count") is not None for key in ("warn_after", "error_after"))
