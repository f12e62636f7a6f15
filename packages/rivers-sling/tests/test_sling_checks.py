"""No check lapses: where our SQL cannot change a query or reach the staged rows, the source is looked at first."""

import json
import os
import random
import sqlite3
import zipfile

import pytest
from rivers.testing import memory_storage
from sling_site import replication

from rivers_sling import SlingConnection, SlingReplication, doctor_definitions
from rivers_sling.definition.connections import Endpoint, found_by_sling
from rivers_sling.plan import file_formats, known_rows
from rivers_sling.plan.loads import Load
from rivers_sling.run import source_files, source_sqlite


@pytest.fixture
def only_sling_reads(monkeypatch):
    """Local files stand in for those of a store that we cannot read."""

    def refuse(*_):
        raise source_files.Unreadable("they are elsewhere")

    monkeypatch.setattr(source_files, "files_of", refuse)


@pytest.mark.slow
def test_a_file_that_only_sling_can_read_gives_the_right_rows_or_names_its_fault(site, postgres, only_sling_reads):
    files = {
        "quote": 'id,note\n1,"open\n2,b\n',
        "extra": "id,note\n1,a\n\n2,b,c\n",
        "good": 'id,windows,unix\r\n"1","a\r\n\r\nل","x\ny"\r\n' + "2,NULL,d\r\n" * 1000 + '03,e,"f"',
    }
    for name, content in files.items():
        (site.folder / f"{name}.csv").write_bytes(content.encode())
    streams = {f"file://{site.folder}/{name}.csv": {"object": f"raw.{name}"} for name in files}
    failed = site.run(replication(streams, "PG", "LOCAL"), postgres).failed
    assert "a quote in line 2 is not closed" in failed.pop("raw.quote")
    assert ("line 4 has 3 fields" in failed.pop("raw.extra"), failed) == (True, {})
    ((rows,),) = postgres.sql("select json_agg(array[id, windows, unix] order by id) from raw.good where id <> '2'")
    assert json.loads(rows) == [["03", "e", "f"], ["1", "a\r\n\r\nل", "x\ny"]]


@pytest.mark.slow
def test_a_late_file_that_only_sling_can_list_fails_until_it_is_touched(site, postgres, only_sling_reads):
    (drop := site.folder / "drop").mkdir()
    streams = {f"file://{drop}/*.csv": {"object": "raw.dropped", "update_key": ".", "single": True}}
    config, storage = replication(streams, "PG", "LOCAL"), memory_storage()

    def put(number, changed):
        (drop / f"{number}.csv").write_text(f"id,note\n{number},a\n")
        os.utime(drop / f"{number}.csv", (changed, changed))
        return site.run(config, postgres, storage=storage).failed

    assert put(1, 1000) == {}
    assert f"would skip {drop}/2.csv," in put(2, 1000)["raw.dropped"]
    ((loaded_at,),) = postgres.sql("select _sling_loaded_at from raw.dropped")
    assert put(2, int(loaded_at) + 1) == {}
    assert postgres.sql("select id from raw.dropped order by id") == [("1",), ("2",)]


@pytest.mark.slow
def test_files_are_not_appended_again_where_sling_cannot_read_the_time_of_its_last_load(site):
    (site.folder / "a.csv").write_text("id,note\n1,a\n")
    config = replication({f"file://{site.folder}/a.csv": {"object": "main.a", "update_key": "."}}, source="LOCAL")
    assert site.run(config).failed == {}
    assert "would append every file again" in site.run(config).failed["main.a"]
    assert site.copied("select id from a") == [(1,)]


