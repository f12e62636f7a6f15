"""Column lineage from SQL text alone. No dbt runs here."""

import json

import duckdb
import pytest

from rivers_dbt.lineage import formats, relations, tracing
from rivers_dbt.lineage.cache import Cache
from rivers_dbt.lineage.linking import Table, link

pytestmark = pytest.mark.v1  # once is enough

COLUMNS = {"a": ["id", "x", "y"], "b": ["id", "z"]}
TABLES = {f"s.{name}": relations.table(name, columns) for name, columns in COLUMNS.items()}
TABLES["s.o"] = relations.table("o", None)


def text(origins):
    return " ".join(sorted({f"{table}.{column}".lower() if table else "?" for table, column in origins}))


def traced(sql, dialect="duckdb"):
    """As `name=origins, ... | conditions`. A doubt is `?`, and columns of unknown names are `*`."""
    output, conditions, _ = tracing.trace(sql, dialect, TABLES)
    fields = [f"{name.lower()}={text(origins)}" for name, origins in output.fields]
    fields += [f"*={text(rest.origins)}" for rest in output.rests if rest.is_open]
    return ", ".join(fields) + (f" | {text(conditions)}" if conditions else "")


ON_DUCKDB = {
    "select * from s.a": "id=a.id, x=a.x, y=a.y",
    "select X + y as Total, 1 as one, count(*) over () as n from S.A -- s.b": "total=a.x a.y, one=, n=",
    "with c as (select * from s.a), d (p, q) as (select x, y from c) select q, p from d;": "q=a.y, p=a.x",
    "with a as (select z as x from s.b) select a.x, t.x as w from a, s.a as t": "x=b.z, w=a.x",
    "with c as (select x from s.a) select * from (with c as (select x + 1 as w from c) from c)": "w=a.x",
    "select s.a.x, z from s.a left join s.b on a.id = b.id where y > 12": "x=a.x, z=b.z | a.id a.y b.id",
    "select * from s.a left join s.b using (id)": "id=a.id, x=a.x, y=a.y, z=b.z | a.id b.id",
    "select * from (select x, id from s.a) right join s.b using (id)": "x=a.x, id=b.id, z=b.z | a.id b.id",
    "select id from s.a natural full join s.b": "id=a.id b.id | a.id b.id",
    "select z, x from (s.a join s.b on a.id = b.id)": "z=b.z, x=a.x | a.id b.id",
    "select * from s.a semi join s.b on a.id = b.id": "id=a.id, x=a.x, y=a.y | a.id b.id",
    "select x, y from s.a union all select z, id from s.b union (select 1, 2)": "x=a.x b.z, y=a.y b.id",
    "select x, id from s.a union all by name select id, z from s.b": "x=a.x, id=a.id b.id, z=b.z",
    "select id from s.a except select z from s.b": "id=a.id | b.z",
    "select * exclude (id) replace (y + 1 as x) rename (y as w) from s.a": "x=a.y, w=a.y",
    "select * exclude (b.id) from s.a, s.b": "id=a.id, x=a.x, y=a.y, z=b.z",
    "select b.*, x from s.a, s.b": "id=b.id, z=b.z, x=a.x",
    "select x + 1 as w, w * y as v from s.a": "w=a.x, v=a.x a.y",
    "select y as x, x as w from s.a order by x": "x=a.y, w=a.x | a.y",
    "select x, sum(y) as n from s.a group by 1 having n > 0": "x=a.x, n=a.y | a.x a.y",
    "select x, sum(y) filter (where id > 1) as n from s.a group by all": "x=a.x, n=a.id a.y | a.x",
    "select sum(x) over w as n from s.a window w as (order by y)": "n=a.x a.y",
    "select x from s.a qualify row_number() over (order by y) = 1": "x=a.x | a.y",
    "select distinct on (y) x from s.a": "x=a.x | a.y",
    "select (select max(z) from s.b where b.id = a.id) as m from s.a": "m=b.z | a.id b.id",
    "select x from s.a where exists (select * from s.b where z > y)": "x=a.x | a.y b.z",
    "select x from s.a where id in (select id from s.b)": "x=a.x | a.id b.id",
    "select w from s.a, lateral (select x + z as w from s.b)": "w=a.x b.z",
    "select u from s.a, unnest([x, y]) as t (u)": "u=a.x a.y",
    "select n, v from range(3) as r (n), (values (1), (2)) as t (v)": "n=, v=",
    "select to_json(b) as j from s.b": "j=b.id b.z",
    "select p.f from (select {'f': x} as p from s.a)": "f=a.x",
    "select list_transform([x], lambda e: e + y) as l, [e + id for e in [x]] as m from s.a": "l=a.x a.y, m=a.id a.x",
    "select * from s.a unpivot (v for k in (x, y))": "id=a.id, k=a.x a.y, v=a.x a.y",
    "select * from s.a pivot (sum(y) for x in (11, 12))": "id=a.id, 11=a.x a.y, 12=a.x a.y",
    (
        "with recursive r (n, p, q, t) as (select 0, id, x, y from s.a union all select n + 1, q, t, t from r "
        "where n < 3) select p from r"
    ): "p=a.id a.x a.y",
}


