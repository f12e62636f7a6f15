"""`reuse=True` on real projects."""

import re
import shutil
from datetime import datetime

import pytest
import rivers as rs
from dbt_projects import APPEND, DUCKDB, ONE, TABLE, V2, generic, profiles, project_of, query, settings, with_tests
from dbt_reuse_shop import ORDERS, RAW, Shop
from dbt_runs import value

from rivers_dbt import DbtResource
from rivers_integration_kit import testing

slow = pytest.mark.slow
both_forms = pytest.mark.parametrize("form", ["steps", "one"])
COPY = TABLE + f"select id from {ORDERS}"
SAME = "reused: nothing changed since its last build"


def reads(model, config=TABLE):
    return f"{config} select id from {{{{ ref('{model}') }}}}"


def meta(**rivers):
    return f"{{{{ config(meta={{'rivers': {rivers}}}) }}}} "


@pytest.mark.parametrize("form", ["steps", pytest.param("one", marks=slow)])
def test_only_what_a_load_can_change_is_built_again(tmp_path, form):
    files = {
        "seeds/flour.csv": "id\n7\n",
        "models/orders.sql": COPY,
        "models/sales.sql": reads("orders"),
        "models/loaves.sql": reads("flour"),
        "models/properties.yml": with_tests(sales=["unique"], loaves=["not_null"]),
    }
    shop = Shop(tmp_path, files, form)
    assert shop.built() == {"flour", "orders", "sales", "loaves"}
    versions = {name: shop.version(name) for name in ("flour", "loaves")}

    shop.load(2)
    assert shop.built() == {"orders", "sales"}
    assert shop.why["orders"] == "built: raw.orders has new rows"
    assert shop.why["loaves"] == shop.why["flour"] == SAME
    assert shop.query("from sales order by id") == [(1,), (2,)]
    assert set(shop.outcome.observed) == {"flour", "loaves"}
    assert value(shop.outcome.observed["loaves"], "dbt/time_saved") > 0
    assert {name: shop.version(name) for name in versions} == versions
    assert re.search(r"Reused 2 of 4 models in this run( so far)?, which saved about [\d.]+ s", shop.outcome.log)
    assert form == "one" or set(shop.outcome.staleness.values()) == {"UpToDate"}


@slow
@both_forms
def test_each_kind_of_change_builds_exactly_what_it_concerns(tmp_path, form):
    files = {
        "seeds/flour.csv": "id\n7\n",
        "macros/bake.sql": "{% macro bake() %}1{% endmacro %}",
        "models/by_macro.sql": TABLE + "select {{ bake() }} as id",
        "models/by_var.sql": TABLE + "select {{ var('heat', 1) }} as id",
        "models/by_seed.sql": reads("flour"),
        "models/part.sql": "{{ config(materialized='ephemeral') }} select {{ env_var('PART', '1') }} as id",
        "models/by_part.sql": reads("part"),
        **{f"models/{name}.sql": ONE for name in ("dropped", "tested", "set_up", "quiet")},
    }
    shop = Shop(tmp_path, files, form)
    shop.run()
    properties = with_tests(tested=["unique"])
    properties["models"].append({"name": "set_up", "config": {"alias": "moved"}})
    shop.edit(
        {
            "macros/bake.sql": "{% macro bake() %}2{% endmacro %}",
            "seeds/flour.csv": "id\n8\n",
            "models/p.yml": properties,
        }
    )
    shop.query("drop table dropped")
    why = shop.run(resource={"vars": {"heat": 3}, "env": {"PART": "4"}})
    assert why.pop("by_seed").startswith("built: flour ")
    assert why == {
        "flour": "built: its file or settings have changed",
        "by_macro": "built: its code has changed",
        "by_var": "built: its SQL has changed",
        "by_part": "built: its SQL has changed",
        "dropped": "built: its table is not in the warehouse",
        "tested": "built: its tests have changed",
        "set_up": "built: its code has changed",
        "quiet": SAME,
    }
    assert shop.query("from by_macro, by_var, by_part, by_seed, dropped, moved") == [(2, 3, 4, 8, 1, 1)]


