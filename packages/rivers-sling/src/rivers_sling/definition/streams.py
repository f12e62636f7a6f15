"""A stream, and the settings that it ends up with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rivers as rs
from pydantic import BaseModel, ConfigDict, PrivateAttr

import rivers_integration_kit as kit


class SlingStream(BaseModel):
    """One stream of a replication, as an `asset_def_fn` gets it.

    Attributes:
        name: The stream's key in the replication.
        config: The stream's own keys, without the defaults.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    name: str
    config: dict[str, Any] = {}
    _default_tags: list[Any] | None = PrivateAttr(None)
    _shares_object: bool = PrivateAttr(False)
    _table: dict[str, str] | None = PrivateAttr(None)

    @property
    def asset_name(self) -> str:
        """The default name of the output: the stream's own `object` if it is fixed and no other's, or else its name."""
        target = None if self._shares_object else self.config.get("object")
        return kit.asset_name(target if isinstance(target, str) and target and "{" not in target else self.name)

    def output_def(self, **fields: Any) -> rs.AssetDef:
        """The default output, with these fields of `rivers.AssetDef` replaced."""
        metadata = {"sling/stream": self.name, **(self._table or {})}
        if description := self.config.get("description"):
            metadata["description"] = metadata["table/description"] = str(description)
        tags = [str(tag) for tag in self.config.get("tags", self._default_tags) or ()]
        default = {"name": self.asset_name, "kinds": "sling", "tags": tags or None, "metadata": metadata}
        return rs.AssetDef(**default | fields)


def with_defaults(own: Mapping[str, Any] | None, defaults: Mapping[str, Any] | None) -> dict[str, Any]:
    """A stream's key replaces the default, even when it is empty. Options are merged one by one."""
    own, defaults = own or {}, defaults or {}
    settings = {**defaults, **own}
    for key in {"source_options", "target_options"} & settings.keys():
        given = {name: value for name, value in (own.get(key) or {}).items() if value is not None}
        settings[key] = {**(defaults.get(key) or {}), **given}
    return settings


def sql_files(name: str, settings: Mapping[str, Any]) -> dict[str, Path]:
    """The files that hold its `sql`, `pre_sql` and `post_sql`. As in Sling, paths start at the working directory."""
    options = settings.get("target_options") or {}
    texts = {key: options.get(key) for key in ("pre_sql", "post_sql")}
    texts["sql"] = settings.get("sql") or (name if name.startswith("file://") and name.endswith(".sql") else None)
    return {
        key: Path(text.strip().removeprefix("file://"))
        for key, text in texts.items()
        if isinstance(text, str) and (text.startswith("file://") or (text.endswith(".sql") and len(text.split()) == 1))
    }
