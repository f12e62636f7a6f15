"""A late row that ties the highest `update_key`, or has none, arrives exactly once. A repeat is no change."""

import pytest
from sling_site import replication, rows_written

from rivers_sling import SlingConnection
from rivers_sling.plan import catalogs, columns

ROWS = "select * from {} where {{incremental_where_cond}}"
KEYED = {"primary_key": "id"}


class Route:
    """A source with tables of (id, at, note), and a target."""

    def __init__(self, request, source, target):
        self.site, self.source, self.target = request.getfixturevalue("site"), source, target
        self.connections = []
        self.change, self.schema = self._end(request, source, "public")
        self.ask, self.out = self._end(request, target, "raw")

    def _end(self, request, name, schema):
        if name.startswith("PG"):
            server = request.getfixturevalue("shared_postgres").new_database()
        elif name.startswith("MY"):
            server = request.getfixturevalue("shared_mariadb").new_database()
        else:
            ends = {"LIBRARY": self.site.change, "COPY": self.site.copied, "DUCK": self.site.in_duck, "LOCAL": None}
            return ends[name], "raw" if name == "DUCK" else "main"
        self.connections.append(SlingConnection(name=name, url=server.url))
        return server.sql, schema if name.startswith("PG") else server.database

    def run(self, streams):
        """`streams` has the keys of each by its table. Returns the rows that each wrote, or its error."""
        config = {}
        for table, own in streams.items():
            name = f"file://{self.site.folder}/{table}.csv" if self.source == "LOCAL" else f"{self.schema}.{table}"
            config[name] = {"update_key": "at", "object": f"{self.out}.{table}", **own}
        resource = self.site.resource(None, *self.connections, max_processes=2)
        outcome = self.site.run(replication(config, self.target, self.source), resource=resource)
        return {name.split(".")[1]: found for name, found in (rows_written(outcome) | outcome.failed).items()}

    def rows(self, table, fields="id, note"):
        return sorted(" ".join(map(str, row)) for row in self.ask(f"select {fields} from {self.out}.{table}"))


@pytest.mark.parametrize(
    ("source", "target", "kind"),
    [
        pytest.param("LIBRARY", "DUCK", "datetime", marks=pytest.mark.slow),
        ("PG_FROM", "PG_TO", "timestamptz"),
        pytest.param("PG_FROM", "DUCK", "date", marks=pytest.mark.slow),
        pytest.param("MY_FROM", "PG_TO", "datetime", marks=pytest.mark.slow),
    ],
)
def test_a_late_tie_arrives_once_with_and_without_a_primary_key(request, source, target, kind):
    route, day = Route(request, source, target), "'2024-03-01 00:00:00'"
    route.change(f"""create table log (id integer, at {kind}, note text);
        insert into log values (1, '2024-02-01 00:00:00', 'a'), (2, {day}, 'b'), (2, {day}, 'b'), (3, null, 'c');
        create table stock (id integer, at {kind}, note text); insert into stock select distinct * from log""")
    streams = {"log": {}, "stock": KEYED}
    assert route.run(streams) == {"log": 4, "stock": 3}
    route.change(f"""insert into log values (2, {day}, 'b'), (4, {day}, 'd'), (5, null, 'e');
        insert into stock values (4, {day}, 'd'), (5, null, 'e'); update stock set note = 'B' where id = 2""")
    assert route.run(streams) == {"log": 3, "stock": 3}
    assert route.run(streams) == {"log": 0, "stock": 0}
    assert route.rows("log") == ["1 a", "2 b", "2 b", "2 b", "3 c", "4 d", "5 e"]
    assert route.rows("stock") == ["1 a", "2 B", "3 c", "4 d", "5 e"]
    tables = route.ask("select table_name from information_schema.tables where table_schema = 'raw'")
    assert sorted(tables) == [("log",), ("stock",)]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["PG_TO", "DUCK"])