@pytest.mark.parametrize("sql", ON_DUCKDB)
def test_a_query_is_traced(sql):
    assert traced(sql) == ON_DUCKDB[sql]


def test_duckdb_gives_the_same_columns_and_none_that_depends_on_more_than_was_traced():
    connection = duckdb.connect()
    connection.execute("create schema s")

    def results(changed=None):
        for table, columns in COLUMNS.items():
            first = {"id": 1, "x": 11, "y": 12, "z": 13}
            values = [f"range * {7 if (table, each) == changed else 1} + {first[each]} as {each}" for each in columns]
            connection.execute(f"create or replace table s.{table} as select {', '.join(values)} from range(3)")
        for sql in ON_DUCKDB:
            answer = connection.sql(sql)
            yield answer.columns, [sorted(map(str, column)) for column in zip(*answer.fetchall(), strict=True)]

    before, traces = list(results()), [tracing.trace(sql, "duckdb", TABLES) for sql in ON_DUCKDB]
    for (names, _), (output, *_) in zip(before, traces, strict=True):
        assert [name.lower() for name in names] == [field.name for field in output.fields]
    for changed in [(table, column) for table, columns in COLUMNS.items() for column in columns]:
        for sql, (_, old), (_, new), trace in zip(ON_DUCKDB, before, results(changed), traces, strict=True):
            if changed not in trace.conditions:
                for field, was, now in zip(trace.output.fields, old, new, strict=False):
                    assert was == now or changed in field.origins, sql


@pytest.mark.parametrize(
    ("dialect", "sql", "expected"),
    [
        ("snowflake", "select f.value:k::int as v from s.a, lateral flatten(input => x) f", "v=a.x"),
        ("snowflake", "select value from s.a, table(flatten(a.y))", "value=a.y"),
        ("snowflake", "select dateadd(day, 1, x) as d, my_udf(month, y) as m from s.a", "d=a.x, m=a.y"),
        ("snowflake", "select object_construct(*) as j from s.b", "j=b.id b.z"),
        ("snowflake", "select q from s.a pivot (sum(y) for x in ('k', 'l')) as p (i, q, r)", "q=a.x a.y"),
        ("snowflake", "select * from s.a pivot (sum(y) for x in (any))", "id=a.id, *=a.x a.y"),
        ("bigquery", "select e.f, g, n from `s.a`, unnest(x) as e with offset n", "f=a.x, g=a.x, n=a.x"),
        ("bigquery", "select * except (y), _partitiontime as t from s.a", "id=a.id, x=a.x, t="),
        ("bigquery", "select x.* from s.a", "*=a.x"),
        ("bigquery", "select array(select e + id from unnest(x) e) as l from s.a", "l=a.id a.x"),
        ("spark", "select c from s.a lateral view explode(x) t as c", "c=a.x"),
        ("postgres", "select e.value, x::text from s.a, jsonb_each(y) e", "value=a.y, x=a.x"),
        ("postgres", "select g from s.a, generate_series(1, x) g", "g=a.x"),
        ("postgres", 'select "N", n from (select x as "N", y as n from s.a) t', "n=a.x, n=a.y"),
        ("redshift", "select e.f from s.a as t, t.x as e", "f=a.x"),
        ("tsql", "select top 1 w = [x] from [s].[a] order by y", "w=a.x | a.y"),
        ("clickhouse", "select id + 1 as y, y as w, e from s.a array join x as e", "y=a.id, w=a.id, e=a.x"),
        (None, "\ufeffselect x -- y\r\nfrom s.a", "x=a.x"),
    ],
)
def test_other_dialects_are_traced(dialect, sql, expected):
    assert traced(sql, dialect) == expected


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select gone from s.a, s.b", "gone=?"),
        ("select x, w from s.a, other.t", "x=a.x, w=?"),
        ("select * from read_csv('f.csv', header = true)", "*=?"),
        ("select columns('x|y') from s.a", "*=?"),
        ("select x from s.a union all select * from s.o", "x=? a.x"),
        ("select f from (select *, unnest(x) from s.a)", "f=?"),
        ("select w from s.a as other, other.x as t (w)", "w=?"),
        ("select p from s.o as t (p)", "p=?"),
        ("select x + 1 as w, w as v from s.o", "w=o.x, v=? o.x"),
        ("with c as (select * exclude (gone) from s.a) select gone from c", "gone=?"),
        ("with c as (pivot s.a on x using sum(y)) select id from c", "id=?"),
    ],
)
def test_what_the_sql_does_not_settle_is_not_guessed(sql, expected):
    assert traced(sql) == expected


