"""What a run records is what the real Sling did."""

import asyncio
import json
import subprocess

import pytest
import rivers as rs
from sling_site import BREAKS_OFF, Site, replication, retried_with_a_report, rows_written, step, value

from rivers_integration_kit.testing import PluginContract, Scenario, materialize
from rivers_sling import SlingConnection, SlingReplication, SlingResource
from rivers_sling.run import binaries


class TestSlingContract(PluginContract):
    name = "sling"
    module = "rivers_sling"
    heavy_modules = ("sling", "duckdb")

    def make_scenario(self, folder, secret):
        site = Site(folder)
        site.change("create table keys (id integer); insert into keys values (1);")
        fragile = {"sql": "select id from keys where json_extract('{}', iif(id = 1, '$', '{token}')) is not null"}
        streams = {"main.log_north": None, "main.keys": fragile}
        defined = SlingReplication(replication(streams, defaults={"mode": "snapshot"}, env={"token": secret}))
        return Scenario(
            assets=defined.assets,
            run=lambda context, sling: sling.replicate(context, defined),
            resource=site.resource(),
            steady="main.log_north",
            fragile="main.keys",
            writes=lambda name: len(site.copied(f"select * from {name}")) if name[5:] in site.copied_tables() else 0,
            sabotage=lambda: site.change("update keys set id = 2"),
            repair=lambda: site.change("update keys set id = 1"),
        )


def test_a_run_records_each_stream_and_a_failure_spares_the_others(site, executor):
    streams = {"main.books": {"object": "main.titles"}, "main.absent": None, "main.log_*": None, "main.old_*": None}
    outcome = site.run(replication(streams), executor=executor)

    assert rows_written(outcome) == {"main.titles": 3, "main.log__": 3}
    titles = outcome.materialized["main.titles"]
    assert (value(titles, "sling/stream"), value(titles, "sling/object")) == ("main.books", "main.titles")
    assert value(titles, "sling/bytes") > 0
    assert "Duration" in titles["sling/duration"]
    assert value(outcome.materialized["main.log__"], "sling/objects") == ["main.log_north", "main.log_south"]
    assert site.copied_tables() == {"titles", "log_north", "log_south"}

    error = outcome.failed["main.absent"]
    assert set(outcome.failed) == {"main.absent", "main.old__"}
    assert error.startswith("SlingError")
    assert "no such table: main.absent" in error
    assert "main.old_*: it matches no table" in error
    assert "\x1b" not in error
    assert "inserted 3 rows" in outcome.log
    assert "4 of 4 done" in outcome.log


def test_async_for_gives_the_same_results(site, executor):
    defined = SlingReplication(replication("main.books main.loans"))

    @defined.assets()
    async def load(context, sling):
        async for result in sling.replicate(context, defined):
            await asyncio.sleep(0)
            yield result

    outcome = materialize([load], {"sling": site.resource()}, executor=executor)
    assert rows_written(outcome) == {"main.books": 3, "main.loans": 2}


def test_a_stream_that_overrides_disabled_defaults_loads_alone(site):
    streams = {"main.books": None, "main.log_*": {"disabled": False}, "main.loans": {"disabled": False}}
    outcome = site.run(replication(streams, defaults={"disabled": True}))
    assert rows_written(outcome) == {"main.log__": 3, "main.loans": 2}
    assert site.copied_tables() == {"log_north", "log_south", "loans"}


@pytest.mark.parametrize(
    ("selected", "tables"),
    [("main.log__", {"log_north", "log_south"}), ("main._", {"books"}), ("main.loans", {"loans"})],
)
def test_a_table_belongs_to_the_narrowest_stream_whatever_is_selected(site, selected, tables):
    outcome = site.run(replication("main.* main.log_* main.loans"), selection=[selected])
    assert (set(outcome.materialized), outcome.failed) == ({selected}, {})
    assert site.copied_tables() == tables


def test_a_disabled_stream_keeps_its_tables_out_of_a_wildcard(site):
    site.run(replication({"main.*": None, "main.log_*": {"disabled": True}, "MAIN.BOOKS": {"disabled": True}}))
    assert site.copied_tables() == {"loans"}


def test_a_wildcard_with_one_failed_table_is_not_recorded_and_not_appended_again(site):
    site.change("alter table log_south rename id to other")
    config = replication({"main.log_*": {"mode": "snapshot", "where": "id > 0"}})
    outcome = site.run(config, assets={"retry": rs.RetryPolicy(max_retries=1)})
    assert outcome.materialized == {}
    assert "log_south" in outcome.failed["main.log__"]
    assert site.copied("select id from log_north") == [(1,)]