def test_no_kind_of_query_doubles_or_skips_a_tie(request, target):
    route = Route(request, "PG_FROM", target)
    route.change("""create table t as select n as id, 5 as at, 'a' as note from generate_series(1, 3) n;
        create table swapped as table t; create table wider as table t;
        create table edited as select id, id as at, note from t""")
    staged = "raw.own_tmp" if target == "PG_TO" else "own_sling_duckdb_tmp"
    replace = f"delete from raw.own where note in (select note from {staged})"
    streams = {
        "stamped": {"sql": "select *, now() as seen from t where {incremental_where_cond}"},
        "looks_back": {"sql": "select * from t where at > coalesce({incremental_value}, 0) - 1"},
        "limited": {"sql": f"{ROWS.format('t')} order by at limit 2;"},
        "t": {"source_options": {"limit": 2}},
        "summed": {
            "sql": "select count(*) as id, max(at) as at, note from t where {incremental_where_cond} group by 3"
        },
        "own": {"sql": ROWS.format("t")},
        "swapped": {},
        "wider": {},
        "edited": {},
    }
    assert all(isinstance(rows, int) for rows in route.run(streams).values())
    route.change("""insert into t values (4, 5, 'a'), (5, 6, 'a'); update swapped set id = 9 where id = 3;
        alter table wider add more integer default 7; insert into wider values (4, 5, 'a');
        update edited set note = 'b'; insert into edited values (4, 4, 'a')""")
    written = route.run(streams | {"own": {**streams["own"], "target_options": {"pre_sql": f"{replace} -- again"}}})
    assert "Give the stream a primary_key" in written.pop("swapped")
    assert written == {
        "stamped": 2,
        "looks_back": 2,
        "limited": 3,
        "t": 3,
        "summed": 1,
        "own": 5,
        "wider": 1,
        "edited": 1,
    }
    for table in ("stamped", "looks_back", "limited", "t", "own"):
        assert route.rows(table, "id") == list("12345"), table
    assert (route.rows("wider", "id"), route.rows("summed", "id")) == (list("1234"), ["1", "3"])
    assert (route.rows("swapped", "id"), route.rows("edited")) == (list("123"), ["1 a", "2 a", "3 a", "4 a"])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["PG_TO", "DUCK"])
def test_odd_keys_and_a_new_column_lose_and_double_no_row(request, target):
    route = Route(request, "PG_FROM", target)
    route.change("""create table wider as select nullif(n, 1) id, (99 / 7.0)::real as at from generate_series(1, 2) n;
        create table days as select n as id, date '2024-01-01' + n as at from generate_series(1, 3) n;
        create table endless as select 1 as id, timestamp 'infinity' as at""")
    streams = {"wider": {}, "keyed": {"sql": ROWS.format("wider"), **KEYED}}
    assert "no later row could pass it" in route.run({**streams, "days": {}, "endless": {}})["endless"]
    route.change("""alter table wider add note text default 'hi'; insert into wider select 3, max(at) from wider;
        update days set id = 4 where id = 3""")
    assert "cannot be told from the old" in route.run({**streams, "days": {}})["days"]
    assert route.run(streams)["wider"] == 0
    assert route.rows("wider", "coalesce(id, 1)") == route.rows("keyed", "coalesce(id, 1)") == ["1", "2", "3"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["PG_TO", "DUCK", "COPY"])
def test_a_late_tie_in_a_file_arrives_once_or_is_refused(request, target):
    route = Route(request, "LOCAL", target)
    streams = {"log": {}, "stock": KEYED}

    def run(*rows):
        for name in streams:
            (route.site.folder / f"{name}.csv").write_text("\n".join(["id,at,note", *rows]))
        return route.run(streams)

    assert run("1,9,a", "2,10,b", "3,10,c") == {"log": 3, "stock": 3}
    later = ("1,9,old", "2,10,b", "3,10,c", "4,10,d", "5,11,e")
    if target == "COPY":
        assert run("1,9,a", "2,10,b", "3,10,c", "5,11,e") == {"log": 1, "stock": 1}
        assert all("The source has late rows" in error for error in run("5,11,e", "6,11,f").values())
        return
    assert [run(*later), run(*later)] == [{"log": 2, "stock": 2}, {"log": 0, "stock": 0}]
    assert route.rows("log") == route.rows("stock") == ["1 a", "2 b", "3 c", "4 d", "5 e"]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "target"), [("PG_FROM", "MY_TO"), ("LIBRARY", "COPY")])
def test_in_other_targets_a_late_tie_is_merged_or_refused(request, source, target):
    route, day = Route(request, source, target), "'2024-03-01 07:00:00'"
    route.change(f"""create table log (id integer, at timestamp, note text);
        insert into log values (1, {day}, 'a'), (2, {day}, 'b');
        create table stock (id integer, at timestamp, note text); insert into stock select * from log""")
    streams = {"log": {}, "stock": KEYED}
    assert [route.run(streams), route.run(streams)] == [{"log": 2, "stock": 2}, {"log": 0, "stock": 0}]
    route.change(f"insert into log values (3, {day}, 'c'); insert into stock values (3, {day}, 'c')")
    written = route.run(streams)
    assert ("The source has late rows whose at" in written["log"], written["stock"]) == (True, 3)
    assert route.run({"log": KEYED}) == {"log": 3}
    assert route.rows("log") == route.rows("stock") == ["1 a", "2 b", "3 c"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("maker", "broken"),
    [("ties.boundary_query", "select * from gone"), ("columns.rows_where", {"sql": "select * from gone"})],
)
def test_a_load_is_refused_when_the_check_for_late_rows_fails(request, monkeypatch, maker, broken):
    route = Route(request, "LIBRARY", "COPY")
    route.change("create table log (id integer, at integer, note text); insert into log values (1, 5, 'a')")
    monkeypatch.setattr(f"rivers_sling.plan.{maker}", lambda *_: broken)
    assert route.run({"log": {}}) == {"log": 1}
    route.change("insert into log values (2, 5, 'b'), (3, 6, 'c')")
    error = route.run({"log": {}})["log"]
    assert "could not be checked for late rows" in str(error)
    assert ("gone" in error, route.rows("log")) == (True, ["1 a"])