def test_a_thousand_unions_are_traced():
    assert traced(" union all ".join(["select x from s.a"] * 1000 + ["select z from s.b"])) == "x=a.x b.z"


def model(name, sql, *reads, columns=None):
    return Table(name, f"s.{name}", columns, reads=reads, sql=sql)


def source(*columns, name="sales", **fields):
    return Table(f"till.{name}", f"raw.{name}", columns or None, **fields)


def lineage_of(*tables):
    return link(tables, lambda sql, inputs: tracing.trace(sql, "duckdb", inputs))


def names(columns):
    return [str(column) for column in columns]


@pytest.fixture
def renamed():
    """`amount` has become `cents` in the source, and the view `stg` has followed."""
    return lineage_of(
        source("id", "cents"),
        model("stg", "select * from raw.sales", "till.sales", columns=["id", "cents"]),
        model("wide", "select * from s.stg", "stg"),
        model("narrow", "select * exclude (amount) from s.stg", "stg"),
        model("total", "select sum(amount) as revenue from s.stg", "stg"),
        model("large", "select id from s.stg where amount > 9", "stg"),
        model("report", "select revenue / 100 as euros from s.total", "total"),
    )


def test_a_column_that_was_renamed_away_is_traced_by_its_old_name(renamed):
    assert names(renamed.downstream("till.sales.amount")) == [
        "stg.amount",
        "total.revenue",
        "wide.amount",
        "report.euros",
    ]
    assert names(renamed.upstream("REPORT.euros")) == ["total.revenue", "stg.amount", "till.sales.amount"]
    assert names(renamed.upstream("report", depth=1)) == ["total.revenue"]
    assert renamed.filtered_by("till.sales.amount") == ["large"]
    assert set(names(renamed.missing)) == {"till.sales.amount", "stg.amount", "wide.amount"}
    assert renamed.unknown == {}


def test_a_table_that_still_has_the_old_name_settles_where_a_join_takes_it_from():
    lineage = lineage_of(
        source("id", "cents"),
        source("id", name="shops"),
        model("stg", "select * from raw.sales", "till.sales", columns=["id", "amount"]),
        model("both", "select amount from s.stg join raw.shops using (id)", "stg", "till.shops"),
    )
    assert names(lineage.downstream("till.sales.amount")) == ["stg.amount", "both.amount"]
    assert names(lineage.missing) == ["till.sales.amount"]


def test_a_name_that_nothing_knows_is_an_error_and_not_an_empty_answer(renamed):
    with pytest.raises(LookupError, match=r"The columns of till\.sales are id, cents\."):
        renamed.downstream("till.sales.amuont")
    with pytest.raises(LookupError, match=r"Did you mean till\.sales\.amount"):
        renamed.downstream("sales.amount")
    with pytest.raises(ValueError, match="depth"):
        renamed.downstream("stg.id", depth=0)


def test_a_model_that_cannot_be_parsed_is_unknown_and_an_answer_that_it_may_cut_short_says_so(caplog):
    lineage = lineage_of(
        source("id"),
        model("odd", "select id\nfrom raw.sales where 'hunter2' ((", "till.sales", columns=["id"]),
        model("after", "select * from s.odd", "odd"),
    )
    assert lineage.unknown == dict.fromkeys(["odd", "odd.id"], "sqlglot cannot parse its compiled SQL at line 2")
    assert (names(lineage.downstream("odd.id")), caplog.messages) == (["after.id"], [])
    assert (lineage.downstream("till.sales.id"), names(lineage.upstream("after.id"))) == ([], ["odd.id"])
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["odd", "odd.id"]


@pytest.mark.parametrize("sql", ["", "select 1; select 2", "call x('hunter2')", "select 'hunter2", "(" * 5000])
def test_what_is_not_one_query_is_unknown_and_is_not_repeated(sql, caplog):
    unknown = lineage_of(model("odd", sql)).unknown
    assert list(unknown) == ["odd"]
    assert "hunter2" not in f"{unknown} {caplog.text}"