@pytest.mark.parametrize("place", ["environment", "replication", "env.yaml"])
def test_a_dry_run_records_nothing_and_says_why(site, monkeypatch, place):
    if place == "environment":
        monkeypatch.setenv("SLING_DRY_RUN", "true")
    elif place == "env.yaml":
        monkeypatch.setenv("SLING_HOME_DIR", str(site.folder))
        (site.folder / "env.yaml").write_text("variables: {SLING_DRY_RUN: true}")
    outcome = site.run(replication("main.books", env={"SLING_DRY_RUN": True} if place == "replication" else {}))
    assert (outcome.materialized, site.copied_tables()) == ({}, set())
    assert "SLING_DRY_RUN" in outcome.failed["main.books"]


@pytest.mark.parametrize("stage", ["post", "end"])
def test_a_hook_that_fails_after_the_load_is_not_a_success_and_is_not_retried(site, stage):
    # Without a licence every hook fails, and at the same place as a check that does not hold.
    hooks = {"hooks": {stage: [{"type": "check", "check": "1 == 2"}]}}
    own, shared = (hooks, {}) if stage == "post" else ({}, hooks)
    config = replication({"main.books": {"mode": "snapshot", **own}}, **shared)
    outcome = site.run(config, assets={"retry": rs.RetryPolicy(max_retries=1)})
    assert outcome.materialized == {}
    assert "hook" in outcome.failed["main.books"]
    assert site.copied("select count(*) from books") == [(3,)]


def test_the_replication_cannot_change_how_the_log_is_read(site, monkeypatch):
    monkeypatch.setenv("SLING_LOGGING", "NO_COLOR")
    outcome = site.run(replication("main.books main.loans", env={"SLING_LOGGING": "CONSOLE", "DEBUG": "LOW"}))
    assert rows_written(outcome) == {"main.books": 3, "main.loans": 2}


def test_with_threads_a_stream_is_recorded_on_the_closing_report(site):
    outcome = site.run(replication("main.books main.absent main.loans", env={"SLING_THREADS": 3}))
    assert (set(outcome.materialized), set(outcome.failed)) == ({"main.books", "main.loans"}, {"main.absent"})


def test_streams_are_matched_to_their_outputs_whatever_their_names(site, monkeypatch):
    monkeypatch.setenv("LIBRARY_SCHEMA", "main")
    site.change('create table "a | b -> 100%s" (id integer); insert into "a | b -> 100%s" values (1)')
    streams = {
        "{schema}.books": None,
        'main."a | b -> 100%s"': {"object": "main.odd"},
        "select id\nfrom loans": {"object": "main.query"},
        2024: {"sql": "select 1 as id", "object": "main.numbered"},
    }
    config = replication(streams, env={"schema": "$LIBRARY_SCHEMA"})
    expected = {"_schema_.books": 3, "main.odd": 1, "main.query": 2, "main.numbered": 1}
    assert rows_written(site.run(config)) == expected
    assert rows_written(site.run(config, selection=["main.odd"])) == {"main.odd": 1}


def test_sling_sees_the_values_that_it_would_read_from_the_file_itself(site):
    names = ["cutoff", "stamp", "day", "face", "7", "on", "true", "octal", "ratio", "power", "short", "nothing"]
    path = site.folder / "odd.yaml"
    path.write_text(
        f"""
source: sqlite://{site.library}
target: sqlite://{site.copy}
env: {{cutoff: 09:15:00, stamp: 2024-01-02T03:04:05Z, day: 2024-01-02, face: 😀, 7: seven, on: air, octal: 010,
  ratio: 1.50, power: 1e3, short: n, nothing: , rows: 2}}
streams:
  main.books:
    object: main.seen
    sql: select '{"|".join(f"{{{name}}}" for name in names)}|📚' as text, 1 as "on", 2 as "7" from books
    columns: {{on: text, 7: text}}
    source_options:
      limit: {{rows}}
    target_options: {{use_bulk: no}}
""",
        encoding="utf-8",
    )
    subprocess.run([binaries.sling_binary(), "run", "-r", path], check=True, stdin=subprocess.DEVNULL)
    alone = site.copied("select * from seen")
    site.copied("drop table seen")

    assert rows_written(site.run(path)) == {"main.seen": 2}
    assert site.copied("select * from seen") == alone
    assert alone[0][0].startswith("09:15:00|2024-01-02T03:04:05Z|2024-01-02|😀|seven|")


def test_an_emptied_source_empties_its_mirror_unless_the_user_says_otherwise(site, monkeypatch):
    config = replication({"main.books": None, "main.loans": {"mode": "truncate"}})
    site.run(config)
    site.change("delete from books; delete from loans")
    count = "select (select count(*) from books), (select count(*) from loans)"

    monkeypatch.setenv("SLING_ALLOW_EMPTY", "false")
    kept = site.run(config)
    assert (kept.materialized, set(kept.observed)) == ({}, {"main.books", "main.loans"})
    assert site.copied(count) == [(3, 2)]

    monkeypatch.delenv("SLING_ALLOW_EMPTY")
    assert rows_written(site.run(config)) == {"main.books": 0, "main.loans": 0}
    assert site.copied(count) == [(0, 0)]


