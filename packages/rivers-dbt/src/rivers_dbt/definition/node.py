"""One node of the manifest, as users see it."""

from collections.abc import Mapping
from typing import Any, Literal

import rivers as rs
from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError, field_validator

from rivers_dbt.definition.scheduling import Partitions, condition_of


class Meta(BaseModel):
    """The `rivers` key of a node's `meta`."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    name: str | None = None
    group: str | None = None
    pool: str | list[str] | None = None
    deps: str | list[str] = []
    asset: str | list[str] | Literal[False] | None = None
    reuse: bool | None = None
    owner: str | None = None
    automation: str | None = None
    partitions: Partitions | None = None

    @field_validator("automation")
    @classmethod
    def _is_a_condition(cls, automation: str | None) -> str | None:
        try:
            condition_of(automation or "eager")
        except ValueError:
            raise ValueError("give `eager`, or a cron line such as `0 6 * * *`") from None
        return automation

    @property
    def condition(self) -> rs.AutomationCondition | None:
        return condition_of(self.automation, has_windows=bool(self.partitions)) if self.automation else None


_NO_META = Meta()


class DbtNode(BaseModel):
    """A model, seed, snapshot or source, as `asset_def_fn` and `source_asset_fn` get it.

    Attributes:
        unique_id: Such as `model.shop.orders`.
        name: The node's name.
        resource_type: What kind of node it is.
        props: Its entry in `manifest.json`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    unique_id: str
    name: str
    resource_type: Literal["model", "seed", "snapshot", "source"]
    props: dict[str, Any]

    _code_version: str | None = PrivateAttr(default=None)

    @property
    def asset_name(self) -> str:
        """The default name of its asset: the one in its `meta`, or else `orders`, or `orders_v2` for a version."""
        version = self.props.get("version")
        return meta_of(self).name or (self.name if version is None else f"{self.name}_v{version}")

    def output_def(self, **fields: Any) -> rs.AssetDef:
        """The default output, without deps. `fields` go to `rivers.AssetDef` and replace the defaults."""
        props, meta = self.props, meta_of(self)
        config = props.get("config") or {}
        metadata = {
            "dbt/unique_id": self.unique_id,
            "dbt/relation": props.get("relation_name"),
            "dbt/materialized": config.get("materialized"),
            "dbt/description": props.get("description"),
        }
        defaults: dict[str, Any] = {
            "name": self.asset_name,
            "group": meta.group or props.get("group") or config.get("group"),
            "tags": props.get("tags") or None,
            "kinds": ["dbt"],
            "pool": meta.pool,
            "code_version": self._code_version or props.get("checksum", {}).get("checksum"),
            "metadata": {key: value for key, value in metadata.items() if value},
        }
        return rs.AssetDef(**defaults | fields)


def node_of(props: dict[str, Any], code_version: str | None = None) -> DbtNode:
    node = DbtNode(unique_id=props["unique_id"], name=props["name"], resource_type=props["resource_type"], props=props)
    node._code_version = code_version
    return node


def meta_of(node: DbtNode) -> Meta:
    return meta_in(node.props)


def whole_meta(props: Mapping[str, Any]) -> dict[str, Any]:
    places = (props.get("source_meta"), props.get("meta"), props.get("config", {}).get("meta"))
    return {key: value for meta in places for key, value in (meta or {}).items()}


def meta_in(props: Mapping[str, Any]) -> Meta:
    """A name or a group that `meta.rivers` lacks comes from `meta.dagster`."""
    meta = whole_meta(props)
    given, dagsters = meta.get("rivers"), _from_dagster(meta.get("dagster"))
    if given is None and not dagsters:
        return _NO_META
    try:
        return Meta.model_validate(dagsters | (given or {}) if isinstance(given, dict | None) else given)
    except ValidationError as error:
        faults = "; ".join(f"{_place(fault['loc'])}: {fault['msg']}" for fault in error.errors())
        raise ValueError(
            f"meta.rivers of {props['unique_id']} is not valid ({faults}). Its keys are {', '.join(Meta.model_fields)}."
            + " Write partitions as {type: daily, start: '2024-03-01'}." * ("partitions" in faults)
        ) from None


def dagster_key(node: DbtNode) -> str | None:
    return _from_dagster(whole_meta(node.props).get("dagster")).get("name")


def _from_dagster(meta: object) -> dict[str, str]:
    key, group = (meta.get("asset_key"), meta.get("group")) if isinstance(meta, dict) else (None, None)
    found = {"name": "_".join(map(str, key)) if isinstance(key, list) else key, "group": group}
    return {name: value for name, value in found.items() if value and isinstance(value, str)}


def _place(path: tuple[int | str, ...]) -> str:
    """Below the other keys, pydantic names the types that it tried."""
    return ".".join(map(str, path[: 2 if path[:1] == ("partitions",) else 1]))