def test_tables_that_are_not_in_the_warehouse_are_traced_as_far_as_the_sql_names_their_columns():
    lineage = lineage_of(
        source(), model("stg", "select * from raw.sales", "till.sales"), model("m", "select x from s.stg", "stg")
    )
    assert names(lineage.upstream("m.x")) == ["stg.x", "till.sales.x"]
    assert not lineage.missing


def test_columns_have_the_warehouses_names_and_an_incremental_model_may_read_itself():
    sql = "select id, count(*), max(cents) from raw.sales where id > (select max(id) from s.m) group by 1"
    lineage = lineage_of(source("ID", "Cents"), model("m", sql, "till.sales", columns=["ID", "count", "max"]))
    assert names(lineage.downstream("till.sales")) == ["m.ID", "m.max"]
    assert names(lineage.upstream("m.MAX")) == ["till.sales.Cents"]


def test_a_table_of_the_project_is_known_without_a_ref():
    sql = "select a.id, b.id as b, c.id as c from wh.RAW.sales a, raw.sales b, other.raw.sales c"
    lineage = lineage_of(Table("till.sales", '"wh"."raw"."sales"', ["id"]), model("m", sql))
    assert names(lineage.downstream("till.sales.id")) == ["m.id", "m.b"]
    assert lineage.unknown == {"m.c": "it reads a table that is not in the project"}


def test_a_column_that_an_edit_has_dropped_is_not_taken_from_a_table_that_the_sql_does_not_hand_on():
    lineage = lineage_of(source("id", "x"), model("m", "select id from raw.sales", "till.sales", columns=["id", "x"]))
    assert lineage.unknown == {"m.x": "its SQL makes no column of this name"}


def test_the_cache_spares_a_second_trace_until_the_sql_or_a_tables_columns_change(tmp_path, monkeypatch):
    file, traces, plain = tmp_path / "cache.json", [], tracing.trace
    monkeypatch.setattr(tracing, "trace", lambda sql, *rest: traces.append(sql) or plain(sql, *rest))

    def run(*columns, sql="select *, 'hunter2' as k from raw.sales where id > 0", dialect="duckdb"):
        traces.clear()
        cache = Cache(file, dialect)
        lineage = link([source(*columns), model("m", sql, "till.sales"), model("odd", "((")], cache.trace)
        cache.save()
        return lineage, len(traces)

    first, count = run("id")
    assert (count, run("id")) == (2, (first, 0))
    assert "hunter2" not in file.read_text()
    saved = json.loads(file.read_text())
    damaged = {**saved, "queries": dict.fromkeys(saved["queries"], (1, 2))}
    for content in ("{", "[]", json.dumps({**saved, "about": {"format": 0}}), json.dumps(damaged)):
        file.write_text(content)
        assert run("id") == (first, 2)
    assert names(run("id", "x")[0].downstream("till.sales.x")) == ["m.x"]
    assert run("id", "x", sql="select x from raw.sales")[1] == 1
    assert run("id", "x", sql="select x from raw.sales", dialect="postgres")[1] == 2


def test_the_tree_shows_what_is_gone_and_what_filters(renamed):
    view = formats.View(renamed, renamed.find("till.sales.amount"), ["upstream", "downstream"])
    assert formats.as_tree(view).splitlines() == [
        "Downstream of till.sales.amount (not in the table now)",
        "└── stg.amount (not in the table now)",
        "    ├── large (joins, filters, groups or sorts by it)",
        "    ├── total.revenue",
        "    │   └── report.euros",
        "    └── wide.amount (not in the table now)",
    ]


def test_json_and_mermaid_hold_the_same_links_and_a_name_stays_text():
    odd = 'a"] --> <b>\n'
    lineage = lineage_of(
        source(odd, "id"),
        model("m", 'select "a""] --> <b>\n" as x from raw.sales where id > 0', "till.sales"),
        Table("py", "s.py", reads=["m"], fault="it is a Python model"),
    )
    view = formats.View(lineage, lineage.find("till.sales"), ["downstream"])
    content = json.loads(formats.as_json(view))
    assert content["links"] == [{"from": f"till.sales.{odd}", "to": "m.x"}]
    assert content["filters"] == [{"from": "till.sales.id", "to": "m"}]
    assert content["unknown"] == {"py": "it is a Python model"}
    whole = json.loads(formats.as_json(formats.View(lineage, [], ["upstream", "downstream"])))
    assert whole == content
    assert formats.as_mermaid(view).splitlines() == [
        "flowchart LR",
        '  c0["till.sales.a#34;#93; #45;#45;#62; #60;b#62;#92;n"]',
        '  c1["till.sales.id"]',
        '  c2["m.x"]',
        '  c3["m"]',
        "  c0 --> c2",
        "  c1 -. rows .-> c3",
        '  u0{{"unknown: py"}}',
    ]
