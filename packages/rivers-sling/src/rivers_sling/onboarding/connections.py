"""Tests the connections that the definitions name, but that no resource holds."""

from collections.abc import Iterator, Mapping
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.definition.connections import SlingConnection, env_yaml, found_by_sling
from rivers_sling.resource import SlingResource
from rivers_sling.run.prepare import environment


def doctor_definitions(outputs: Mapping[str, Mapping[str, str]], resources: Mapping[str, Any]) -> Iterator[kit.Finding]:
    """`outputs` has each asset's metadata. The resources' own connections are tested by their `check()`."""
    slings = [resource for resource in resources.values() if isinstance(resource, SlingResource)]
    held = {connection.name.upper() for sling in slings for connection in sling.connections}
    named = {metadata.get(key, "").upper() for metadata in outputs.values() for key in ("sling/source", "sling/target")}
    environ = environment(kit.Masker())
    in_file = env_yaml(environ)["connections"]
    for name in sorted(named - held - {"", "LOCAL"}):
        if properties := found_by_sling(name, environ, in_file):
            yield from SlingResource(connections=[SlingConnection(**{**properties, "name": name})]).check()
        else:
            yield undefined(name)


def undefined(name: str) -> kit.Finding:
    fix = f"Set the variable {name.upper()} to its URL, or run `sling conns set {name.upper()} url=...`."
    return kit.Finding(f"connection {name}", False, "not defined", fix)