@pytest.mark.slow
def test_a_file_with_options_or_in_an_archive_is_checked_like_any_other(site):
    files = {
        "skipped.csv": ("Report\nid,note\n1,a\n", {"source_options": {"skip_lines": 1}}, "ignores skip_lines"),
        "changed.csv": ("id,note\n1,a,b\n", {"transforms": ["trim_space"]}, "line 2 has 3 fields"),
        "spaces.csv": ("id,note\n1,a\n  \n2,b\n", {}, "line 3 holds only spaces"),
        "titled.csv": ("Report,\n,\nid,note\n1,a\n", {}, "looks like a title"),
        "wide.csv": ("id||note\n1||a||b\n", {"source_options": {"delimiter": "||"}}, "line 2 has 3 fields"),
        "quote.zip": ('id,note\n1,"a\n2,b\n', {}, "a quote in line 2"),
        "phones.zip": ("id,phone\n1,+4915\n", {}, "would change the column phone"),
    }
    for name, (content, _, _) in files.items():
        (site.folder / name).write_text(content)
        if name.endswith(".zip"):
            with zipfile.ZipFile(site.folder / name, "w") as archive:
                archive.writestr("a.csv", content)
    streams = {f"file://{site.folder}/{name}": {"object": name[:-4], **own} for name, (_, own, _) in files.items()}
    outcome = site.run(replication(streams, source="LOCAL"))
    assert [cause in outcome.failed[name[:-4]] for name, (_, _, cause) in files.items()] == [True] * len(files)
    assert site.copied_tables() == set()


def workbook(path, rows):
    main, links = "http://schemas.openxmlformats.org/spreadsheetml/2006/main", "http://schemas.openxmlformats.org"
    cell = '<c r="{}{}" t="inlineStr"><is><t>{}</t></is></c>'.format
    lines = (
        f'<row r="{number}">{"".join(cell("AB"[place], number, one) for place, one in enumerate(row))}</row>'
        for number, row in enumerate(rows, 1)
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns="{main}" xmlns:r="{links}/officeDocument/2006/relationships">'
            '<sheets><sheet name="S" sheetId="1" r:id="r"/></sheets></workbook>',
        )
        archive.writestr(
            "xl/_rels/workbook.xml.rels",
            f'<Relationships xmlns="{links}/package/2006/relationships">'
            '<Relationship Id="r" Target="worksheets/sheet1.xml"/></Relationships>',
        )
        archive.writestr(
            "xl/worksheets/sheet1.xml", f'<worksheet xmlns="{main}"><sheetData>{"".join(lines)}</sheetData></worksheet>'
        )


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["we", "only sling"])
def test_a_late_odd_value_in_a_workbook_arrives(site, request, reader):
    if reader == "only sling":
        request.getfixturevalue("only_sling_reads")
    (site.folder / "books").mkdir()
    rows = [("zip", "price"), *[("12", "7")] * 1000, ("01234", "19.99")]
    workbook(site.folder / "books" / "a.xlsx", rows)
    workbook(site.folder / "lone.xlsx", [row[:1] for row in rows])
    streams = {
        f"file://{site.folder}/books/": {"object": "main.both"},
        f"file://{site.folder}/books/a.xlsx": {"object": "main.typed", "columns": {"price": "float"}},
        f"file://{site.folder}/lone.xlsx": {"object": "main.lone"},
    }
    assert site.run(replication(streams, source="LOCAL")).failed == {}
    for table in ("both", "typed"):
        assert site.copied(f"select zip, price from {table} where zip <> '12'") == [("01234", 19.99)]
    assert site.copied("select zip from lone where zip <> '12'") == [("01234",)]


@pytest.mark.slow
def test_a_query_of_a_csv_file_takes_its_types_from_every_row(site):
    (site.folder / "a.csv").write_text("zip,price\n" + "12,7\n" * 30_000 + "01234,19.99\n")
    own = {"object": "main.a", "sql": "select * from {stream_scanner} where price > 7"}
    assert site.run(replication({f"file://{site.folder}/a.csv": own}, source="LOCAL")).failed == {}
    assert site.copied("select zip, price from a") == [("01234", 19.99)]
    site.copied("create table narrow (zip integer, price real)")
    streams = {f"file://{site.folder}/a.csv": own | {"object": "main.narrow", "mode": "truncate"}}
    assert "narrow is integer" in site.run(replication(streams, source="LOCAL")).failed["main.narrow"]
    streams = {f"file://{site.folder}/a.csv": own | {"mode": "truncate"}}
    assert site.run(replication(streams, source="LOCAL")).failed == {}