@pytest.mark.slow
def test_an_empty_table_passes_the_check_for_late_rows(request):
    route = Route(request, "LIBRARY", "COPY")
    route.change("create table log (id integer, at integer, note text); insert into log values (1, 5, 'a')")
    route.ask("create table log (id integer, at integer, note text)")
    assert route.run({"log": {}}) == {"log": 1}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["PG_TO", "DUCK", "COPY"])
def test_a_row_whose_null_key_gets_a_value_is_there_once(request, target):
    route = Route(request, "LIBRARY", target)
    route.change("""create table log (id integer, at integer, note text, unused text);
        insert into log (id, at, note) values (1, 5, 'a'), (2, null, 'b'), (2, null, 'b'), (3, null, 'gone')""")
    assert route.run({"log": {}}) == {"log": 4}
    route.change("update log set at = 6 where rowid = 2; delete from log where id = 3")
    written = route.run({"log": {}})
    if target == "COPY":
        assert "was NULL now has one" in written["log"]
        return
    assert written == {"log": 1}
    assert route.rows("log", 'id, coalesce("at", 0)') == ["1 5", "2 0", "2 6", "3 0"]


@pytest.mark.slow
def test_in_other_targets_the_rows_at_the_highest_key_are_compared_by_their_values(request):
    route = Route(request, "PG_FROM", "MY_TO")
    ((database,),) = route.change("select current_database()")
    route.change(f"""alter database {database} set timezone = 'Asia/Kolkata';
        create table same as select n as id, date '2024-03-01' as at, 'é ' as note, 1.50::numeric(9, 2) as cost,
            0.1::real as part, n = 1 as flag, timestamptz '2024-03-01 01:02:03.5+02' as seen, time '12:00' as clock,
            '{{"b": 1.0, "a": [2]}}'::jsonb as more, array[n] as list from generate_series(1, 2) n;
        create table swapped as table same; create table edited as select id, id as at, note from same""")
    streams = {"same": {}, "swapped": {}, "edited": {}}
    assert route.run(streams) == {"same": 2, "swapped": 2, "edited": 2}
    route.change("update swapped set cost = 1.51 where id = 2; update edited set note = 'b'")
    written = route.run(streams)
    assert "cannot be told from the old" in written.pop("swapped")
    assert written == {"same": 0, "edited": 0}


@pytest.mark.slow
def test_a_table_is_missing_only_when_the_target_says_so(request, monkeypatch):
    monkeypatch.setattr(catalogs, "LIST_COLUMNS", ())  # SQLite stands in for the targets that cannot run here
    route = Route(request, "LIBRARY", "COPY")
    route.change("create table log (id integer, at integer, note text); insert into log values (1, 5, 'a')")
    assert route.run({"log": {}}) == {"log": 1}
    route.ask("create view broken as select unknown(1) as id")
    assert "Its table could not be read" in route.run({"log": {"object": "main.broken"}})["broken"]


@pytest.mark.slow
def test_a_postgres_target_that_does_not_answer_for_its_catalog_loads_nothing(request, monkeypatch):
    monkeypatch.setattr(catalogs, "facts_query", lambda _: "select 1 / 0")
    route = Route(request, "LIBRARY", "PG_TO")
    assert "The target could not be read" in route.run({"books": {"update_key": "id"}})["books"]


@pytest.mark.slow
def test_a_source_without_sql_is_read_whole_and_its_late_tie_arrives_once(request, monkeypatch):
    monkeypatch.setattr(columns, "WITHOUT_SQL", ("sqlite",))  # it stands in for MongoDB
    route = Route(request, "LIBRARY", "PG_TO")
    route.change(
        "create table log (id integer, at integer, note text); insert into log values (1, 4, 'a'), (2, 5, 'b')"
    )
    assert route.run({"log": {}}) == {"log": 2}
    route.change("insert into log values (3, 5, 'c')")
    assert (route.run({"log": {}}), route.rows("log")) == ({"log": 1}, ["1 a", "2 b", "3 c"])
