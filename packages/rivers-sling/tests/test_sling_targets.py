"""What PostgreSQL and MariaDB need as targets."""

import pytest
import rivers as rs
from rivers.testing import memory_storage
from sling_site import BREAKS_OFF, processes, replication, rows_written, step, value

from rivers_integration_kit.testing import materialize
from rivers_sling import SlingConnection, SlingReplication
from rivers_sling.run.run import Run

pytestmark = pytest.mark.slow


def test_a_full_refresh_goes_under_a_view_and_names_the_view_that_it_cannot_keep(site, postgres):
    config = replication("main.books main.loans", "PG")
    site.run(config, postgres)
    postgres.sql("""create view titles as select id, title from raw.books; create view long as select * from titles;
        create view lent as select book from raw.loans""")
    site.change("""delete from books where id > 1; alter table books add pages integer default 7;
        alter table loans drop book""")
    outcome = site.run(config, postgres)
    assert rows_written(outcome) == {"main.books": 1}
    assert value(outcome.materialized["main.books"], "sling/object") == "raw.books"
    assert postgres.sql("select title, pages from long join raw.books using (id, title)") == [("Emma", "7")]
    for part in ("The column book of raw.loans is gone", "view lent", "Drop that view"):
        assert part in outcome.failed["main.loans"]
    assert "bad data" not in outcome.failed["main.loans"]
    assert postgres.sql("select * from lent") == [("1",), ("3",)]
    assert postgres.sql("select tablename from pg_tables where schemaname = 'raw' order by 1") == [
        ("books",),
        ("loans",),
    ]


def test_a_rename_that_a_view_refuses_is_told_in_plain_words_and_can_be_accepted_at_once(site, postgres):
    postgres.sql("create table goods as select 1 as id, 5 as price")
    steps = SlingReplication(replication("public.goods", "PG", "PG")).stream_assets(on_schema_change="fail")
    storage, resources = memory_storage(), {"sling": site.resource(postgres)}
    assert materialize(steps, resources, storage=storage).success
    postgres.sql("create view prices as select price from raw.goods; alter table goods rename price to cents")
    outcome = materialize(steps, resources, storage=storage)
    assert "public.goods: The column price of raw.goods is gone" in outcome.failed["public.goods"]
    assert "added cents (int4); removed price (int4)" in outcome.failed["public.goods"]
    assert ("regclass" in outcome.log, postgres.sql("table prices")) == (False, [("5",)])
    assert materialize(steps, resources, storage=storage, action="accept_schema", selection=["public.goods"]).success
    postgres.sql("drop view prices")
    assert materialize(steps, resources, storage=storage).failed == {}


def test_a_full_refresh_with_sql_of_its_own_goes_under_a_view_while_its_columns_stay(site, postgres):
    own = {
        "main.books": {"target_options": {"pre_sql": "insert into audit values ('{object_table}')"}},
        "main.loans": {"target_options": {"table_ddl": "create table {table} ({col_types})"}},
    }
    postgres.sql("create table audit (name text)")
    assert site.run(replication(own, "PG"), postgres).failed == {}
    postgres.sql("create view seen as select title, book from raw.books join raw.loans using (id)")
    site.change("delete from books where id > 1; delete from loans where id > 1")
    assert rows_written(site.run(replication(own, "PG"), postgres)) == {"main.books": 1, "main.loans": 1}
    assert (postgres.sql("table seen"), postgres.sql("table audit")) == ([("Emma", "1")], [("books",)] * 2)
    site.change("alter table books drop title")
    assert "The column title of raw.books is gone" in site.run(replication(own, "PG"), postgres).failed["main.books"]
    assert postgres.sql("table seen") == [("Emma", "1")]


def test_names_in_capitals_or_that_only_sling_knows_load_twice(site, postgres):
    objects = {"a": "RAW.Upper", "c": "raw.at_{run_timestamp}", "d": "raw.of_{source_type}{unknown}"}
    streams = {name: {"sql": "select 1.5::float8 as id", "object": object} for name, object in objects.items()}
    target = postgres.new_database()
    resource = site.resource(target, SlingConnection(name="OTHER", url=postgres.url))
    assert site.run(replication(streams, "PG", "OTHER", {"mode": "truncate"}), resource=resource).failed == {}
    target.sql('create view above as select * from "RAW"."Upper"')
    assert site.run(replication(streams, "PG", "OTHER"), resource=resource).failed == {}
    assert target.sql("select * from above") == [("1.5",)]