@pytest.mark.slow
def test_a_table_in_mariadb_or_sqlite_never_rounds_a_value(site, postgres, mariadb):
    risky = {
        "whole": ("bigint", "19.99"),
        "cents": ("decimal(9,2)", "1.005::float8"),
        "zip": ("integer", "'01234'::text"),
        "day": ("date", "timestamp '2024-01-01 10:00'"),
        "second": ("datetime", "timestamp '2024-01-01 10:00:00.6'"),
        "fits": ("decimal(9,2)", "1.500"),
    }
    mariadb.sql("".join(f"create table t_{name} (v {kind});" for name, (kind, _) in risky.items()))
    streams = {f"t_{name}": {"sql": f"select {value} as v"} for name, (_, value) in risky.items()}
    resource = site.resource(postgres, SlingConnection(name="MY", url=mariadb.url), max_processes=1)
    into_mariadb = {"mode": "truncate", "object": f"{mariadb.database}.{{stream_name}}"}
    outcome = site.run(replication(streams, "MY", "PG", into_mariadb), resource=resource)
    assert (set(outcome.materialized), mariadb.sql("select v from t_fits")) == ({"t_fits"}, [("1.50",)])
    for name, (kind, _) in list(risky.items())[:-1]:
        assert f"t_{name} is {kind[:3]}" in outcome.failed[f"t_{name}"]

    for name in ("zips", "prices"):
        site.copied(f"create table {name} (v integer)")
    values = {"zips": "01234", "prices": "19.99", "long": "12345678901234567890.5"}
    for name, value in values.items():
        (site.folder / f"{name}.csv").write_text(f"id,v\n1,{value}\n")
    streams = {f"file://{site.folder}/{name}.csv": {"object": name, "mode": "truncate"} for name in values}
    outcome = site.run(replication(streams, source="LOCAL"))
    assert (set(outcome.materialized), site.copied("select v from prices")) == ({"prices"}, [(19.99,)])
    assert all(f"{name} is " in outcome.failed[name] for name in ("zips", "long"))


@pytest.mark.slow
def test_a_stream_whose_query_must_stay_is_looked_at_first(site, postgres):
    postgres.sql("""create table clock as select 1 as id, time '12:00' as v;
        create table ratio as select 1 as id, float8 'NaN' as v;
        create table fine as select 1 as id, 0.123456789 as v, null::time as unused, date '2024-01-01' as day""")
    own = {"mode": "full-refresh", "target_options": {"delete_missing": "hard"}}
    outcome = site.run(replication("public.clock public.ratio public.fine", "PG", "PG", own), postgres)
    assert "would change the values of the column v" in outcome.failed["public.clock"]
    assert "The column v holds NaN" in outcome.failed["public.ratio"]
    assert postgres.sql("select v from raw.fine") == [("0.123456789",)]


@pytest.mark.slow
def test_a_feature_that_sling_leaves_out_for_lack_of_a_licence_fails_its_stream(site):
    deleting = {"primary_key": "id", "target_options": {"delete_missing": "hard", "use_bulk": False}}
    streams = {"main.books": deleting, "main.loans": {"update_key": "id"}}
    failed = site.run(replication(streams, env={"SLING_STATE": "COPY/main.state"}), assets={"name": "a"}).failed
    assert "appends every row again" in failed["main.loans"]
    assert site.copied_tables() == set()
    assert "ignores delete_missing without a licence" in site.run(replication(streams)).failed["main.books"]


@pytest.mark.slow
def test_what_pythons_sqlite_cannot_read_is_looked_at_through_sling(site, monkeypatch):
    def unknown(*_):
        raise sqlite3.OperationalError("no such function")

    monkeypatch.setattr(source_sqlite, "columns_of", unknown)
    site.change(f"create table prices (v integer); insert into prices values {'(1), ' * 1000}(2.5)")
    assert site.run(replication("main.prices")).failed == {}
    assert site.copied("select max(v) from prices") == [(2.5,)]


@pytest.mark.slow
def test_a_duckdb_query_that_starts_with_from_keeps_its_values(site):
    site.in_duck("create table t as select 1 as a, 'x' as b")
    assert site.run(replication({"q": {"sql": "from t"}}, source="DUCK")).failed == {}
    assert site.copied("select a, b from q") == [(1, "x")]