@slow
def test_what_could_change_by_itself_is_always_built_unless_its_meta_says_otherwise(tmp_path):
    snapshot = "{% snapshot history %}{{ config(unique_key='id', strategy='check', check_cols='all') }} select 1 as id"
    sources = {"version": 2, "sources": [{**RAW, "tables": [{"name": "orders"}, {"name": "weather"}]}]}
    files = {
        "models/sources.yml": sources,
        "models/clock.sql": "select now() as id",
        "models/on_clock.sql": reads("clock"),
        "models/stranger.sql": TABLE + "select id from raw.weather",
        "models/unloaded.sql": TABLE + "select id from {{ source('raw', 'weather') }}",
        "models/shimmed.sql": TABLE + "select initcap('rye') as id",
        "models/hooked.sql": "{{ config(post_hook='select 1') }}" + ONE,
        "models/asks.sql": "{% do run_query('insert into raw.weather values (1)') %}" + ONE,
        "models/refuses.sql": meta(reuse=False) + ONE,
        "models/vouched.sql": meta(reuse="true") + TABLE + "select now() as id",
        "snapshots/history.sql": snapshot + "{% endsnapshot %}",
    }
    shop = Shop(tmp_path, files)
    shop.query("create table raw.weather (id int); create macro initcap(a) as (select max(id) from raw.weather)")
    shop.run()
    [(asked,)] = shop.query("select count(*) from raw.weather")
    why = shop.run()
    assert why.pop("unloaded").startswith("built: raw.weather has no data version: it has no loader")
    assert why == {
        "clock": "built: its SQL uses now(), which changes by itself",
        "on_clock": "built: clock has changed",
        "stranger": "built: its SQL reads raw.weather, which is none of its refs and sources",
        "shimmed": "built: its SQL calls initcap(), which may read anything",
        "hooked": "built: it has a hook or a SQL header",
        "asks": "built: its Jinja runs SQL of its own",
        "refuses": "built: its meta.rivers.reuse is false",
        "history": "built: it is a snapshot",
        "vouched": SAME,
    }
    assert shop.query("select count(*) from raw.weather") == [(2 * asked,)]
    assert "the view clock may change by itself" in shop.run(selection=["on_clock"])["on_clock"]


@slow
def test_a_function_of_the_users_counts_in_a_view_that_is_not_selected_and_in_a_test(tmp_path):
    files = {
        "models/shimmed.sql": "select initcap('rye') as id",
        "models/copied.sql": reads("shimmed"),
        "models/quiet.sql": ONE,
        "tests/mild.sql": "select * from {{ ref('quiet') }} where initcap('rye') > 1",
    }
    shop = Shop(tmp_path, files)
    shop.query("create table raw.heat as select 1 as id; create macro initcap(a) as (select max(id) from raw.heat)")
    shop.run()
    shop.query("update raw.heat set id = 2")
    why = shop.run(selection=["copied", "quiet"], fails=True)
    assert why == {"copied": "built: the view shimmed calls initcap(), which may read anything"}
    assert shop.query("from copied") == [(2,)]
    assert "mild" in shop.outcome.failed["quiet"]


@slow
@pytest.mark.v1
def test_what_shapes_a_table_outside_its_sql_counts(tmp_path):
    create = """{% macro duckdb__create_table_as(temporary, relation, code, language) %}{% do kwargs.clear() %}
        create table {{ relation }} as select *, 1 as heat from ({{ code }});
    {% endmacro %}"""
    files = {
        "dbt_project.yml": settings(
            dispatch=[{"macro_namespace": "dbt", "search_order": ["oven", "dbt"]}],
            **{"on-run-start": 'set global default_order = \'{{ var("order", "asc") }}\''},
        ),
        "dbt_packages/oven/dbt_project.yml": {"name": "oven"},
        "dbt_packages/oven/macros/create.sql": create,
        "models/first.sql": TABLE + "select range as id from range(3) order by id limit 1",
    }
    shop = Shop(tmp_path, files)
    assert [shop.built(), shop.built()] == [{"first"}, set()]
    shop.edit({"dbt_packages/oven/macros/create.sql": create.replace("1 as heat", "2 as heat")})
    assert (shop.built(), shop.query("from first")) == ({"first"}, [(0, 2)])
    assert (shop.built(resource={"vars": {"order": "desc"}}), shop.query("from first")) == ({"first"}, [(2, 2)])


