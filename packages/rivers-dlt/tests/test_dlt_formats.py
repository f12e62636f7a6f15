"""The fast path into DuckDB gives the tables that plain dlt gives."""

import copy
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal

import dlt
import duckdb
import pyarrow as pa
import pytest
from dlt.common.data_types import DATA_TYPES
from dlt.common.wei import Wei
from dlt_site import Site, rows
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from rivers_dlt.run import formats

pytestmark = pytest.mark.slow

ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=5, minutes=30)), timezone(timedelta(hours=-8))])
# Without what sends a table as text. Hypothesis also draws the constants of whichever modules are imported.
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12).filter(
    lambda text: "-0" not in text and "u0000" not in text
)
KEYS = TEXT.filter(lambda text: "'" not in text)
INTEGERS = st.integers(-(2**63), 2**63 - 1)
MOMENTS = st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=ZONES)
NESTED = st.recursive(
    TEXT | INTEGERS | st.booleans() | st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=3
)
VALUES = {
    "text": TEXT,
    "double": st.floats().map(lambda number: number + 0.0),  # not -0.0, which goes as text
    "bool": st.booleans(),
    "timestamp": MOMENTS,
    "bigint": INTEGERS,
    "binary": st.binary(max_size=12),
    "json": st.dictionaries(KEYS, NESTED, max_size=2) | st.lists(NESTED, max_size=2),
    "decimal": st.decimals(-(10**18), 10**18, places=9),
    "wei": st.integers(-(10**37), 10**37).map(Wei),
    "date": st.dates(),
    "time": st.times(timezones=ZONES),
}
HINTS = {f"a_{kind}": {"data_type": kind} for kind in VALUES} | {"naive": {"data_type": "timestamp", "timezone": False}}
ROW = st.fixed_dictionaries(
    {f"a_{kind}": values for kind, values in VALUES.items()},
    optional={
        "naive": MOMENTS,
        "iso": MOMENTS.map(datetime.isoformat),
        "mixed": st.one_of(st.none(), *(VALUES[kind] for kind in ("text", "bigint", "bool", "binary"))),
        "items": st.lists(st.fixed_dictionaries({"at": MOMENTS, "blob": VALUES["binary"]}), max_size=2),
    },
)


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(formats, "WORTH_PARQUET", 0)


def tables_of(site):
    """Each table's column types and rows, but for the ids that dlt draws at random."""
    found = {}
    for (table,) in site.sql("SELECT table_name FROM duckdb_tables() WHERE table_name NOT LIKE '\\_dlt%' ESCAPE '\\'"):
        columns = [column[:3] for column in site.sql(f"DESCRIBE raw.{table}")]
        shown = ", ".join(f'"{name}"::VARCHAR' for name, *_ in columns if not name.startswith("_dlt"))
        found[table] = [columns, *site.sql(f"SELECT {shown} FROM raw.{table} ORDER BY ALL")]
    return found


def both_ways(folder, *loads):
    ours, theirs = Site(folder / "ours"), Site(folder / "theirs")
    for site in (ours, theirs):
        site.folder.mkdir()
    for make in loads:
        theirs.pipeline().run(make())
        ours.load(make)
    got, wanted = tables_of(ours), tables_of(theirs)
    assert got.keys() == wanted.keys() != set()
    for table, lines in wanted.items():
        for one, other in zip(got[table], lines, strict=True):
            assert one == other
    return ours


def test_the_property_covers_every_data_type():
    assert set(VALUES) == set(DATA_TYPES)


@pytest.mark.usefixtures("small_is_large")
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(ROW, min_size=25, max_size=25))
def test_tables_equal_those_of_plain_dlt(tmp_path_factory, data):
    def make():
        return [
            dlt.resource(copy.deepcopy(data), name="hinted", columns=HINTS),
            dlt.resource([{k: v for k, v in row.items() if k != "a_json"} for row in data], name="inferred"),
        ]

    ours = both_ways(tmp_path_factory.mktemp("property"), make)
    assert ours.formats("hinted") == ours.formats("inferred") == {"parquet"}


@pytest.mark.usefixtures("small_is_large")
def test_a_table_that_parquet_would_change_goes_as_text_and_no_other_does(tmp_path):
    late = datetime(2025, 3, 1, 23, 59, 59, 999_999)

    def make():
        def coarse(name, value, **hint):
            return dlt.resource([{"v": value}], name=name, columns={"v": hint})

        return [
            dlt.resource(rows(1, note="a\0b"), name="zero_byte"),
            dlt.resource(rows(1, notes=["a\0b"]), name="zero_byte_below"),
            dlt.resource(rows(1, change=-0.0), name="signed_zero"),
            coarse("spelled_zero", "-0.00", data_type="double"),
            dlt.resource(rows(1, sku="kiln-0", day="2025-01-01"), name="no_zero"),
            coarse("seconds", late, data_type="timestamp", timezone=False, precision=0),
            coarse("millis", late, data_type="timestamp", precision=3),
            coarse("clock", time(1, 2, 3, 456_789), data_type="time", precision=0),
            coarse("money", "12.5", data_type="decimal", precision=6, scale=2),
            coarse("tiny", 7, data_type="bigint", precision=8),
            coarse("document", '{"a":  1}', data_type="json"),
        ]

    ours = both_ways(tmp_path, make)
    assert ours.formats("zero_byte") == ours.formats("millis") == {"insert_values"}
    assert ours.formats("money") == ours.formats("no_zero") == ours.formats("document") == {"parquet"}


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (Decimal("0.1234567895"), {"data_type": "decimal"}),
        (0.1 + 0.2, {"data_type": "decimal", "precision": 6, "scale": 2}),
        (Wei("1.5"), {"data_type": "wei"}),
        (b"short", {"data_type": "binary", "precision": 16}),
    ],
)
def test_a_value_that_parquet_refuses_is_stored_as_plain_dlt_stores_it(tmp_path, value, hint):
    both_ways(tmp_path, lambda: dlt.resource([{"v": value}], name="odd", columns={"v": hint}))