def test_a_foreign_key_is_found_among_more_than_a_hundred(site, postgres):
    many = "".join(f"create table raw.a{number} (book integer references raw.books);" for number in range(120))
    postgres.sql(f"""create schema raw; create table raw.books (id integer primary key, title text); {many}
        create table raw.loans (id integer, book integer references raw.books)""")
    config = replication("main.books main.loans", "PG", defaults={"mode": "incremental", "primary_key": "id"})
    outcome = site.run(config, postgres)
    assert (processes(outcome), rows_written(outcome)) == (1, {"main.books": 3, "main.loans": 2})
    assert "raw.loans may have a foreign key" in outcome.log


def test_a_mariadb_stream_reads_what_an_earlier_one_wrote_through_another_database(site, mariadb):
    other = mariadb.new_database()
    mariadb.sql("create table big as select seq as id from seq_1_to_5000")
    other.sql("create table mid as select 0 as id")
    streams = {f"{mariadb.database}.big": "mid", f"{other.database}.mid": "fin"}
    config = replication({name: {"object": f"{other.database}.{to}"} for name, to in streams.items()}, "TO", "FROM")
    ends = [SlingConnection(name="FROM", url=mariadb.url), SlingConnection(name="TO", url=other.url)]
    assert site.run(config, resource=site.resource(None, *ends)).failed == {}
    assert other.sql("select count(*) from fin") == [("5000",)]


def test_a_mariadb_table_is_bad_data_after_a_stop_while_it_is_replaced_but_not_after_a_clean_failure(
    site, postgres, mariadb, monkeypatch
):
    storage, resource = memory_storage(), site.resource(postgres, SlingConnection(name="MY", url=mariadb.url))
    reader = SlingReplication(replication("main.books")).stream_assets(deps=[rs.AssetDef.dep("half")])

    def refusal_after(stream):
        config = replication({"half": stream}, "MY", "PG", {"object": f"{mariadb.database}.half"})
        assets = [step(SlingReplication(config)), *reader]
        assert not materialize(assets, {"sling": resource}, selection=["half"], storage=storage).success
        later = materialize(assets, {"sling": resource}, selection=["main.books"], storage=storage)
        return later.failed.get("main.books")

    def crash(run, message, *_, **__):
        assert message.text != "streaming data", "the step ends here, with no verdict"

    assert refusal_after(BREAKS_OFF) is None
    monkeypatch.setattr(Run, "_show", crash)
    assert "Sling began to overwrite it" in refusal_after({"sql": "select 1 as id"})


def test_a_mariadb_table_of_62_characters_loads(site, mariadb):
    config = replication({"main.books": {"object": f"{mariadb.database}.{'t' * 62}"}}, "MY")
    assert site.run(config, resource=site.resource(None, SlingConnection(name="MY", url=mariadb.url))).failed == {}
    assert (mariadb.sql("show tables"), mariadb.sql(f"select count(*) from {'t' * 62}")) == ([("t" * 62,)], [("3",)])


def test_a_mariadb_table_that_a_full_refresh_dropped_and_could_not_create_is_bad_data(site, mariadb):
    database = mariadb.database
    mariadb.sql(f"""create table books as select 1 as id; create table books_tmp as select 1 as id;
        create table loans as select 1 as id; create table loans_tmp as select 1 as id;
        create user {database} identified by 'l0cal-Only-pw'; grant select, drop on books to {database};
        grant all on books_tmp to {database}; grant all on loans to {database}; grant all on loans_tmp to {database}""")
    resource = site.resource(None, SlingConnection(name="MY", url=mariadb.url.replace("tester", database)))
    config = replication("main.books main.loans", "MY", defaults={"object": f"{database}.{{stream_table}}"})
    report = rs.Asset(name="report", deps=[rs.AssetDef.dep("main.books")])(lambda: rs.Materialization())
    # rivers itself holds dependents back only when the first output fails.
    defined = SlingReplication(config, lambda stream: stream.output_def(name=stream.name.replace("main.loans", "a")))
    outcome = materialize([step(defined), report], {"sling": resource})
    assert mariadb.sql("show tables") == [("loans",)]
    assert "bad data in main.books" in outcome.failed["main.books"]
    assert "report" not in outcome.materialized