@slow
def test_a_model_that_appends_only_under_a_runs_vars_is_not_reused(tmp_path):
    merges = "{{ config(unique_key='id', incremental_strategy=var('strategy', 'delete+insert')) }}"
    shop = Shop(tmp_path, {"models/log.sql": merges + APPEND + "select 1 as id"})
    for _ in range(2):
        shop.run(resource={"vars": {"strategy": "append"}})
    assert shop.query("select count(*) from log") == [(2,)]


@slow
def test_any_other_write_or_a_failure_ends_the_reuse(tmp_path):
    files = {
        "profiles.yml": profiles(other={**DUCKDB, "path": "other/wh.duckdb"}),
        "models/oven.sql": TABLE + "select {{ var('heat', 1) }} as id",
        "models/orders.sql": COPY,
    }
    shop = Shop(tmp_path, files)
    shop.run()
    shop.run(resource={"reuse": False, "vars": {"heat": 2}}, selection=["oven"])
    assert (shop.built(), shop.query("from oven")) == ({"oven"}, [(1,)])
    shop.run(action="full_refresh", selection=["orders"])
    assert shop.built(config={"assets": {"oven": {"config": {"full_refresh": True}}}}) == {"oven", "orders"}
    assert shop.run(config={"resources": {"dbt": {"reuse": False}}}) == {}
    assert set(shop.outcome.materialized) == {"raw_orders", "oven", "orders"}
    shop.run()

    shop.load(2)
    shop.loader_fails = True
    shop.run(fails=True, selection=["raw_orders"])
    assert "raw.orders has no data version that is sure" in shop.run(selection=["orders"])["orders"]
    assert shop.query("select count(*) from orders") == [(2,)]

    (tmp_path / "other").mkdir()
    shutil.copy(tmp_path / "wh.duckdb", tmp_path / "other")
    query(shop.project, "update oven set id = 9", "other/wh.duckdb")
    assert shop.built(resource={"target": "other"}, selection=["oven"]) == {"oven"}
    assert query(shop.project, "from oven", "other/wh.duckdb") == [(1,)]


@slow
def test_an_edited_fixture_of_a_unit_test_is_a_changed_test(tmp_path):
    unit = {"name": "bakes", "model": "rye", "given": [], "expect": {"format": "csv", "fixture": "baked"}}
    files = {"models/rye.sql": ONE, "models/p.yml": {"unit_tests": [unit]}, "tests/fixtures/baked.csv": "id\n1\n"}
    shop = Shop(tmp_path, files)
    assert [shop.built(), shop.built()] == [{"rye"}, set()]
    shop.edit({"tests/fixtures/baked.csv": "id\n2\n"})
    shop.run(fails=True)
    assert "bakes" in shop.outcome.failed["rye"]


@slow
def test_a_table_that_another_model_has_written_is_built_again(tmp_path):
    files = {
        f"models/{name}.sql": f"{{{{ config(alias=var('{name}', '{name}')) }}}} {TABLE} select '{name}' as id"
        for name in ("rye", "spelt")
    }
    shop = Shop(tmp_path, files)
    shop.run()
    shop.run(selection=["spelt"], resource={"reuse": False, "vars": {"rye": "old", "spelt": "rye"}})
    assert (shop.built(selection=["rye"]), shop.query("from rye")) == ({"rye"}, [("rye",)])


