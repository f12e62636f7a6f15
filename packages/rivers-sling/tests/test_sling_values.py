"""The right value arrives, or the stream fails and names the column and the fix."""

import gzip
import json
import os
import re
import tracemalloc
import zipfile

import duckdb
import pytest
from rivers.testing import memory_storage
from sling_site import replication

from rivers_sling import SlingConnection
from rivers_sling.definition.connections import Endpoint
from rivers_sling.plan import columns
from rivers_sling.plan.loads import Load
from rivers_sling.run import source_files

pytestmark = pytest.mark.slow

# A type, and values as that database spells them. The last one also comes after Sling's sample of 900 rows.
POSTGRES = {
    "int2": ["-32768"],
    "int4": ["2147483647"],
    "int8": ["-9223372036854775808"],
    "bool": ["true", "false"],
    "float4": ["0.1", "NaN"],
    "float8": ["0.1234567890123456", "1e-300", "Infinity", "NaN"],
    "numeric(9,2)": ["1.25"],
    "numeric": ["7", "12345678901234567890.123456789012"],
    "numeric(36,32)": ["0.12345678901234567890123456789012"],
    "numeric(60,10)": ["1.5000000001"],
    "money": ["$1,234.50"],
    "text": ["", "NULL", " a ", "01", 'a,"b"\nc', "a\r\nb\rc", "😀", "\\N"],
    "varchar(9)": ["\\N", "1e5"],
    "bytea": ["\\x", "\\x00ff5c41"],
    "date": ["infinity", "0001-01-01", "9999-12-31", "-infinity"],
    "timestamp": ["infinity", "2024-01-01 01:02:03.456789", "-infinity"],
    "timestamptz": ["2024-01-01 01:02:03.456789+00", "1800-01-01 00:00:00+00", "infinity"],
    "time": ["12:34:56.789", "24:00:00"],
    "timetz": ["12:34:56+02"],
    "interval": ["1 mon 2 days 03:00:00"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "json": ['{"a": 12345678901234567890}', '"s"', "null"],
    "jsonb": ['{"a": 1.10}'],
    "xml": ["<a/>"],
    "int[]": ["{1,2}"],
    "text[]": ['{a,"b c"}'],
    "inet": ["10.0.0.1/8"],
    "bit(3)": ["001"],
    "int4range": ["[1,5)"],
    "point": ["(1,2)"],
    "mood": ["01"],
    "amount": ["0.123456789"],
}
MARIADB = {
    "tinyint": ["-128"],
    "int unsigned": ["4294967295"],
    "bigint": ["-9223372036854775808"],
    "bigint unsigned": ["18446744073709551615"],
    "bit(1)": ["0", "1"],
    "bit(64)": ["18446744073709551615"],
    "float": ["0.5"],
    "double": ["0.1234567890123456"],
    "decimal(10,2)": ["1.25"],
    "decimal(65,30)": ["1.123456789012345678901234567891"],
    "date": ["1000-01-01"],
    "datetime(6)": ["2024-01-01 01:02:03.456789"],
    "timestamp null": ["2024-01-01 01:02:03"],
    "time(1)": ["12:00:00.0", "-838:59:59.5"],
    "year": ["2024"],
    "varchar(9)": ["", "01", "😀", "\\N"],
    "text": ["NULL", "\\N"],
    "blob": ["\\x", "\\x00ff5c41"],
    "varbinary(9)": ["\\x00ff5c41"],
    "json": ['{"a": 12345678901234567890}'],
    "enum('01','b')": ["01"],
    "set('a','b')": ["a,b"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "inet6": ["::1"],
}
LATE = 1000


class Target:
    """PostgreSQL or DuckDB, read as text."""

    def __init__(self, name, site, server):
        self.name, self.site, self.server = name, site, server

    def run(self, streams, source, *connections, defaults=None):
        resource = self.site.resource(None, SlingConnection(name="OUT", url=self.server.url), *connections)
        return self.site.run(replication(streams, self.name, source, defaults), resource=resource)

    def sql(self, query):
        return self.server.sql(query) if self.name == "OUT" else self.site.in_duck(f"set timezone = 'UTC'; {query}")

    def rows(self, table):
        if self.name == "OUT":
            kinds = f"select attname from pg_attribute where attrelid = 'raw.{table}'::regclass and attnum > 0"
            fields = ", ".join(f'"{name}"::text as "{name}"' for (name,) in self.sql(kinds))
            query = (
                f"set timezone = 'UTC'; select to_json(t) from (select {fields} from raw.{table}) t order by id::int"
            )
            return [json.loads(row) for (row,) in self.sql(query)]
        hexadecimal = "'\\x' || lower(hex({0})) as {0}"
        fields = ", ".join(
            (hexadecimal if kind == "BLOB" else "{0}::text as {0}").format(f'"{name}"')
            for name, kind, *_ in self.sql(f"describe raw.{table}")
        )
        return [
            json.loads(row)
            for (row,) in self.sql(f"select to_json(t) from (select {fields} from raw.{table}) t order by id::int")
        ]

    def type_of(self, table, column):
        where = f"table_name = '{table}' and column_name = '{column}'"
        return self.sql(f"select lower(data_type) from information_schema.columns where {where}")[0][0]


@pytest.fixture(params=["OUT", "DUCK"], ids=["postgres", "duckdb"])
def target(request, site, shared_postgres):
    return Target(request.param, site, shared_postgres.new_database())


def table_of(types):
    """Rows with each type's values first, then its first value, and its last value again at the end."""

    def cell(values, number):
        return (
            values[number]
            if number < len(values)
            else values[-1]
            if number == LATE
            else None
            if number == 9
            else values[0]
        )

    return [
        {"id": str(n), **{f"c{i}": cell(values, n) for i, values in enumerate(types.values())}} for n in range(LATE + 1)
    ]


def assert_same(arrived, expected, types):
    def plain(kind, text):
        if text and kind.startswith(("numeric", "decimal", "amount", "ubigint")) and "." in text:
            return text.rstrip("0").rstrip(".")
        return {"nan": "NaN", "inf": "Infinity"}.get(text, text)

    assert len(arrived) == len(expected)
    for number, kind in enumerate(types):
        got, wanted = ([plain(kind, row[f"c{number}"]) for row in rows] for rows in (arrived, expected))
        assert got == wanted, kind


def test_every_ordinary_postgres_type_arrives_from_a_table_and_from_a_query(target, postgres):
    rows = table_of(POSTGRES)
    fields = ", ".join(f"c{number} {kind}" for number, kind in enumerate(POSTGRES))
    casts = ", ".join(f"(r ->> 'c{number}')::{kind}" for number, kind in enumerate(POSTGRES))
    postgres.sql(f"""
        alter database {postgres.database} set timezone = 'Asia/Kolkata';
        create type mood as enum ('01'); create domain amount as numeric; create table kinds (id int, {fields});
        insert into kinds select (r ->> 'id')::int, {casts} from json_array_elements($j${json.dumps(rows)}$j$) r""")
    streams = {
        "public.kinds": {"mode": "incremental", "primary_key": "id"},
        "queried": {"sql": "select * from kinds; -- all of it"},
    }
    for _ in range(2):  # the second meets the table that the first has made
        assert target.run(streams, "PG", SlingConnection(name="PG", url=postgres.url)).failed == {}
        for table in ("kinds", "queried"):
            assert_same(target.rows(table), rows, POSTGRES)
    kept = {
        kind: target.type_of("kinds", f"c{list(POSTGRES).index(kind)}") for kind in ("date", "timestamptz", "numeric")
    }
    assert list(kept.values()) == [
        "date",
        "timestamp with time zone",
        "numeric" if target.name == "OUT" else "decimal(32,12)",
    ]


def test_every_ordinary_mariadb_type_arrives_from_a_table_and_from_a_query(target, mariadb):
    def literal(kind, text):
        if text is None or kind.startswith("bit"):
            return text or "null"
        return f"x'{text[2:]}'" if text.startswith("\\x") else "'{}'".format(text.replace("\\", "\\\\"))

    rows = table_of(MARIADB)
    fields = ", ".join(f"c{number} {kind}" for number, kind in enumerate(MARIADB))
    values = ", ".join(f"({', '.join(map(literal, ['int', *MARIADB], row.values()))})" for row in rows)
    mariadb.sql(f"create table kinds (id int, {fields}); insert into kinds values {values}")
    streams = {f"{mariadb.database}.kinds": None, "queried": {"sql": "select * from kinds"}}
    assert target.run(streams, "MY", SlingConnection(name="MY", url=mariadb.url)).failed == {}
    for table in ("kinds", "queried"):
        assert_same(target.rows(table), rows, MARIADB)


def test_a_date_that_only_mariadb_allows_fails_by_name_and_arrives_as_text(site, mariadb):
    mariadb.sql("""set sql_mode = ''; create table days (id int, day date, at datetime);
        insert into days select seq, '2020-01-02', '2020-01-02' from seq_1_to_1000;
        insert into days values (1001, '2020-00-15', '0000-00-00')""")
    streams = {name: {"sql": f"select id, {name} from days"} for name in ("day", "at")}
    streams["fixed"] = {"sql": "select * from days", "columns": {"day": "text", "at": "text"}}
    resource = site.resource(None, SlingConnection(name="MY", url=mariadb.url))
    failed = site.run(replication(streams, "DUCK", "MY"), resource=resource).failed
    assert set(failed) == {"day", "at"}
    for name in failed:
        assert re.search(f"out of range .*The column {name} holds a date such as 0000-00-00. Give it", failed[name])
    assert site.in_duck("from raw.fixed where id = 1001") == [(1001, "2020-00-15", "0000-00-00 00:00:00")]


DUCKDB = {
    "hugeint": ["-12345678901234567890123456789012345678"],
    "ubigint": ["18446744073709551615"],
    "float": ["0.1", "NaN"],
    "double": ["0.1234567890123456", "NaN"],
    "decimal(9,2)": ["1.25"],
    "decimal(36,32)": ["0.12345678901234567890123456789012"],
    "varchar": ["", "NULL", " a ", "01", "[a, b]", 'a,"b"\r\n\nc', "😀", "\\N\\", "\\N"],
    "boolean": ["true", "false"],
    "date": ["9999-12-31"],
    "timestamp": ["2024-01-01 01:02:03.456789"],
    "timestamptz": ["2024-01-01 01:02:03.456789+00"],
    "timestamp_ns": ["2024-01-01 01:02:03.123456789"],
    "time": ["12:34:56.789"],
    "struct(a int)": ["{'a': 1}"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
}


def test_every_ordinary_duckdb_type_arrives(target, site, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Kolkata")
    rows, file = table_of(DUCKDB), site.folder / "rows.json"
    file.write_text(json.dumps(rows))
    casts = ", ".join(f"(json ->> 'c{number}')::{kind} as c{number}" for number, kind in enumerate(DUCKDB))
    with duckdb.connect(source := site.folder / "source.duckdb") as connection:
        connection.sql(
            f"create table kinds as select (json ->> 'id')::int as id, {casts} from read_json_objects('{file}')"
        )
    streams = {"main.kinds": None, "endless": {"sql": "select date 'infinity' as until;"}}
    failed = target.run(streams, "FROM", SlingConnection(name="FROM", type="duckdb", instance=source)).failed
    assert "Error: The column until holds infinity" in failed.pop("endless")
    assert failed == {}
    assert_same(target.rows("kinds"), rows, DUCKDB)


def test_a_database_that_has_no_rules_of_its_own_is_read_by_slings_words_for_its_types(site, postgres, monkeypatch):
    # PostgreSQL stands in for those that cannot run here.
    monkeypatch.setattr(columns, "READERS", {})
    monkeypatch.setattr(columns, "WITH_CATALOG", ())
    postgres.sql("create table odd as select time '12:00' as at, 1 / 3.0 as third, '\\x00ff'::bytea as raw")
    streams = {"public.odd": {"select": ["-raw"]}, "bytes": {"sql": "select raw from odd"}}
    failed = site.run(replication(streams, "DUCK", "PG"), postgres).failed
    assert "The column raw holds bytes" in failed.pop("bytes")
    assert (failed, site.in_duck('select "at", third::text from raw.odd')) == ({}, [("12:00:00", "0." + "3" * 20)])


def test_times_go_into_sqlite_with_all_their_digits_and_their_zone(site, postgres):
    rows = "select timestamp '2024-01-01 01:02:03.456789' a, timestamptz '2024-01-01 12:00+02' b, date '2024-01-01' c"
    assert site.run(replication({"times": {"sql": rows}}, source="PG"), postgres).failed == {}
    assert site.copied("select * from times") == [
        ("2024-01-01 01:02:03.456789", "2024-01-01 10:00:00+00:00", "2024-01-01")
    ]


def test_a_line_end_inside_a_csv_value_arrives_or_fails_by_name(target, site):
    files = {
        "windows": 'id,Note,other\r\n1,"a\r\n\r\nb","x\ny"\r\n2,c,d\r\n',
        "mixed": 'id,note\r\n1,"a\r\nb\nc"\r\n',
        "accepted": 'id,note\r\n1,"a\r\nb\nc"\r\n',
        "lone": 'id,note\n1,"a\rb\rc"\n',
    }
    streams = {}
    for name, content in files.items():
        (path := site.folder / f"{name}.csv").write_bytes(content.encode())
        streams[f"file://{path}"] = {"object": f"raw.{name}", "columns": {"note": "text"} if name == "accepted" else {}}
    failed = target.run(streams, "LOCAL").failed
    assert "The column note holds CRLF" in failed.pop("raw.mixed")
    assert "the column note holds a CR" in failed.pop("raw.lone")
    assert (failed, target.rows("accepted")[0]["note"]) == ({}, "a\nb\nc")
    assert [(row["note"], row["other"]) for row in target.rows("windows")] == [("a\r\n\r\nb", "x\ny"), ("c", "d")]


def test_a_late_odd_value_arrives_from_files_that_only_sling_can_read(site):
    rows = [
        {"id": n, "zip": "10001" if n < LATE else "01234", "price": 19 if n < LATE else 19.99} for n in range(LATE + 1)
    ]
    with zipfile.ZipFile(site.folder / "packed.zip", "w") as archive:
        archive.writestr("a.csv", "\n".join(["id,zip,price", *(",".join(map(str, row.values())) for row in rows)]))
    (site.folder / "nested.json").write_text(json.dumps({"page": {"items": rows}}))
    streams = {
        f"file://{site.folder}/packed.zip": {"object": "raw.packed"},
        f"file://{site.folder}/nested.json": {
            "object": "raw.nested",
            "source_options": {"jmespath": "page.items", "flatten": True},
        },
    }
    (site.folder / "long.json").write_text('{"items": [{"id": 1234567890123456789}]}')
    streams[f"file://{site.folder}/long.json"] = {
        "object": "raw.long",
        "source_options": {"jmespath": "items", "flatten": True},
    }
    failed = site.run(replication(streams, "DUCK", "LOCAL")).failed
    assert "the column id holds 1234567890123456800" in failed.pop("raw.long")
    assert ("set SAMPLE_SIZE above its 1001 rows" in failed.pop("raw.packed"), failed) == (True, {})
    packed = dict(list(streams.items())[:1])
    assert site.run(replication(packed, "DUCK", "LOCAL", env={"SAMPLE_SIZE": 2000})).failed == {}
    for table in ("packed", "nested"):
        assert site.in_duck(f"select id, zip, price::double from raw.{table} where id = {LATE}") == [
            (LATE, "01234", 19.99)
        ]
    assert len(site.in_duck("describe raw.nested")) == 4


# A type, what most rows hold, and the value that comes late.
SQLITE = [
    ("real", "1.5", "0.123456789012"),
    ("numeric", "1", "19.99"),
    ("integer", "1", "2.5"),
    ("integer", "1", "'n/a'"),
    ("integer", "1", "9007199254740993"),
    ("text", "'a'", "'\\N'"),
    ("blob", "null", "x'00ff'"),
]


def test_a_value_that_is_unlike_its_sqlite_column_arrives(target, site):
    fields = ", ".join(f"c{number} {kind}" for number, (kind, _, _) in enumerate(SQLITE))
    usual, odd = (", ".join(row[place] for row in SQLITE) for place in (1, 2))
    values = ", ".join(f"({number}, {usual if number < LATE else odd})" for number in range(LATE + 1))
    site.change(f"create table kinds (id integer, {fields}); insert into kinds values {values}")
    queried = {"sql": "select * from kinds where {incremental_where_cond}", "update_key": "id"}
    assert target.run({"main.kinds": {"update_key": "id"}, "queried": queried}, "LIBRARY").failed == {}
    for table in ("kinds", "queried"):
        first, *_, last = target.rows(table)
        arrived = [text.rstrip("0") if "." in text else text for text in list(last.values())[1:]]
        assert arrived == [late.replace("x'", "\\x").strip("'") for _, _, late in SQLITE]
        assert first["c6"] is None


def test_bytes_go_into_a_text_file_as_hexadecimal_digits(site, postgres):
    stream = {"sql": "select '\\x00ff'::bytea as b", "object": f"file://{site.folder}/out.csv"}
    assert site.run(replication({"q": stream}, "LOCAL", "PG"), postgres).failed == {}
    assert (site.folder / "out.csv").read_text().split() == ["b", "\\x00ff"]


def test_types_for_every_column_do_not_swap_the_columns(site, postgres):
    stream = {"sql": "select 1.5::numeric as a, 2 as b", "columns": {"b": "text"}}
    assert site.run(replication({"pair": stream}, source="PG"), postgres).failed == {}
    assert site.copied("select a, b from pair") == [(1.5, "2")]


def test_select_takes_globs_and_new_names_as_newer_versions_of_sling_do(site, postgres):
    postgres.sql("create table wide as select 1 as a_x, 2 as a_y, time '12:00' as at, 3 as id, 4 as secret")
    select = ["id", "*", "AT as clock", "-*_y", "-secret", "-gone"]
    assert site.run(replication({"public.wide": {"select": select}}, source="PG"), postgres).failed == {}
    assert site.copied("select name from pragma_table_info('wide')") == [("id",), ("a_x",), ("clock",)]
    assert site.copied("select * from wide") == [(3, 1, "12:00:00")]


# What most rows hold, the odd value that comes late, and how it must arrive.
ODD = {
    "zip": ("10001", "01234", "01234"),
    "price": ("19", "19.99", "19.990000"),
    "fine": ("1.5", "0.123456789", "0.123456789"),
    "huge": ("1", "123456789012345678901234567890", "123456789012345678901234567890"),
    "long": ("1", "1234567890123456789", "1234567890123456789"),
    "word": ("1", "0x1F", "0x1F"),
    "phone": ("1", "+4915123", "+4915123"),
    "tiny": ("1.5", "1e-30", "1e-30"),
    "code": ("4711", "12E3", "12E3"),
    "unclear": ("03-04-2020", "01-02-2020", "01-02-2020"),
    "century": ("01-Feb-68", "03-Apr-55", "03-Apr-55"),
    "no_day": ("2020-02-28", "2020-02-30", "2020-02-30"),
    "zero": ("2020-02-28", "0000-00-00", "0000-00-00"),
    "nanos": ("2024-01-01 00:00:01", "2024-01-02 03:04:05.123456789", "2024-01-02 03:04:05.123456789"),
    "named": ("01 Feb 1968", "03 Apr 1955", "1955-04-03"),
    "thousands": ("1", "1,234", "1,234"),
    "flag": ("true", "T", "T"),
    "sparse": ("", "1.50", "1.500000"),
    "day": ("2024-01-01", "2024-01-02 03:04:05", "2024-01-02 03:04:05"),
    "zoned": ("2024-01-01T00:00:01Z", "2024-01-02T03:04:05+05:30", "2024-01-01 21:34:05+00"),
}


def test_a_late_odd_value_in_a_file_arrives(target, site):
    rows = [
        {"id": n, **{name: usual if n < LATE else odd for name, (usual, odd, _) in ODD.items()}}
        for n in range(LATE + 1)
    ]
    lines = [",".join(f'"{value}"' for value in row.values()) for row in rows]
    header = ",".join(rows[0]).replace("zip", " Zip! ")
    (site.folder / "plain.csv").write_text("\n".join([f"\ufeff{header}", *lines]))
    (site.folder / "bare.csv.gz").write_bytes(gzip.compress("\r\n".join(lines).encode()))
    records = [{**row, "price": json.loads(row["price"]), "deep": {"n": row["zip"]}} for row in rows]
    records[-1]["new"] = "007"
    (site.folder / "lines.jsonl").write_text("\n".join(map(json.dumps, records)))
    (site.folder / "list.json").write_text(json.dumps(records, indent=1))
    options = {
        "plain.csv": {},
        "bare.csv.gz": {"header": False},
        "lines.jsonl": {"flatten": True},
        "list.json": {"flatten": True},
    }
    streams = {
        f"file://{site.folder}/{name}": {"object": f"raw.{name.split('.')[0]}", "source_options": own}
        for name, own in options.items()
    }
    assert target.run(streams, "LOCAL").failed == {}

    def plain(text):
        return text.rstrip("0") if "." in text else text

    expected = {name: plain(arrives) for name, (_, _, arrives) in ODD.items()}
    for table in ("plain", "lines", "list"):
        last = target.rows(table)[-1]
        assert {name: plain(last[name]).removesuffix(" 00:00:00") for name in ODD} == expected, table
        assert table == "plain" or (last["deep__n"], last["new"]) == ("01234", "007")
        assert last.keys() - {"deep__n", "new"} == {"id", *ODD, "_sling_loaded_at"}
    assert target.sql("select col_002 from raw.bare where col_001 = 1000") == [("01234",)]
    assert (target.type_of("plain", "long"), target.type_of("plain", "id")) == ("bigint", "bigint")


def test_a_folders_table_gets_no_column_that_its_files_lack_and_has_one_format(site):
    folders = {
        "records": {"a.json": '[{"id": 1, "zip": "01"}]', "b.jsonl": '{"zip": "02", "id": 2}', "_SUCCESS": ""},
        "mixed": {"a.csv": "id,zip\n1,a\n", "b.json": '[{"id": 2, "zip": "b"}]'},
    }
    for folder, files in folders.items():
        (site.folder / folder).mkdir()
        for name, content in files.items():
            (site.folder / folder / name).write_text(content)
    streams = {f"file://{site.folder}/{name}/": {"object": f"main.{name}"} for name in folders}
    config = replication(streams, "COPY", "LOCAL", {"source_options": {"flatten": True}})
    outcome = site.run(config | {"env": {"SLING_LOADED_AT_COLUMN": "false"}})
    assert site.copied("select * from records order by id") == [(1, "01"), (2, "02")]
    assert "CSV files among JSON or XML files" in outcome.failed["main.mixed"]
    assert (set(outcome.materialized), site.copied_tables()) == ({"main.records"}, {"records"})


TEXTS = {"price": "1.50", "code": "12E3", "day": "01-02-2021", "at": "2024-01-02T03:04:05Z", "flag": "TRUE"}


def files_of_text(site, schema):
    """Streams into the tables of `tables_of_text`, whose values look like other types."""
    (site.folder / "a.csv").write_text(f"id,{','.join(TEXTS).upper()}\n1,{','.join(TEXTS.values())}\n")
    (site.folder / "a.json").write_text(json.dumps([{"id": 1, **TEXTS}]))
    return {
        f"file://{site.folder}/a.csv": {"object": f"{schema}.old_csv", "mode": "incremental", "primary_key": "id"},
        f"file://{site.folder}/a.json": {
            "object": f"{schema}.old_json",
            "mode": "truncate",
            "source_options": {"flatten": True},
        },
    }


def tables_of_text(schema):
    fields = ", ".join(f'"{name}" text' for name in TEXTS)
    return "".join(f"create table {schema}.old_{kind} (id bigint, {fields});" for kind in ("csv", "json"))


def test_a_files_values_go_into_a_text_column_as_they_are_written(target, site):
    target.sql(f"create schema raw; {tables_of_text('raw')}")
    assert target.run(files_of_text(site, "raw"), "LOCAL").failed == {}
    for table in ("old_csv", "old_json"):
        assert {name: target.rows(table)[0][name] for name in TEXTS} == TEXTS


def test_text_columns_and_empty_keys_are_found_in_mariadb_and_sqlite_too(site, mariadb):
    resource = site.resource(None, SlingConnection(name="MY", url=mariadb.url))
    mariadb.sql(tables_of_text(mariadb.database).replace('"', "`"))
    for statement in tables_of_text("main").split(";"):
        site.copied(statement)
    for name, schema, ask in (("MY", mariadb.database, mariadb.sql), ("COPY", "main", site.copied)):
        assert site.run(replication(files_of_text(site, schema), name, "LOCAL"), resource=resource).failed == {}
        both = " union all ".join(f"select {', '.join(TEXTS)} from old_{kind}" for kind in ("csv", "json"))
        assert ask(both) == [tuple(TEXTS.values())] * 2
        stream = {"sql": "select 1 as id, null as at where {incremental_where_cond}", "update_key": "at"}
        config = replication({"nulls": {**stream, "object": f"{schema}.unkeyed"}}, name)
        assert site.run(config, resource=resource).failed == {}
        assert "is NULL in every row" in site.run(config, resource=resource).failed[f"{schema}.unkeyed"]


def test_a_files_columns_keep_their_names_whatever_its_encoding_and_the_users_types(site):
    files = {
        "wide": ("zip,n\n01,2\n".encode("utf-16"), {}),
        "typed": (b"zip,n\n01,2\n", {"columns": {"n": "bigint"}}),
        "bare": (b"01,2\n", {"columns": [{"name": "zip", "type": "text"}, {"name": "n", "type": "bigint"}]}),
        "greek": ("zip,n,\u03b1\n01,2,3\n".encode(), {}),
        "latin": ("zip,n\n\xe9,2\n".encode("latin-1"), {}),
    }
    streams = {}
    for name, (content, own) in files.items():
        (path := site.folder / f"{name}.csv").write_bytes(content)
        streams[f"file://{path}"] = {**own, "object": f"main.{name}", "source_options": {"header": name != "bare"}}
    outcome = site.run(replication(streams, source="LOCAL", env={"SLING_LOADED_AT_COLUMN": "false"}))
    assert "latin.csv is not UTF-8 text" in outcome.failed.pop("main.latin")
    assert outcome.failed == {}
    for name in ("wide", "typed", "bare", "greek"):
        assert site.copied(f"select zip, n from {name}") == [("01", 2)], name


def test_a_file_that_sling_would_misread_fails_alone_and_names_the_place(site):
    files = {
        "quote.csv": ('id,note\n1,"open\n' + "2,b\n" * 99, "a quote in line 2 is not closed"),
        "extra.csv": ("id,note\n" + "1,a\n" * LATE + "2,b,c\n", "line 1002 has 3 fields for 2 columns"),
        "ids.jsonl": ('{"a": {"id": 1234567890123456789}}', "the column a__id holds 1234567890123456789"),
        "dump.csv": ("id,note\n1,\\N\n", "The column note holds the text \\N"),
        "excel.csv": ("sep=;\nid;note\n1;a\n", "its first line is Excel's"),
        "twins.json": ('[{"Name": "a"}, {"name": "b"}]', None),
        "good.csv": ('id;price;note;mixed;\n1;1,5;5" nails;1.234;\n2;;;2,50\n3\n', None),
    }
    for name, (content, _) in files.items():
        (site.folder / name).write_text(content)
    streams = {f"file://{site.folder}/{name}": {"object": f"raw.{name.split('.')[0]}"} for name in files}
    outcome = site.run(replication(streams, "DUCK", "LOCAL", {"source_options": {"flatten": True}}))
    assert set(outcome.materialized) == {"raw.good"}
    for name, (_, cause) in files.items():
        assert not cause or f"{name}: {cause}" in outcome.failed[f"raw.{name.split('.')[0]}"]
    assert "The keys Name and name would be one column" in outcome.failed["raw.twins"]
    assert site.in_duck("select price::double, note from raw.good where id <> 2") == [(1.5, '5" nails'), (None, None)]
    assert site.in_duck("select mixed from raw.good where id < 3") == [("1.234",), ("2,50",)]


def test_an_unclear_date_needs_a_format_to_go_into_a_date_column(target, site):
    target.sql("create schema raw;" + "".join(f"create table raw.{name} (id bigint, day date);" for name in "ab"))
    streams = {}
    for name, options in (("a", {}), ("b", {"datetime_format": "MM-DD-YYYY"})):
        (site.folder / f"{name}.csv").write_text("id,day\n1,01-02-2020\n")
        streams[f"file://{site.folder}/{name}.csv"] = {"object": f"raw.{name}", "source_options": options}
    outcome = target.run(streams, "LOCAL", defaults={"mode": "truncate"})
    assert "Set `datetime_format`" in outcome.failed.pop("raw.a")
    assert outcome.failed == {}
    assert (target.rows("a"), target.rows("b")[0]["day"]) == ([], "2020-01-02")


def test_a_value_that_a_target_cannot_get_fails_by_name_and_the_fix_works(site, postgres, mariadb):
    postgres.sql(
        "create table odd as select 1 as id, float8 'NaN' as ratio, date 'infinity' as until, 1 / 3.0 as third"
    )
    resource = site.resource(postgres, SlingConnection(name="MY", url=mariadb.url))
    causes = {"ratio": "holds NaN", "until": "holds infinity", "third": "has more than the 6 decimals"}
    streams = {name: {"sql": f"select id, {name} from odd"} for name in causes}
    fixes = {"ratio": "text", "until": "text", "third": "decimal(38,20)"}
    streams["public.odd"] = {"columns": fixes}
    outcome = site.run(
        replication(streams, "MY", "PG", {"object": f"{mariadb.database}.{{stream_table}}"}), resource=resource
    )
    assert set(outcome.failed) == set(causes)
    for name, cause in causes.items():
        assert f'for type integer: "The column {name} {cause}' in outcome.failed[name]
    assert mariadb.sql("select * from odd") == [("1", "NaN", "infinity", "0.33333333333333333333")]


def test_a_numeric_update_key_loads_each_row_once(target, postgres):
    source = SlingConnection(name="PG", url=postgres.url)
    postgres.sql("create table ticks as select 1 as id, 1.0000001 as at")
    streams = {"public.ticks": {"mode": "incremental", "update_key": "at"}}
    for change in ("select", "insert into ticks values (2, 1.00000010001)", "select"):
        postgres.sql(change)
        assert target.run(streams, "PG", source).failed == {}
    assert [row["at"].rstrip("0") for row in target.rows("ticks")] == ["1.0000001", "1.00000010001"]


def test_a_table_from_an_earlier_load_never_rounds_a_value(target, site):
    target.sql(
        "create schema raw; create table raw.prices (id bigint, price bigint);"
        "create table raw.days (id bigint, day date); create table raw.flags (id bigint, flag boolean);"
        "create table raw.zips (id bigint, zip double precision)"
    )
    (site.folder / "prices.csv").write_text("id,price\n1,19.99\n")
    (site.folder / "days.csv").write_text("id,day\n1,2024-01-01 10:00:00\n")
    (site.folder / "flags.csv").write_text("id,flag\n1,7\n")
    (site.folder / "zips.csv").write_text("id,zip\n1,01234\n")
    names = ("prices", "days", "flags", "zips")
    streams = {f"file://{site.folder}/{name}.csv": {"object": f"raw.{name}"} for name in names}
    outcome = target.run(streams, "LOCAL", defaults={"mode": "incremental", "primary_key": "id"})
    assert outcome.materialized == {}
    assert "The column price of" in outcome.failed["raw.prices"]
    assert "The column day of" in outcome.failed["raw.days"]
    assert "The column zip of" in outcome.failed["raw.zips"]
    assert "flag" in outcome.failed["raw.flags"].replace("flags", "")
    assert not any(map(target.rows, names))


def test_select_where_limit_and_the_users_types_keep_their_meaning(target, postgres):
    postgres.sql("""create table "Log" as select n as id, n * 0.125 as "Cost (net)", time '12:00' as at, 'x' as secret,
        date '2024-01-01' + n as day from generate_series(9, 1, -1) n""")
    own = {
        "select": ["-secret"],
        "where": "at > '11:00' and {update_key} > '2024-01-02' -- late",
        "columns": {"id": "text"},
    }
    streams = {'public."Log"': {**own, "object": "raw.log", "update_key": "DAY", "source_options": {"limit": 2}}}
    for _ in range(2):
        assert target.run(streams, "PG", SlingConnection(name="PG", url=postgres.url)).failed == {}
    rows = target.rows("log")
    assert [row["id"] for row in rows] == ["2", "3", "4", "5"]
    assert (len(rows[0]), rows[0]["at"], target.type_of("log", "id")[-4:] in ("text", "char")) == (4, "12:00:00", True)


def test_only_new_files_are_read_again_and_one_that_sling_would_skip_fails_until_it_is_touched(site):
    (drop := site.folder / "drop").mkdir()
    config = replication({f"file://{drop}/": {"object": "raw.drop", "update_key": "_sling_loaded_at"}}, "DUCK", "LOCAL")
    storage = memory_storage()

    def put(name, content, changed):
        (drop / name).write_text(content)
        os.utime(drop / name, (changed, changed))

    put("a.csv", "id\n1\n", 1000)
    assert site.run(config, storage=storage).failed == {}
    ((loaded_at,),) = site.in_duck('select _sling_loaded_at from raw."drop"')
    put("a.csv", 'id\n"\n', 1000)  # a second look would refuse it
    put("moved.csv", "id\n2\n", loaded_at - 1000)
    put("tied.csv", "id\n3\n", loaded_at + 0.9)
    assert f"would skip {drop}/moved.csv, {drop}/tied.csv," in site.run(config, storage=storage).failed["raw.drop"]
    for name in ("moved.csv", "tied.csv"):
        os.utime(drop / name, (loaded_at + 1, loaded_at + 1))
    assert site.run(config, storage=storage).failed == {}
    assert site.in_duck('select id from raw."drop" order by id') == [(1,), (2,), (3,)]


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_reading_a_file_takes_the_same_memory_whatever_its_size(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(source_files, "_CHUNK", 1 << 14)  # so that both files have many

    def peak(rows):
        path = tmp_path / f"{rows}.{suffix}"
        records = [{"id": n, "price": n / 4} for n in range(rows)]
        path.write_text(json.dumps(records) if suffix == "json" else "".join(f"{n},{n / 4}\n" for n in range(rows)))
        tracemalloc.start()
        load = Load("", f"file://{path}", {"source_options": {"flatten": True}})
        assert source_files.contents(load, source_files.files_of(load, Endpoint("", {"type": "file"}))).profiles
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    small = peak(20_000)  # first, since it pays for imports
    assert peak(60_000) < 1.3 * small


def test_files_go_into_s3_and_come_back_with_their_odd_values(site, bucket, monkeypatch):
    monkeypatch.setenv("DUCKDB_USE_INSTALLED_EXTENSIONS", "true")
    site.change("create table zips (zip text)")
    site.change(f"insert into zips values {'(10001), ' * LATE}('01234')")
    resource = site.resource(None, SlingConnection(name="LAKE", type="s3", bucket=bucket.name, **bucket.keys))
    out = replication("main.zips main.books", "LAKE", defaults={"object": "out/{stream_table}.csv"})
    assert site.run(out, resource=resource).failed == {}
    assert bytes(bucket.store.get("out/books.csv").bytes()) == b"id,title\n1,Emma\n2,Ulysses\n3,Kim\n"

    bucket.store.put("bad/open.csv", b'id\n"1\n2\n')
    streams = {"out/*.csv": None, "s3://lake/bad/": {"object": "raw.bad"}}
    outcome = site.run(replication(streams, "DUCK", "LAKE", {"object": "raw.{stream_file_name}"}), resource=resource)
    assert (len(outcome.materialized), list(outcome.failed)) == (1, ["raw.bad"])
    assert "bad/open.csv: a quote in line 2" in outcome.failed["raw.bad"]
    assert site.in_duck("select min(zip), count(*) from raw.zips") == [("01234", LATE + 1)]
    assert bucket.keys["secret_access_key"] not in outcome.everything

    # Without keys in the connection, only Sling can sign in.
    for key in ("access_key_id", "secret_access_key"):
        monkeypatch.setenv(f"AWS_{key.upper()}", bucket.keys[key])
    place = {key: bucket.keys[key] for key in ("endpoint", "region")}
    resource = site.resource(None, SlingConnection(name="LAKE", type="s3", bucket=bucket.name, **place))
    config = replication({"out/z*": {"object": "raw.again", "update_key": "."}}, "DUCK", "LAKE")
    assert "once more, as text" in site.run(config, resource=resource).log
    assert site.in_duck("select min(zip), count(*) from raw.again") == [("01234", LATE + 1)]
    assert site.run(config, resource=resource).failed == {}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["PG", "DUCK"])
def test_a_time_that_has_gained_a_zone_is_refused_by_a_column_without_one(site, postgres, target):
    postgres.sql("create table shifts as select 1 as id, timestamp '2024-03-01 07:00' as at")
    config = replication({"public.shifts": {"mode": "incremental", "primary_key": "id"}}, target, "PG")
    assert [site.run(config, postgres).failed for _ in range(2)] == [{}, {}]
    postgres.sql("alter table shifts alter at type timestamptz")
    assert "which would change values" in site.run(config, postgres).failed["public.shifts"]