def test_a_missing_or_empty_file_never_wipes_its_table(site):
    files = {name: site.folder / f"{name}.csv" for name in ("missing", "empty", "header", "unmatched")}
    streams = {f"file://{path}": {"object": f"main.{name}"} for name, path in files.items()}
    streams[f"file://{site.folder}/unmatched*.csv"] = streams.pop(f"file://{files['unmatched']}")
    for path in files.values():
        path.write_text("id\n1\n")
    config = replication(streams, source="LOCAL")
    assert len(site.run(config).materialized) == 4

    files["missing"].unlink()
    files["unmatched"].unlink()
    files["empty"].write_text("")
    files["header"].write_text("id\n")
    outcome = site.run(config)
    assert (outcome.materialized, set(outcome.observed)) == ({}, {"main.header"})
    assert set(outcome.failed) == {"main.missing", "main.empty", "main.unmatched"}
    assert "empty.csv is empty, without even a header" in outcome.failed["main.empty"]
    assert [site.copied(f"select id from {name}") for name in files] == [[(1,)]] * 4


def test_a_table_that_ignore_existing_leaves_alone_is_not_materialized(site):
    config = replication({"main.books": {"target_options": {"ignore_existing": True}}})
    assert rows_written(site.run(config)) == {"main.books": 3}
    again = site.run(config)
    assert (again.success, again.materialized, set(again.observed)) == (True, {}, {"main.books"})


def test_files_are_expanded_and_written(site):
    for name, rows in (("east", "1\n2\n"), ("west", "3\n"), ("wrong", "4\n")):
        (site.folder / f"{name}.csv").write_text(f"id\n{rows}")
    streams = {f"file://{site.folder}/*.csv": None, f"file://{site.folder}/wrong.csv": {"disabled": True}}
    defaults = {
        "object": f"file://{site.folder}/out/{{stream_file_name}}.jsonl",
        "target_options": {"format": "jsonlines"},
    }
    outcome = site.run(replication(streams, "LOCAL", "LOCAL", defaults))
    assert list(rows_written(outcome).values()) == [3]
    assert {path.name for path in (site.folder / "out").iterdir()} == {"east.jsonl", "west.jsonl"}
    assert json.loads((site.folder / "out/west.jsonl").read_text()) == {"id": 3}


@pytest.mark.parametrize(
    ("streams", "mode", "selection"),
    [
        ("main.订单 main.客户", "full-refresh", None),
        ("main.订单 main.客户", "snapshot", ["main.客户"]),
        ("main.*", "full-refresh", None),
    ],
)
def test_streams_that_meet_in_one_object_by_accident_are_refused(site, streams, mode, selection):
    site.change("create table 订单 (id integer); create table 客户 (id integer)")
    outcome = site.run(replication(streams, defaults={"mode": mode}), selection=selection)
    error = next(iter(outcome.failed.values()))
    assert "订单" in error
    assert "客户" in error
    assert "would both write main._" in error
    assert site.copied_tables() == set()


@pytest.mark.parametrize(("target", "mode"), [("x_{stream_tabel}", "snapshot"), ("x_{table}", "full-refresh")])
def test_streams_that_meet_in_one_object_through_an_unknown_variable_are_refused(site, target, mode):
    outcome = site.run(replication("main.books main.loans", defaults={"object": f"main.{target}", "mode": mode}))
    assert f"would both write main.{target}" in outcome.failed["main.books"]
    assert site.copied_tables() == set()


def test_names_that_postgres_cuts_short_lose_no_table(site, postgres):
    long = "é" * 29 + "_name"  # 63 bytes
    config = replication({"main.books": {"object": f'raw."{long}"', "mode": "snapshot"}}, "PG")
    assert [site.run(config, postgres).success for _ in range(2)] == [True, True]
    assert postgres.sql(f'select count(*) from raw."{long}"') == [("6",)]

    config = replication("main.books main.loans", "PG", defaults={"object": f'raw."{long}_{{stream_table}}"'})
    assert "would both write" in site.run(config, postgres).failed["main.books"]


def test_a_table_named_like_slings_staging_table_survives(site):
    site.change("create table books_tmp (id integer); insert into books_tmp values (9)")
    assert site.run(replication("main.books_tmp main.books")).success
    assert site.copied("select (select count(*) from books), (select id from books_tmp)") == [(3, 9)]


