"""Tests the connections that the definitions name, but that no resource holds."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import rivers_integration_kit as kit
from rivers_sling.assets import DEFINED
from rivers_sling.definition.connections import SlingConnection, env_yaml, found_by_sling
from rivers_sling.resource import SlingResource
from rivers_sling.run.prepare import environment, prepare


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
    yield from _unnamed(outputs, slings[0] if slings else SlingResource())


def _unnamed(outputs: Mapping[str, Mapping[str, str]], sling: SlingResource) -> Iterator[kit.Finding]:
    """The ends that a replication gives as a URL or as a `${VAR}`. A finding names an output in their place."""
    seen = []
    for first, replication in sorted(((min(one.streams), one) for one in DEFINED), key=lambda pair: pair[0]):
        ends = [end for end in ("source", "target") if f"sling/{end}" not in outputs.get(first, {})]
        if not ends or "sling/stream" not in outputs.get(first, {}):
            continue
        masker = kit.Masker()
        try:
            route = prepare(replication, (), sling.connections, None, env={}, mode=None, masker=masker).route
        except ValueError as error:
            yield kit.Finding(f"replication of {first}", False, masker.mask(str(error)), "Correct the connection.")
            continue
        for end in ends:
            if not (properties := getattr(route, end).properties):
                yield undefined(masker.mask(getattr(route, end).name))
            elif properties not in seen:
                seen.append(properties)
                (finding,) = SlingResource(
                    connections=[SlingConnection(**{**properties, "name": "RIVERS_END"})]
                ).check()
                yield dataclasses.replace(finding, subject=f"{end} of {first}", detail=masker.mask(finding.detail))


def undefined(name: str) -> kit.Finding:
    fix = f"Set the variable {name.upper()} to its URL, or run `sling conns set {name.upper()} url=...`."
    return kit.Finding(f"connection {name}", False, "not defined", fix)
