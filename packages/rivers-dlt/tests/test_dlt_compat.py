"""What is taken from dlt's insides fails loudly when dlt stops calling it, or turns itself off."""

import subprocess
import sys

import dlt
import pytest
from dlt.common.configuration import resolve
from dlt.common.configuration.specs import AwsCredentials, GcpOAuthCredentials
from dlt.common.runtime.collector import NULL_COLLECTOR
from dlt.extract.extract import Extract
from dlt.extract.incremental import Incremental, IncrementalResourceWrapper
from dlt.extract.incremental.context import TimeIntervalContext
from dlt.extract.source import DltResourceDict
from dlt_site import rows

import rivers_dlt


def bypassing(cls, name):
    """dlt calls the class's method, whatever the object has under that name."""
    method = getattr(cls, name)
    return cls, name, property(lambda self: method.__get__(self))


def without_collector():
    make = Extract.__init__
    return Extract, "__init__", lambda self, a, b, collector=None, **rest: make(self, a, b, NULL_COLLECTOR, **rest)


TRACES = type(dlt.common.configuration.utils.get_resolved_traces())
HOOKS = {
    "secrets": ("mask secrets", lambda: bypassing(TRACES, "log")),
    "collector": ("check which tables a load overwrites", without_collector),
    "items": ("check which tables a load overwrites", lambda: bypassing(DltResourceDict, "with_pipe")),
    "bind": ("bound a cursor to its partition", lambda: bypassing(IncrementalResourceWrapper, "bind")),
    "text": ("bound a cursor to its partition", lambda: bypassing(Incremental, "_transform_item")),
    "interval": ("give resources their partition's window", lambda: bypassing(TimeIntervalContext, "_detect")),
}


@pytest.mark.parametrize(("promise", "hook"), HOOKS.values(), ids=HOOKS)
def test_a_hook_that_dlt_does_not_call_fails_the_step_before_anything_is_loaded(site, monkeypatch, promise, hook):
    @dlt.resource
    def visits(at=dlt.sources.incremental("at", "2020-01-01T00:00:00Z")):  # noqa: B008
        yield [{"id": day, "at": f"2025-03-0{day}T12:00:00Z"} for day in (1, 2)]

    with monkeypatch.context() as patch:
        patch.setattr(*hook())
        failure = site.run(visits, partition="2025-03-01").failed["visits"]
    assert f"Cannot {promise} with dlt {dlt.__version__}" in failure
    assert site.column("visits") == []
    site.load(visits, partition="2025-03-01")
    assert site.column("visits") == [1]


def test_on_an_untested_version_the_speed_ups_are_off_and_the_rows_are_right(site, monkeypatch):
    monkeypatch.setattr(dlt, "__version__", "9.0.0")
    monkeypatch.setattr("rivers_dlt.run.formats.WORTH_PARQUET", 0)
    monkeypatch.setattr("importlib_metadata.version", lambda name: "9.0.0")
    sizes, extract_source = [], dlt.Pipeline._extract_source
    monkeypatch.setattr(dlt.Pipeline, "_extract_source", lambda *a, **k: sizes.append(1) or extract_source(*a, **k))
    source = [
        dlt.resource(rows(*range(5000)), name="eggs"),
        dlt.resource(rows(0), name="broken").add_map(lambda row: 1 // row["id"]),
        dlt.resource(rows(1, tags=[1]), name="hens", write_disposition="replace"),
    ]
    assert set(site.run(source).failed) == {"broken"}
    assert (site.column("eggs"), site.column("hens")) == (list(range(5000)), [1])
    assert site.formats("eggs") == {"insert_values"}
    assert len(sizes) == 5, "eggs and broken; then what was read, hens, and the state"
    assert "9.0.0 is untested" in [finding.detail for finding in rivers_dlt.doctor()]


def test_importing_the_plugin_and_defining_assets_only_lock_the_making_of_a_pipeline():
    program = """
import sys, dlt, dlt.extract.incremental
def look():
    modules = [module for name, module in sys.modules.items() if name in names]
    owners = [*modules, *(v for m in modules for v in vars(m).values() if isinstance(v, type))]
    return {(id(owner), key): value for owner in owners for key, value in vars(owner).items() if callable(value)}
names = {name for name in sys.modules if name.split(".")[0] == "dlt"}
before = look()
import rivers_dlt
rivers_dlt.DltSourceAssets(dlt.resource([1], name="eggs"))
after = look()
assert len(before) > 1000
assert [key for key, value in before.items() if after[key] is not value] == [(id(dlt.Pipeline), "__init__")]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_speed_ups_give_dlts_own_answers(site):
    site.load(dlt.resource(rows(1), name="eggs"))
    pipeline = site.pipeline()
    [output] = next(iter(pipeline.run(rows(2), table_name="eggs").metrics.values()))[0]["outputs"]
    assert output["schemas"] == [{"name": "farm", "version_hash": pipeline.default_schema.version_hash}]
    for kinds in ((GcpOAuthCredentials, AwsCredentials), (AwsCredentials, GcpOAuthCredentials)):
        assert resolve.extract_inner_hint(kinds[0] | kinds[1]) is kinds[0]
        assert len(kinds[0]()) == sum(1 for _ in kinds[0]()) > 3