def test_env_and_mode_apply_to_one_run_and_a_value_stays_a_value(site):
    site.change("insert into books values (4, 'Howard''s End')")
    own = {"mode": "snapshot", "where": "title = '{title}'"}
    defined = SlingReplication(replication({"main.books": own}, env={"title": "Emma"}))
    site.run(defined, replicate={"env": {"title": "Howard's End"}})
    site.run(defined, replicate={"env": {"title": "x' or 'a' = 'a"}})
    site.run(defined)
    assert site.copied("select id from books") == [(4,), (1,)]
    site.run(defined, replicate={"mode": "full-refresh"})
    assert site.copied("select id from books") == [(1,)]


def test_a_value_of_env_stays_text_wherever_sql_can_stand(site):
    who, query = "x' or '1'='1", site.folder / "query.sql"
    site.change("insert into books values (4, 'x'' or ''1''=''1')")
    query.write_text(rows := "select id from books where title = '{who}'")
    note = "create table if not exists notes (who text); insert into notes values ('{who}')"
    streams = {
        rows: {"object": "main.named"},
        "keyed": {"sql": f"{rows} -- {{who}}", "target_options": {"pre_sql": note, "post_sql": note}},
        "filed": {"sql": f"file://{query}"},
        "chained": {"sql": rows.replace("who", "alias")},
    }
    outcome = site.run(replication(streams, env={"alias": "{who}"}), replicate={"env": {"who": who}})
    assert outcome.failed == {}
    assert [site.copied(f"select id from {name}") for name in ("named", "keyed", "filed", "chained")] == [[(4,)]] * 4
    assert site.copied("select who from notes") == [(who,)] * 2

    for own in ({"where": "id = {who}"}, {"object": "main.{who}"}, {"source_options": {"range": "{who},9"}}):
        outcome = site.run(replication({"main.books": own}), replicate={"env": {"who": who}})
        assert "cannot safely stand in" in outcome.failed["main.books"]


def test_a_failed_stream_of_stream_assets_holds_back_exactly_its_own_dependents(site, executor):
    def after(name):
        return rs.Asset(name=f"after_{name}", deps=[rs.AssetDef.dep(f"main.{name}")])(lambda: rs.Materialization())

    steps = SlingReplication(replication("main.books main.absent main.loans")).stream_assets(resource_key="loader")
    assets = [*steps, after("books"), after("absent"), after("loans")]
    outcome = materialize(assets, {"loader": site.resource()}, executor=executor)
    assert set(outcome.materialized) == {"main.books", "main.loans", "after_books", "after_loans"}
    assert site.copied_tables() == {"books", "loans"}


@pytest.mark.parametrize(
    ("gate", "broken", "runs"),
    [
        ("bad_data", "absent", True),
        ("any_failure", "absent", False),
        ("bad_data", "loans", False),
        ("never", "loans", True),
    ],
)
def test_the_gate_closes_on_rows_that_failed_their_check(site, executor, gate, broken, runs):
    streams = {"main.books": None, f"main.{broken}": {"hooks": {"post": [{"type": "check", "check": "1 == 2"}]}}}
    if broken == "absent":
        streams["main.absent"] = None
    report = rs.Asset(name="report", deps=[rs.AssetDef.dep(f"main.{broken}")])(lambda: rs.Materialization())
    load = step(
        SlingReplication(replication(streams), lambda s: s.output_def(name=s.name.replace("main.books", "a"))),
        gate=gate,
    )
    outcome = materialize([load, report], {"sling": site.resource()}, executor=executor)
    assert ("report" in outcome.materialized) == runs


def test_half_a_file_is_bad_data(site, postgres):
    whole = {"sql": "select 1 as id", "object": f"file://{site.folder}/a.csv"}
    half = {**BREAKS_OFF, "object": f"file://{site.folder}/half.csv"}
    outcome = retried_with_a_report(site, postgres, {"a": whole, "half": half}, "LOCAL")
    assert (site.folder / "half.csv").read_text().count("\n") == 3000
    assert "bad data in half" in outcome.failed["half"]
    assert "report" not in outcome.materialized


def test_one_step_can_run_two_replications(site):
    first, second = SlingReplication(replication("main.books")), SlingReplication(replication("main.loans"))

    def both(context, sling):
        yield from sling.replicate(context, first)
        yield from sling.replicate(context, second)

    asset = rs.Asset.from_multi(both, output_defs=[*first.output_defs, *second.output_defs])
    assert rows_written(materialize([asset], {"sling": site.resource()}, selection=["main.loans"])) == {"main.loans": 2}


def test_an_unknown_connection_is_named(site):
    resource = SlingResource(connections=[SlingConnection(name="LIBRARY", type="sqlite", instance=site.library)])
    outcome = site.run(replication("main.books main.log_*"), resource=resource)
    assert outcome.materialized == {}
    assert "could not find connection COPY" in outcome.failed["main.books"]
