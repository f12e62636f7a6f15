"""Finds the replications in a folder, and writes their definitions."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import rivers_integration_kit as kit
from rivers_sling.assets import SlingReplication
from rivers_sling.definition import document
from rivers_sling.onboarding.connections import undefined
from rivers_sling.resource import SlingResource
from rivers_sling.run.prepare import prepare

_LARGEST_JSON = 1_000_000  # a larger one is data
_EXAMPLE = {
    "sales.csv": """\
id,tea,grams,sold_on
1,Sencha,100,2024-03-01
2,Assam,250,2024-03-01
3,Sencha,50,2024-03-02
4,Oolong,100,2024-03-02
""",
    "replication.yaml": """\
source: local
target: duckdb://warehouse.duckdb

streams:
  file://sales.csv:
    object: raw.sales
    mode: full-refresh
""",
}


def _find(files: Sequence[Path], _loaders: Sequence[str]) -> kit.Setup:
    findings: list[kit.Finding] = []
    calls: list[str] = []
    owners: dict[str, Path] = {}
    for file in filter(_is_a_replication, files):
        try:
            replication = SlingReplication(file)
        except ValueError as error:
            findings.append(kit.Finding(str(file), False, f"left out. {error}", "Correct it, and add it by hand."))
            continue
        if twice := sorted(owners.keys() & replication.streams.keys()):
            detail = f"left out, because {owners[twice[0]]} has the asset {twice[0]} too"
            findings.append(kit.Finding(str(file), False, detail, "To have both, rename one with an asset_def_fn."))
            continue
        owners |= dict.fromkeys(replication.streams, file)
        calls.append(f"SlingReplication({kit.Setup.literal(file)}).stream_assets()")
        count = len(replication.streams)
        findings.append(kit.Finding(str(file), True, f"a replication with {count} stream{'s' * (count > 1)}"))
        findings += [finding for finding in _missing(replication, file) if finding not in findings]
    if not calls:
        return kit.Setup(findings)
    loads = calls[0] if len(calls) == 1 else "".join(["[\n", *(f"    *{call},\n" for call in calls), "]"])
    imports = ["from rivers_sling import SlingReplication, SlingResource"]
    return kit.Setup(findings, imports, f"loads = {loads}", ["loads"], {"sling": "SlingResource()"})


def _is_a_replication(file: Path) -> bool:
    """One that is too broken to read counts, if it looks like one, so that it is not passed over in silence."""
    suffix = file.suffix.lower()
    with contextlib.suppress(OSError):
        if suffix in (".yaml", ".yml") or (suffix == ".json" and file.stat().st_size < _LARGEST_JSON):
            try:
                content = document.read(file)
            except ValueError:
                with file.open("rb") as lines:
                    return {b"source:", b"streams:"} <= {line.partition(b" ")[0].strip() for line in lines}
            return isinstance(content, dict) and "streams" in content and bool({"source", "target"} & content.keys())
    return False


def _missing(replication: SlingReplication, file: Path) -> Iterator[kit.Finding]:
    masker = kit.Masker()
    try:
        route = prepare(replication, (), SlingResource().connections, None, env={}, mode=None, masker=masker).route
    except ValueError as error:
        yield kit.Finding(str(file), False, masker.mask(str(error)))
    else:
        yield from (undefined(masker.mask(end.name)) for end in (route.source, route.target) if not end.properties)


starter = kit.Starter(_find, lambda _: _EXAMPLE)