def test_a_target_of_a_dbt_profile_has_a_type_so_that_it_is_checked(tmp_path):
    profile = "shop: {outputs: {dev: {type: postgres, host: \"{{ env_var('HOST') }}\"}}}"
    (tmp_path / "profiles.yml").write_text(profile)
    env = {"DBT_PROFILES_DIR": str(tmp_path), "HOST": "127.0.0.1"}
    assert found_by_sling("shop_dev", env, {}) == {"type": "postgres", "host": "127.0.0.1"}


@pytest.mark.slow
def test_doctor_tests_an_end_that_is_given_as_a_url(site, refused_port, monkeypatch):
    monkeypatch.setenv("INLINE_URL", f"postgresql://me:l0cal-Only-pw@127.0.0.1:{refused_port}/db")
    defined = SlingReplication(
        replication({"inline": {"sql": "select 1"}}, "${INLINE_URL}", f"sqlite://{site.library}")
    )
    findings = list(doctor_definitions({one.name: one.metadata for one in defined.output_defs}, {}))
    assert [(one.subject, one.ok) for one in findings] == [("source of inline", True), ("target of inline", False)]
    assert "l0cal-Only-pw" not in str(findings)


USUAL = [["12", "-7", "0"], ["1.25", "30.5"], ["2024-02-29", "2023-12-31"], ["2024-01-01 10:00:01"], ["a b"], ["true"]]
ODD = [
    *("012", "1.255", "1e5", "123456789012345678901", "2023-02-29", "2024-04-31", "2024-01-01T10:00:01Z", "x", "NULL"),
    *("2024-01-01 10:00:01.1234567", "\\N", "", "1,5", "a\nb", 'a"b', "1234567890123456789", "-0.5", "True", "{}"),
]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_skipping_the_pieces_of_a_file_that_hold_nothing_new_changes_no_finding(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(source_files, "_CHUNK", 60)
    monkeypatch.setattr(file_formats, "SAMPLE", 60)
    monkeypatch.setattr(file_formats, "_BATCH", 2)
    path, chance, matches, skipped = tmp_path / f"a.{suffix}", random.Random(1), known_rows._matches, []
    load = Load("", f"file://{path}", {"source_options": {"flatten": True}})

    def line(values):
        if suffix == "csv":
            return ",".join(one if one.isalnum() else '"{}"'.format(one.replace('"', '""')) for one in values)
        is_bare = [one.lstrip("-").replace(".", "").isdigit() and one[0] != "0" for one in values]
        a, b = (one if bare else json.dumps(one) for one, bare in zip(values, is_bare, strict=True))
        return f'{{"a": {a}, "in": {{"b": {b}}}}}'

    def found(is_known):
        monkeypatch.setattr(known_rows, "_matches", is_known)
        try:
            return source_files.contents(load, source_files.files_of(load, Endpoint("", {"type": "file"})))
        except ValueError as error:
            return str(error)

    for usual, odd in ((usual, odd) for usual in USUAL for odd in ODD):
        rows = [[chance.choice(usual), "7"] for _ in range(30)] + [[odd, "7"], [usual[0], "7"]]
        path.write_text("\n".join([*(["a,b"] if suffix == "csv" else []), *map(line, rows), ""]))
        assert found(lambda *given: skipped.append(matches(*given)) or skipped[-1]) == found(lambda *_: False), odd
    assert sum(skipped) > len(skipped) / 2


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"columns": {"*": "string"}}, {"transforms": ["trim_space"]}])
def test_flattened_json_keeps_its_values_under_a_type_for_all_columns_or_a_transform(site, keys):
    row = {"zip": "01234", "at": "2024-03-01T07:00:00+05:30"}
    (site.folder / "a.jsonl").write_text(f"{json.dumps(row | {'zip': '1'})}\n" * 1000 + json.dumps(row))
    stream = {"object": f"file://{site.folder}/a.csv", "source_options": {"flatten": True}, **keys}
    assert site.run(replication({f"file://{site.folder}/a.jsonl": stream}, "LOCAL", "LOCAL")).failed == {}
    assert set((site.folder / "a.csv").read_text().splitlines()[-1].split(",")) == set(row.values())
