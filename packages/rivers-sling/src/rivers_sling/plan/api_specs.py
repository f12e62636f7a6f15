"""What we must know of an API's spec, and the copy of it that Sling gets."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from rivers_sling.compat import wordings
from rivers_sling.definition.variables import map_text

_QUEUE = re.compile(r"\bqueue\.(\w+)")
_FIELD = re.compile(r"record\.([\w.]+)")


class Spec:
    """An API's spec, as it was read from its file."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self._content = content
        self._endpoints = {str(name).lower(): own or {} for name, own in (content.get("endpoints") or {}).items()}

    @property
    def enabled(self) -> list[str]:
        """The names of the endpoints that can be fetched, in lower case."""
        return [name for name, own in self._endpoints.items() if not own.get("disabled")]

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, str(self._content)))

    def may_hide(self, endpoint: str, key: str) -> bool:
        """Whether this endpoint is made while Sling runs, from a template that may have this key."""
        return endpoint.lower() not in self._endpoints and f"'{key}'" in str(self._content.get("dynamic_endpoints"))

    def value(self, endpoint: str, *path: str) -> Any:
        """An endpoint's setting, or the default one."""
        return _at(self._endpoints.get(endpoint.lower()), *path) or _at(self._content, "defaults", *path)

    def sync_fields(self, endpoint: str) -> dict[str, str | None]:
        """Each `sync` key, with the field of the records whose highest value it keeps, if that is what it does."""
        highest = {
            one.get("output"): field[1]
            for one in self._processors(endpoint)
            if one.get("aggregation") == "maximum" and (field := _FIELD.fullmatch(str(one.get("expression")).strip()))
        }
        return {key: highest.get(f"state.{key}") for key in self.value(endpoint, "sync") or ()}

    def feeds(self, endpoint: str, other: str) -> bool:
        """Whether the other endpoint goes through a queue that this one fills."""
        filled = _QUEUE.findall(str([one.get("output") for one in self._processors(endpoint)]))
        return not set(filled).isdisjoint(_QUEUE.findall(str(self.value(other, "iterate", "over"))))

    def for_sling(self, synced: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """The spec that shows us long numbers, and in which these endpoints start from these `sync` values."""
        content = dict(self._content)
        for key in {key for values in synced.values() for key in values}:
            content = _reading_state(content, key)
        content = copy.deepcopy(content)
        starts = {name.lower(): values for name, values in synced.items()}
        endpoints = content["endpoints"] = {
            name: dict(own or {}) for name, own in (content.get("endpoints") or {}).items()
        }
        for name, own in endpoints.items():
            own.pop("overrides", None)  # they are in the load's settings
            if values := starts.get(str(name).lower()):
                own["state"] = (own.get("state") or {}) | {f"rivers_sync_{key}": one for key, one in values.items()}
        defaults = content["defaults"] = dict(content.get("defaults") or {})
        defaults.pop("overrides", None)
        defaults["response"] = {"rules": [], **(defaults.get("response") or {})}
        templates = [one.get("endpoint") or {} for one in content.get("dynamic_endpoints") or ()]
        for own in (defaults, *endpoints.values(), *templates):
            for key in ("rules", "+rules"):  # an endpoint's rules replace the default ones
                if _at(own, "response", key) or (own is defaults and key == "rules"):
                    rules = [wordings.SHOW_RESPONSE, *(own["response"][key] or ())]
                    own["response"] = {**own["response"], key: rules}
        return content

    def _processors(self, endpoint: str) -> list[Mapping[str, Any]]:
        keys = ("+processors", "processors", "processors+")
        return [one for key in keys for one in self.value(endpoint, "response", key) or ()]


def _reading_state(content: dict[str, Any], key: str) -> dict[str, Any]:
    """Like a `sync` value, a `state` one is null in an endpoint that does not have it."""
    reference = re.compile(rf"(?<![\w./])sync\.{re.escape(key)}\b")
    return dict(map_text(content, lambda text: reference.sub(f"state.rivers_sync_{key}", text)))


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