@pytest.mark.usefixtures("small_is_large")
def test_a_column_whose_hint_has_changed_is_filled_as_plain_dlt_fills_it(tmp_path):
    def first():
        return [dlt.resource([{"v": value}], name=name) for name, value in (("words", "a"), ("whole", 1), ("same", 1))]

    def second():
        hinted = (("words", Decimal("1.5"), "decimal"), ("whole", 2.5, "double"), ("same", 2, "bigint"))
        return [dlt.resource([{"v": v}], name=name, columns={"v": {"data_type": kind}}) for name, v, kind in hinted]

    assert both_ways(tmp_path, first, second).formats("same") == {"parquet"}


@pytest.mark.usefixtures("small_is_large")
@pytest.mark.parametrize("folder", ["id=7", "o'hara"])
def test_the_name_of_the_pipelines_folder_does_not_get_into_rows_or_sql(site, folder):
    site.on(folder).load(dlt.resource(rows(1, 2), name="eggs"))
    assert site.column("eggs") == [1, 2]


@pytest.mark.usefixtures("small_is_large")
def test_a_key_with_a_quote_and_a_database_that_may_not_read_files_are_loaded(site, monkeypatch):
    monkeypatch.setenv("SCHEMA__NAMING", "duck_case")
    site.load(dlt.resource([{"hen's": [1]}], name="eggs"))
    assert site.column("eggs__hen's", "value") == [1]
    with duckdb.connect(site.file, config={"enable_external_access": False}) as connection:
        Site(site.folder, destination=dlt.destinations.duckdb(connection)).load(dlt.resource(rows(1), name="nests"))
    assert site.column("nests") == [1]


def test_only_large_loads_go_as_parquet_and_the_choice_is_not_stored(site):
    site.load(dlt.resource(rows(*range(5000), laid_by="a hen of the upper field"), name="eggs"))
    assert site.formats("eggs") == {"parquet"}
    assert "parquet" not in site.sql("SELECT schema FROM raw._dlt_version")[0][0]
    site.load(dlt.resource(rows(5000), name="eggs"))
    assert site.formats("eggs") == {"parquet", "insert_values"}
    assert site.column("eggs") == list(range(5001))


@pytest.mark.usefixtures("small_is_large")
def test_a_format_that_the_user_chose_stays(site, monkeypatch):
    site.load([dlt.resource(rows(1), name=chosen, file_format=chosen) for chosen in ("jsonl", "preferred")])
    site.load(dlt.resource(rows(1), name="by_run"), loader_file_format="insert_values")
    by_destination = dlt.destinations.duckdb(str(site.file), preferred_loader_file_format="jsonl")
    Site(site.folder, destination=by_destination).load(dlt.resource(rows(1), name="by_destination"))
    monkeypatch.setenv("NORMALIZE__DATA_WRITER__COERCE_TIMESTAMPS", "ms")
    site.load(dlt.resource(rows(1), name="with_settings"))
    assert site.formats("jsonl") == site.formats("by_destination") == {"jsonl"}
    assert site.formats("preferred") == site.formats("by_run") == site.formats("with_settings") == {"insert_values"}


def test_without_pyarrow_long_text_is_loaded_whole_in_short_statements(site, monkeypatch):
    monkeypatch.setattr(formats.importlib.util, "find_spec", lambda name, *_: None)
    notes = [f"{number};\n'{'x' * 500}';" for number in range(600)]
    site.load(dlt.resource([{"note": note} for note in notes], name="diary"))
    assert site.formats("diary") == {"insert_values"}
    assert site.column("diary", "note") == sorted(notes)


def test_arrow_tables_and_imported_files_are_counted(site):
    file = site.folder / "hens.jsonl"
    file.write_text('{"id": 1}\n{"id": 2}\n')

    @dlt.resource(columns={"id": {"data_type": "bigint"}})
    def hens():
        yield dlt.mark.with_file_import(str(file), "jsonl", 2)

    found = site.load([dlt.resource([pa.table({"id": [1, 2, 3]})], name="eggs"), hens])
    assert {name: each["dlt/rows_loaded"] for name, each in found.items()} == {"eggs": 3, "hens": 2}
    assert (site.column("eggs"), site.column("hens")) == ([1, 2, 3], [1, 2])


@pytest.mark.usefixtures("small_is_large")
def test_worker_processes_an_open_connection_and_a_merge_all_take_parquet(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMALIZE__WORKERS", "2")
    with duckdb.connect(tmp_path / "farm.duckdb") as connection:
        connection.execute("SET threads = 3")
        site = Site(tmp_path, destination=dlt.destinations.duckdb(connection))
        assert site.load(dlt.resource(rows(1, 2), name="eggs"))["eggs"]["dlt/rows_loaded"] == 2
        monkeypatch.delenv("NORMALIZE__WORKERS")
        site.load(dlt.resource(rows(2, 3), name="eggs", write_disposition="merge", primary_key="id"))
        assert connection.execute("SELECT current_setting('threads')").fetchall() == [(3,)]
    assert (site.formats("eggs") - {"sql"}, site.column("eggs")) == ({"parquet"}, [1, 2, 3])
