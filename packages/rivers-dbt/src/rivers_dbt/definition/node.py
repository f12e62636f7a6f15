"""One node of the manifest, as users see it."""

from typing import Any, Literal

import rivers as rs
from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError


class Meta(BaseModel):
    """The `rivers` key of a node's `meta`."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    name: str | None = None
    group: str | None = None
    pool: str | list[str] | None = None
    deps: str | list[str] = []
    asset: str | list[str] | Literal[False] | None = None
    reuse: bool | None = None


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
        """The default name of its asset: `meta.rivers.name`, or else `orders`, or `orders_v2` for a version."""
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
    props = node.props
    meta = (props.get("source_meta") or {}) | (props.get("meta") or {}) | (props.get("config", {}).get("meta") or {})
    if meta.get("rivers") is None:
        return _NO_META
    try:
        return Meta.model_validate(meta["rivers"])
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc'][:1]))}: {fault['msg']}" for fault in error.errors())
        raise ValueError(
            f"meta.rivers of {node.unique_id} is not valid ({faults}). Its keys are {', '.join(Meta.model_fields)}."
        ) from None