@slow
@both_forms
def test_a_view_is_kept_and_tested_when_its_data_changes_and_created_again_when_its_columns_do(tmp_path, form):
    files = {
        "models/orders.sql": f"select * from {ORDERS}",
        "models/sales.sql": reads("orders"),
        "models/properties.yml": with_tests(orders=["unique"]),
    }
    shop = Shop(tmp_path, files, form)
    shop.run()
    shop.query("comment on view orders is 'the first'")
    shop.load(2)
    assert shop.run() == {
        "orders": "reused: the view was kept, and shows new data, since raw.orders has new rows",
        "sales": "built: raw.orders has new rows",
    }
    assert value(shop.outcome.materialized["orders"], "dbt/tests") == {"unique_orders_id": "pass"}
    assert value(shop.outcome.materialized["orders"], "reason").startswith("nothing was written")
    assert "reason" not in shop.outcome.materialized["sales"]
    assert shop.query("select comment from duckdb_views() where view_name = 'orders'") == [("the first",)]
    assert form == "one" or set(shop.outcome.staleness.values()) == {"UpToDate"}
    assert shop.built() == set()

    shop.load(2)
    shop.run(fails=True)
    assert "unique_orders_id" in shop.outcome.failed["orders"]
    assert shop.query("select count(*) from sales") == [(2,)]


@slow
@pytest.mark.v1  # v2 reports no row counts on DuckDB
def test_an_incremental_model_is_reused_once_a_build_has_changed_no_row(tmp_path):
    newer = "{% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %} order by id limit 1"
    files = {
        "models/by_ones.sql": APPEND + f"select id from {ORDERS} {newer}",
        "models/doubling.sql": APPEND + "select 1 as id",
        "models/sales.sql": reads("by_ones"),
    }
    shop = Shop(tmp_path, files)
    shop.load(2)
    assert [shop.built() - {"doubling"} for _ in range(4)] == [{"by_ones", "sales"}] * 2 + [{"by_ones"}, set()]
    assert shop.query("select (select count(*) from sales), count(*) from doubling") == [(2, 4)]


@slow
@both_forms
def test_a_test_runs_again_when_only_its_other_table_has_changed_or_it_reads_the_clock(tmp_path, form):
    related = generic("relationships", to="ref('orders')", field="id")
    files = {
        "models/regulars.sql": ONE,
        "models/orders.sql": COPY,
        "models/dated.sql": ONE,
        "tests/recent.sql": "select * from {{ ref('dated') }} where now() < '2000-01-01'",
        "tests/apart.sql": "select 1 as id where {{ var('loose', 'false') }}",
        "models/properties.yml": with_tests(regulars=[related]),
    }
    shop = Shop(tmp_path, files, form)
    shop.run()
    assert shop.built() == set()
    assert shop.why["regulars"] == SAME
    assert shop.why["dated"] == "reused: only its tests ran, since one of them can fail by itself"
    assert value(shop.outcome.observed["dated"], "dbt/tests") == {"recent": "pass"}
    shop.statements.append("delete from raw.orders")
    shop.run(fails=True)
    assert "relationships_regulars" in shop.outcome.failed["regulars"]
    if form == "one":
        shop.load(1)
        shop.run()
        shop.run(fails=True, resource={"vars": {"loose": "true"}})
        assert "FAIL 1 apart" in shop.outcome.log


@slow
@pytest.mark.parametrize("strategy", ["by key", pytest.param("microbatch", marks=pytest.mark.v1)])
def test_partitions_are_judged_one_by_one_and_a_new_table_has_lost_the_others(tmp_path, strategy):
    if strategy == "microbatch":
        daily = (
            "{{ config(incremental_strategy='microbatch', event_time='day', begin='2024-03-01', batch_size='day') }}"
        )
    else:
        daily = "{{ config(unique_key='day') }}"
    daily += APPEND + "select timestamp '{{ env_var('RIVERS_PARTITION_START') }}' as day"
    shop = Shop(
        tmp_path, {"models/daily.sql": daily}, partitions_def=rs.PartitionsDefinition.daily(datetime(2024, 3, 1))
    )

    def is_built(day):
        return bool(shop.built(partition=f"2024-03-0{day}", selection=["daily"]))

    assert [is_built(day) for day in (1, 2, 1)] == [True, True, False]
    shop.query("drop table daily")
    assert [is_built(day) for day in (2, 1)] == [True, True]
    assert shop.query("select count(*) from daily") == [(2,)]


