"""The action `full_refresh`, and the columns that each load records."""

import pytest
import rivers as rs
from rivers.testing import memory_storage
from sling_site import replication, rows_written, step, value

from rivers_integration_kit.testing import materialize
from rivers_sling import SlingReplication

RESUMED = {"mode": "incremental", "update_key": "id"}


@pytest.mark.parametrize("form", ["assets", "stream_assets"])
def test_the_action_loads_only_the_selected_table_again(site, form):
    defined = SlingReplication(replication("main.books main.loans", defaults=RESUMED))
    report = rs.Asset(name="report", deps=[rs.AssetDef.dep("main.books")])(lambda: rs.Materialization())
    assets, storage = [*([step(defined)] if form == "assets" else defined.stream_assets()), report], memory_storage()
    assert materialize(assets, {"sling": site.resource()}, storage=storage).success
    site.change("delete from books where id > 1; delete from loans")
    outcome = materialize(
        assets, {"sling": site.resource()}, storage=storage, action="full_refresh", selection=["main.books"]
    )
    assert (rows_written(outcome), outcome.staleness["report"]) == ({"main.books": 1}, "Stale")
    assert site.copied("select (select count(*) from books), (select count(*) from loans)") == [(1, 2)]


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"mode": "snapshot"}, "would delete its earlier snapshots"),
        ({"mode": "backfill", "primary_key": "id", "update_key": "id"}, "would delete the rows outside its range"),
        (
            {"mode": "incremental", "primary_key": "id", "where": "title = '{partition_key}'"},
            "would delete the other partitions",
        ),
        ({**RESUMED, "object": "main.loans"}, "would both write main.loans"),
    ],
)
def test_the_action_refuses_to_delete_rows_that_it_would_not_load_again(site, own, cause):
    config = replication({"main.books": own, "main.loans": RESUMED})
    defined = SlingReplication(config, lambda stream: stream.output_def(name=stream.name))
    steps = defined.stream_assets(partitions_def=rs.PartitionsDefinition.static_(["Kim"]))
    outcome = materialize(
        steps, {"sling": site.resource()}, action="full_refresh", selection=["main.books"], partition="Kim"
    )
    assert cause in outcome.failed["main.books"]
    assert site.copied_tables() == set()


def test_a_column_that_is_renamed_in_the_source_is_seen_although_the_table_keeps_it(site, postgres):
    postgres.sql("create table kilns as select 1 as id, 'ash' as glaze, 1.5::numeric(9, 2) as cost, 7 as secret")
    config = replication({"public.kilns": {**RESUMED, "select": ["-secret"]}}, "PG", "PG")
    storage, strict = memory_storage(), {"on_schema_change": "fail"}
    first = site.run(config, postgres, storage=storage).materialized["public.kilns"]
    assert "rivers/schema" in first
    assert "numeric" in value(first, "table/summary")
    assert "secret" not in value(first, "table/summary")
    assert (
        "table/schema_change"
        not in site.run(config, postgres, storage=storage, assets=strict).materialized["public.kilns"]
    )
    postgres.sql("alter table kilns rename glaze to finish; insert into kilns values (2, 'salt')")
    failed = site.run(config, postgres, storage=storage, assets=strict).failed
    assert "added finish (text); removed glaze (text)" in failed["public.kilns"]
    assert postgres.sql("select glaze, finish from raw.kilns where id = 2") == [("", "salt")]


def test_a_wildcard_and_a_file_record_their_columns_and_other_values_are_no_change(site):
    storage, file = memory_storage(), site.folder / "prices.csv"
    configs = {
        "main.log__": replication("main.log_*"),
        "main.prices": replication({f"file://{file}": {"object": "main.prices"}}, source="LOCAL"),
    }

    def changes(text):
        file.write_text(text)
        found = {name: site.run(config, storage=storage).materialized[name] for name, config in configs.items()}
        assert all("rivers/schema" in metadata for metadata in found.values())
        return [metadata.get("table/schema_change", "") for metadata in found.values()]

    assert changes("id,price\n1,2\n") == changes("id,price\n1,2.5\n") == ["", ""]
    site.change("alter table log_north rename id to n")
    of_wildcard, of_file = changes("id,cost\n1,2.5\n")
    assert ("main.log_north.n" in of_wildcard, "price" in of_file) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("table", ["books", "books_{ID}"])
def test_the_action_refuses_a_second_load_of_one_table(site, table):
    own = {"primary_key": "id", "sql": "select * from books where id = {ID}", "object": f"main.{table}"}
    config = replication({"books": {"mode": "incremental", **own}})
    defined = SlingReplication(config, lambda stream: stream.output_def(name=stream.name))

    @defined.assets()
    def load(context, sling):
        list(sling.replicate(context, defined, env={"ID": 1}))
        yield from sling.replicate(context, defined, env={"ID": 2})

    outcome = materialize([load], {"sling": site.resource()}, action="full_refresh", selection=["books"])
    if table == "books":
        assert "more than once" in outcome.failed["books"]
        assert site.copied("select id from books") == [(1,)]
    else:
        assert (outcome.failed, site.copied_tables()) == ({}, {"books_1", "books_2"})


@pytest.mark.slow
def test_a_refresh_that_failed_is_retried(site):
    defined = SlingReplication(replication("main.books main.late", defaults=RESUMED))

    @defined.assets(retry=rs.RetryPolicy(max_retries=1))
    def load(context, sling):
        try:
            yield from sling.replicate(context, defined)
        finally:
            site.change("create table if not exists late as select * from loans")

    selection = ["main.books", "main.late"]
    outcome = materialize([load], {"sling": site.resource()}, action="full_refresh", selection=selection)
    assert (outcome.failed, rows_written(outcome)) == ({}, {"main.books": 3, "main.late": 2})
