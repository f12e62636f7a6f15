"""Data versions, code versions and the gate, from one run to the next."""

import contextlib
import importlib
import sys

import dlt
import pytest
import rivers as rs
from dlt.load import Load
from dlt_site import killed_before, rows
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_dlt import DltSourceAssets
from rivers_integration_kit.testing import materialize


@pytest.fixture
def storage():
    return memory_storage()


def test_only_a_load_that_may_have_changed_a_row_gets_a_new_data_version(site, storage):
    ids = [1]

    def resource(name, disposition, is_empty=False):
        def read(after=dlt.sources.incremental("id")):  # noqa: B008
            yield rows(*ids) if not is_empty or len(ids) == 1 else []
            yield dlt.mark.materialize_table_schema()

        return dlt.resource(read, name=name, write_disposition=disposition, primary_key="id")

    source = [resource("appended", "append"), resource("merged", "merge"), resource("emptied", "replace", True)]

    def versions():
        site.load(source, storage=storage)
        return [storage.get_asset_record(each.name).last_data_version for each in source]

    first, second = versions(), versions()
    ids.append(2)
    third = versions()
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, True, False]
    assert [one == other for one, other in zip(second, third, strict=True)] == [False, False, False]
    assert site.column("emptied") == []


@pytest.mark.parametrize("is_killed", [False, True], ids=["refused", "killed"])
def test_a_table_that_a_broken_load_emptied_stops_its_readers_until_it_is_loaded(site, storage, is_killed):
    amount, pipeline = [1], site.pipeline()

    @dlt.resource(write_disposition="replace", columns={"id": {"data_type": "bigint", "precision": 16}})
    def stock():
        yield rows(*amount)

    @rs.Asset(deps=[rs.AssetDef.dep("stock")])
    def report(context: rs.AssetExecutionContext):
        kit.check_gate(context)
        return rs.Materialization()

    assets = [*DltSourceAssets(stock, pipeline=pipeline).resource_assets(), report]
    assert materialize(assets, storage=storage).success
    amount[0] = 99_999
    with killed_before(Load, "start_new_jobs") if is_killed else contextlib.nullcontext():
        materialize(assets, selection=["stock"], storage=storage)
    assert site.column("stock") == []
    assert "stock" in materialize(assets, selection=["report"], storage=storage).failed["report"]
    amount[0] = 2
    assert materialize(assets, storage=storage).success
    assert site.column("stock") == [2]


CODE = """
import dlt

@dlt.resource(write_disposition="append")
def hens():
    yield {"id": 1}

hens.add_map(lambda row: row | {"kind": "brown"})

@dlt.transformer(data_from=hens)
def eggs(hen):
    yield hen

@dlt.resource
def ducks():
    yield {"id": 7}
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ('yield {"id": 1}', 'yield {"id":  1}  # a comment', []),
        ('{"id": 1}', '{"id": 2}', ["hens", "eggs"]),
        ("brown", "white", ["hens", "eggs"]),
        ("yield hen", "yield [hen]", ["eggs"]),
    ],
)
def test_a_code_version_follows_the_functions_that_make_the_rows(tmp_path, monkeypatch, old, new, changed):
    monkeypatch.syspath_prepend(tmp_path)

    def versions(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        importlib.invalidate_caches()
        module = importlib.import_module(name)
        del sys.modules[name]
        loader = DltSourceAssets([module.hens, module.eggs, module.ducks])
        return {output.name: output.code_version for output in loader.output_defs}

    before, after = versions("coop_before", CODE), versions("coop_after", CODE.replace(old, new))
    assert [name for name in before if before[name] != after[name]] == changed


def test_a_code_version_follows_hints_and_not_data():
    def version(data, **hints):
        return DltSourceAssets(dlt.resource(data, name="hens", **hints)).output_defs[0].code_version

    assert version(rows(1)) == version(rows(2)) != version(rows(1), primary_key="id")