@slow
def test_a_source_without_a_loader_is_judged_by_a_freshness_check(tmp_path):
    limits = {"loaded_at_field": "seen", "freshness": {"warn_after": {"count": 1, "period": "day"}, "filter": "false"}}
    table = {"name": "weather", **({"config": limits} if V2 else limits)}
    files = {
        "models/sources.yml": {"version": 2, "sources": [{**RAW, "tables": [table]}]},
        "models/sunny.sql": TABLE + "select * from {{ source('raw', 'weather') }}",
    }
    shop = Shop(tmp_path, files)
    shop.query("create table raw.weather as select timestamp '2024-03-02' as seen")
    assert [shop.built(), shop.built()] == [{"sunny"}, set()]
    shop.query("insert into raw.weather values ('2024-03-01')")  # a late row
    assert shop.run() == {"sunny": "built: raw.weather has new rows"}
    shop.query("alter table raw.weather rename to old; create view raw.weather as from raw.old")
    assert shop.run() == {"sunny": "built: raw.weather is a view in the warehouse"}


@slow
def test_a_body_of_several_commands_reuses_in_each(tmp_path, executor):
    files = {"seeds/flour.csv": "id\n7\n", "models/loaves.sql": reads("flour")}
    project, storage = project_of(tmp_path, files), rs.testing.memory_storage()

    @project.assets()
    def models(context, dbt: DbtResource):
        yield from dbt.cli(["seed"], context)
        yield from dbt.cli(["run"], context)

    resources = {"dbt": DbtResource(project, reuse=True)}
    first, second = (testing.materialize([models], resources, storage=storage, executor=executor) for _ in range(2))
    assert set(first.materialized) == set(second.observed) == {"flour", "loaves"}
    assert value(second.observed["flour"], "dbt/reuse") == value(second.observed["loaves"], "dbt/reuse") == SAME


@slow
@pytest.mark.snippets("docs/dbt-reuse.md")
def test_the_manual_runs_and_its_condition_starts_a_model_only_for_new_data(tmp_path, monkeypatch, snippets):
    files = {"models/orders.sql": COPY, "models/sales.sql": reads("orders")}
    shop = Shop(tmp_path / "bakery", files | {"models/loaves.sql": TABLE + "select now() as built_at"})
    snippets("yaml")[0].save(tmp_path / "bakery/models/loaves.yml")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual", "loaders": [shop.loader]}
    for block in snippets("python"):
        block.execute(names)
    assert any(event.event_type == "Observation" for event in names["repo"].storage.get_events_for_asset("loaves"))
    events = names["repo"].storage.get_events_for_asset("sales")[::-1]
    results = [event.event_type for event in events if event.data_version]
    assert results == ["Materialization", "Observation", "Materialization"]

    @rs.Asset
    def pulse():
        return rs.Materialization()

    # It starts after every load, and so shows that the daemon has seen one.
    @rs.Asset(deps=[rs.AssetDef.dep("pulse")], automation_condition=names["on_new_data"])
    def witness():
        return rs.Materialization()

    def count(name, kind="StepSuccess"):
        return sum(event.event_type == kind for event in shop.storage.get_events_for_asset(name))

    def load():
        seen = count("witness")
        repo.materialize(["raw_orders", "pulse"])
        testing.wait_until(lambda: count("witness") > seen)

    assets = [shop.loader, pulse, witness, *names["automated"]]
    with rs.CodeRepository(assets, resources=names["resources"], default_executor=rs.Executor.in_process()) as repo:
        repo.resolve(shop.storage)
        repo.materialize(["raw_orders", "pulse", "orders", "sales", "loaves"])
        daemon = rs._core.AutomationDaemon(repo=repo, storage=shop.storage, condition_eval_interval="200ms")
        daemon.start()
        try:
            testing.wait_until(lambda: count("witness"))
            load()
            load()
            assert (count("orders", "StepStart"), count("sales", "StepStart")) == (1, 1)
            shop.load(2)
            load()
            testing.wait_until(lambda: count("sales") == 2)
        finally:
            daemon.stop()
    assert (count("orders", "StepStart"), shop.query("select count(*) from sales")) == (2, [(2,)])
