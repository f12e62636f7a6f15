"""What reuse makes of SQL and of its notes, without dbt."""

import pytest

from rivers_dbt.plan.args import Args
from rivers_dbt.plan.reuse import Build, Note, Reading, is_full_refresh, why_off
from rivers_dbt.plan.steady_sql import read_sql

ORDERS = '"wh"."raw"."orders"'


def doubt(sql, dialect="postgres"):
    relation = ORDERS.replace('"', "`") if dialect in ("bigquery", "spark") else ORDERS
    return read_sql(sql.replace("ORDERS", relation), dialect, [relation]).doubt


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        ("postgres", "select count(*), row_number() over (), md5(name), age(a, b), array[]::int[] from ORDERS;"),
        ("postgres", "with a as (select * from ORDERS), B as (select * from a) select * from b union select * from A"),
        ("postgres", "with recursive n as (select 1 as i union all select i + 1 from n) select * from n"),
        ("postgres", "select * from wh.raw.orders, generate_series(1, 3) as n, unnest(tags) as tag"),
        ("postgres", "select o.user, \"current_date\", 'known' from ORDERS as o -- now()"),
        ("postgres", "select case when due then 'Today' else 'Later' end as label from ORDERS"),
        ("postgres", "select interval '1 day', date_trunc('day', at), at::date, extract(year from at) from ORDERS"),
        ("duckdb", "from ORDERS select * exclude (id), list_value(1), {'a': 1}, [x for x in tags], version"),
        ("duckdb", "\ufeff\r\nselect * from ORDERS\r\n"),
        ("duckdb", "select * from range(10), (values (1), (2)) as t(i)"),
        ("snowflake", "select f.value:id::int, iff(a, 1, 2) from ORDERS, lateral flatten(input => tags) as f"),
        ("bigquery", "select safe_cast(a as int64), struct(1 as b) from ORDERS as o, unnest(o.tags) as tag"),
    ],
)
def test_sql_that_reads_only_its_refs_is_steady(dialect, sql):
    assert doubt(sql, dialect) == ""


@pytest.mark.parametrize(
    ("dialect", "expression"),
    [
        *(
            (dialect, expression)
            for dialect in ("postgres", "duckdb", "snowflake", "bigquery", "redshift", "spark", "trino")
            for expression in ("now()", "current_date", "current_timestamp", "random()", "uuid()", "my_udf(id)")
        ),
        *(
            ("postgres", expression)
            for expression in (
                *("clock_timestamp()", "gen_random_uuid()", "nextval('ids')", "localtimestamp", "current_user", "user"),
                *("'now'::timestamp", "at > 'Yesterday'", "'today 10:00'::timestamp", "age(at)", "util.lower(name)"),
                *("current_setting('app.tenant')", "case when a then 'now' else at end as b", "current_timestamp(3)"),
                *("'now()'::timestamp", "'10:00 today'::timestamp", "$$now$$::date", "E'now'::date", "U&'now'::date"),
            )
        ),
        *(("duckdb", each) for each in ("today()", "getenv('HOME')", "getvariable('a')", "uuidv7()", "id.my_macro()")),
        *(("snowflake", each) for each in ("sysdate()", "ids.nextval", "$cutoff", "uniform(1, 9, 3)", "seq4()")),
        *(("bigquery", each) for each in ("current_datetime('UTC')", "generate_uuid()", "@cutoff", "session_user()")),
        *(("redshift", each) for each in ("sysdate", "getdate()", "current_aws_account")),
        *(("spark", each) for each in ("cast(r'today' as date)", "secret('mill', 'key')")),
        *(("spark", each) for each in ("unix_timestamp()", "rand(1)", "input_file_name()", "shuffle(tags)")),
    ],
)
def test_a_value_that_can_change_by_itself_is_a_doubt(dialect, expression):
    assert doubt(f"select {expression} from ORDERS", dialect).startswith(("uses ", "calls ", "has "))


@pytest.mark.parametrize(
    ("dialect", "sql"),
    [
        ("postgres", "select * from ORDERS where id in (select id from raw.refunds)"),
        ("postgres", 'select * from wh.raw."Orders"'),
        ("postgres", "with refunds as (select * from refunds) select * from refunds"),
        ("postgres", "with a as (select * from b), b as (select 1) select * from a"),
        ("postgres", "select * from (with a as (select 1) select * from a) as b, a"),
        ("postgres", "with gone as (delete from ORDERS returning *) select * from gone"),
        ("postgres", "select * from util.generate_series(1, 2)"),
        ("postgres", "select * from ORDERS tablesample system (1)"),
        ("postgres", "select 1; select now()"),
        ("postgres", "table refunds"),
        ("postgres", "select * from ORDERS union all table refunds"),
        ("postgres", "select from where ("),
        ("postgres", ""),
        ("duckdb", "select * from 'orders.csv'"),
        ("duckdb", "select * from read_csv('orders.csv')"),
        ("duckdb", "select * from read_parquet('orders.parquet')"),
        ("duckdb", "select * from query_table('refunds')"),
        ("duckdb", "select * from ORDERS using sample 5"),
        ("snowflake", "select * from ORDERS at(offset => -60)"),
        ("snowflake", "select * from identifier('refunds')"),
        ("snowflake", "select * from table('refunds')"),
        ("snowflake", "select $1 from @landing"),
        ("bigquery", "select * from `wh.raw.orders_*`"),
        ("bigquery", "select * from external_query('c', 'select 1')"),
        ("clickhouse", "select 1 where 1 in raw.refunds"),
        ("clickhouse", "select 1 where 1 global in (refunds)"),
        (None, "select 1"),
    ],
)
def test_any_other_table_and_any_sql_that_cannot_be_read_is_a_doubt(dialect, sql, caplog):
    assert doubt(sql, dialect)
    assert not caplog.records


def test_a_model_that_reads_itself_is_told_apart_and_no_argument_is_quoted():
    assert read_sql("select max(id) from wh.shop.sales", "postgres", [], '"wh"."shop"."sales"') == Reading("", True)
    assert doubt("select unlock('open sesame')") == "calls unlock(), which may read anything"
    assert "sesame" not in doubt("from 'https://127.0.0.1/a.csv?token=Sesame'", "duckdb").lower()
    assert "sesame" not in doubt("with a as (update ORDERS set pin = 'Sesame' returning *) select 1").lower()


@pytest.mark.parametrize(
    ("words", "env"),
    [
        ("-s loaves", {}),
        ("--exclude loaves", {}),
        ("--defer", {}),
        ("", {"DBT_DEFER": "1"}),
        ("-f", {}),
        ("", {"DBT_FULL_REFRESH": "true"}),
    ],
)
def test_a_selection_another_state_or_a_full_refresh_reuses_nothing(words, env):
    args = Args.parse(["build", *words.split()], env)
    assert why_off(args) or is_full_refresh(args)


def test_a_note_in_format_1_opens_and_one_in_a_later_format_only_costs_a_build():
    build = {"settings": "s", "sql": "q", "tests": "t", "test_sql": "u", "test_inputs": {}, "seconds": 1.5}
    stored = {"format": 1, "version": "v", "code": "c", "parents": ["a"], "inputs": {"a": "1"}, "doubt": ""}
    stored["builds"] = {"": build}
    note = Note("v", "c", ["a"], {"a": "1"}, "", {"": Build("s", "q", "t", "u", {}, 1.5)})
    assert (Note.from_json(stored), note.as_json()) == (note, stored)
    assert Note.from_json({"format": 2}) is None
