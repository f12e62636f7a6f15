"""Links dbt sources to the assets that load them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import rivers as rs

import rivers_integration_kit as kit
from rivers_dbt.definition.node import DbtNode, meta_of

_Loaders = Mapping[tuple[str, str], Mapping[str, str]]


def sources_from(*loader_assets: rs.Asset | Iterable[rs.Asset]) -> Callable[[DbtNode], str | None]:
    """A `source_asset_fn` that links each source to the asset that loads its table.

    A source's schema and identifier are matched, ignoring case, to the `table/schema` and `table/name` metadata of the
    loaders' outputs. `table/database` decides only between loaders that differ in nothing else.

    Args:
        loader_assets: Assets, multi-assets, or lists of them.

    Raises:
        ValueError: Two outputs load the same table.
    """
    loaders: dict[tuple[str, str], dict[str, str]] = {}
    for name, metadata in _outputs(loader_assets):
        database, schema, table = (
            metadata.get(f"table/{key}", "").casefold() for key in ("database", "schema", "name")
        )
        if not (schema and table):
            continue
        by_database = loaders.setdefault((schema, table), {})
        for other_database, other in by_database.items():
            if other != name and (database == other_database or not database or not other_database):
                raise ValueError(
                    f"{other} and {name} both load {schema}.{table}. Pass only one of them to sources_from(), "
                    "or name the loader with `meta: {rivers: {asset: ...}}` on the source."
                )
        by_database[database] = name
    return functools.partial(_loader_of, loaders)


def _outputs(assets: Iterable[rs.Asset | Iterable[rs.Asset]]) -> Iterator[tuple[str, dict[str, str]]]:
    for asset in assets:
        if isinstance(asset, rs.MultiAsset):
            yield from ((output.name or "", output.metadata or {}) for output in asset.output_defs)
        elif isinstance(asset, rs.Asset):
            yield asset.name, asset.metadata or {}
        elif isinstance(asset, Iterable) and not isinstance(asset, str):
            yield from _outputs(asset)
        else:
            raise TypeError(f"sources_from() takes the loaders' assets, not a {type(asset).__name__}.")


def _loader_of(loaders: _Loaders, source: DbtNode) -> str | None:
    database, schema, table = (
        str(source.props.get(key) or "").casefold() for key in ("database", "schema", "identifier")
    )
    by_database = loaders.get((schema, table), {})
    if len(by_database) > 1 and database not in by_database:
        raise ValueError(
            f"{' and '.join(by_database.values())} all load a table {schema}.{table}, and none into the database of "
            f"{source.unique_id}. Name its loader with `meta: {{rivers: {{asset: ...}}}}`."
        )
    return by_database.get(database) or next(iter(by_database.values()), None)


def external_name(source: DbtNode) -> str:
    return meta_of(source).name or kit.asset_name(f"{source.props['source_name']}_{source.name}")
