"""A step for each stream, and for each table of a wildcard."""

import json

import pytest
import rivers as rs
from rivers.testing import memory_storage
from sling_site import SLOW, processes, replication, rows_written, under_a_limit

from rivers_integration_kit.testing import materialize
from rivers_sling import SlingError, SlingReplication

PARALLEL = rs.Executor.parallel(2)


def names(steps):
    return [output.name for step in steps for output in step.output_defs]


def test_steps_share_one_process_and_each_keeps_its_own_result_log_and_error(site):
    streams = dict.fromkeys(["main.books", "main.absent", "main.loans"])
    streams["main.log_north"] = {"where": "id = '{partition_key}'"}
    steps = SlingReplication(replication(streams)).stream_assets()
    outcome = materialize(steps, {"sling": site.resource(timeout=None)}, executor=PARALLEL)
    assert (processes(outcome), rows_written(outcome)) == (1, {"main.books": 3, "main.loans": 2})
    assert ["no such table" in outcome.failed[name] for name in ("main.absent", "main.log_north")] == [1, 0]
    assert "the run has no partition" in outcome.failed["main.log_north"]
    [run] = outcome.repo.storage.get_runs()
    logs = {row.step_key: row.logs for row in outcome.repo.storage.get_run_logs(run.run_id)}
    assert ["inserted 3 rows" in logs[name] for name in ("main.books", "main.loans")] == [True, False]


def test_a_stream_that_sling_refuses_outright_fails_no_other(site):
    steps = SlingReplication(replication({"main.books": None, "main.loans": {"mode": "backfill"}})).stream_assets()
    outcome = materialize(steps, {"sling": site.resource(timeout=None)}, executor=PARALLEL)
    assert (rows_written(outcome), set(outcome.failed)) == ({"main.books": 3}, {"main.loans"})


def test_a_runs_config_can_ask_one_step_for_a_full_refresh(site):
    defaults = {"mode": "incremental", "update_key": "id"}
    steps = SlingReplication(replication("main.books main.loans", defaults=defaults)).stream_assets()

    def run(**config):
        config = {"assets": {"main.books": {"config": config}}}
        return materialize(steps, {"sling": site.resource()}, executor=PARALLEL, config=config)

    assert run().success
    site.change("delete from books where id > 1; delete from loans")
    assert rows_written(run(full_refresh=True)) == {"main.books": 1, "main.loans": 0}
    assert site.copied("select (select count(*) from books), (select count(*) from loans)") == [(1, 2)]
    assert "ful_refresh" in run(ful_refresh=True).failed["main.books"]


@pytest.mark.slow
def test_a_limit_ends_only_the_step_that_passed_it(site, postgres):
    # b runs beside a, and c has its turn after a.
    streams = {"a": SLOW, "b": {"sql": "select 1 as n"}, "c": {"sql": "select 1 as n"}}
    steps = SlingReplication(replication(streams, "DUCK", "PG")).stream_assets()

    def run(seconds):
        return materialize(
            steps, {"sling": site.resource(postgres, max_processes=2, idle_timeout=seconds)}, executor=PARALLEL
        )

    outcome, seconds = under_a_limit(run, {"b", "c"})
    assert (set(outcome.materialized), set(outcome.failed)) == ({"b", "c"}, {"a"})
    assert f"its idle_timeout of {seconds} s" in outcome.failed["a"]


def test_each_table_of_a_wildcard_gets_a_step_and_one_that_comes_or_goes_is_reported(site):
    sling = site.resource(timeout=None)
    streams = {"main.*": {"mode": "snapshot"}, "main.log_south": {"disabled": True}}
    steps = SlingReplication(replication(streams)).stream_assets(discover=sling)
    assert names(steps) == ["main.books", "main.loans", "main.log_north", "main._"]
    assert steps[0].output_defs[0].metadata["table/name"] == "books"
    first = materialize(steps, {"sling": sling}, executor=PARALLEL)
    assert rows_written(first) == {"main.books": 3, "main.loans": 2, "main.log_north": 1, "main._": 0}
    assert first.success

    site.change("drop table loans; create table fines as select 1 as id")
    second = materialize(steps, {"sling": sling}, executor=PARALLEL)
    assert rows_written(second) == {"main.books": 3, "main.log_north": 1, "main._": 1}
    assert set(second.failed) == {"main.loans"}
    assert 'fines" appeared after main.* was discovered' in second.log
    assert site.copied("select (select count(*) from books), (select count(*) from fines)") == [(6, 1)]
    assert "log_south" not in site.copied_tables()


@pytest.mark.slow
def test_the_copy_of_a_table_that_is_no_longer_discovered_fails_the_wildcard_until_it_is_dropped_or_kept(site):
    sling, storage = site.resource(), memory_storage()

    def run(**more):
        steps = SlingReplication(replication({"main.l*": None, **more})).stream_assets(discover=sling)
        return materialize(steps, {"sling": sling}, storage=storage).failed

    assert run() == {}
    site.change("drop table loans; drop table log_south")
    assert "so main.loans, main.log_south is going stale" in run()["main.l_"]
    site.copied("drop table loans")
    assert "so main.log_south is going stale" in run()["main.l_"]
    assert run(**{"main.log_south": {"disabled": True}}) == {}


def test_a_snapshot_serves_without_a_connection_and_follows_the_source(site, caplog):
    snapshot, defined = site.folder / "tables.json", SlingReplication(replication("main.log_*"))

    def define(**options):
        return names(defined.stream_assets(discover=site.resource(), snapshot=snapshot, **options))

    found = define()
    assert found == ["main.log_north", "main.log_south", "main.log__"]
    assert json.loads(snapshot.read_text())["version"] == 1
    site.change("alter table log_south rename to log_west")
    assert define(refresh=False) == found
    assert "main.log_west" in (found := define())
    assert '"main"."log_west" appeared, and "main"."log_south" vanished' in "".join(caplog.messages)

    site.library.unlink()
    assert define() == found
    assert "could not be discovered" in caplog.text
    for content, cause in (('{"version": 2, "wildcards": {}}', "of version 2"), ("[]", "is not a snapshot")):
        snapshot.write_text(content)
        with pytest.raises(ValueError, match=cause):
            define()
    snapshot.unlink()
    with pytest.raises(SlingError, match=r"main\.log_\* could not be discovered: .* does not exist"):
        define()


def test_each_file_of_a_wildcard_gets_a_step(site):
    for name in ("east", "west"):
        (site.folder / f"{name}.csv").write_text("id\n1\n")
    config = replication(f"file://{site.folder}/*.csv", source="LOCAL", defaults={"object": "main.{stream_file_name}"})
    steps = SlingReplication(config).stream_assets(discover=site.resource())
    assert [step.output_defs[0].metadata.get("table/name") for step in steps] == ["east", "west", None]
    outcome = materialize(steps, {"sling": site.resource()}, selection=names(steps)[1:])
    assert (outcome.success, site.copied_tables()) == (True, {"west"})
