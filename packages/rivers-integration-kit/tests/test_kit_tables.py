import pytest

import rivers_integration_kit as kit
from rivers_integration_kit import TableAddress


@pytest.mark.parametrize(
    "spellings",
    [
        [
            TableAddress("t", "raw", "wh", "postgres", "db"),
            TableAddress("T", "RAW", "wh", "postgresql+psycopg2", "DB.", "5432"),
            "db:5432/wh/raw.t",
        ],
        [
            TableAddress("t", None, "wh", "postgres", host)
            for host in ("localhost", "127.0.0.1", "[::1]", "/var/run/postgresql", None)
        ]
        + [TableAddress("t", "public", "wh", "postgres", "localhost", 5432)],
        [TableAddress("t", "dst", "src", "mariadb", "db"), TableAddress("t", None, "dst", "mysql", "db", 3306)],
    ],
)
def test_every_spelling_of_a_table_has_one_address(spellings):
    assert len(set(map(str, spellings))) == 1


def test_tables_that_differ_in_any_part_have_different_addresses():
    parts = {"name": "t", "schema": "raw", "database": "wh", "host": "db", "port": 5432}
    addresses = [TableAddress(engine="postgres", **parts | change) for change in [{}, *({key: "9"} for key in parts)]]
    assert len(set(map(str, addresses))) == len(addresses)


def test_an_address_gives_a_definitions_metadata():
    assert TableAddress("t", "raw", "wh").metadata() == {
        "table/database": "wh",
        "table/schema": "raw",
        "table/name": "t",
    }
    assert TableAddress("t", "raw", engine="duckdb").metadata()["duckdb/table"] == "t"


@pytest.mark.parametrize(
    ("key", "names", "named"),
    [
        ("2024-03-01", ["t_20240301"], True),
        ("2024-03-01", ["sales20240301"], True),
        ("2024-03-01", ["day_2024_03_01", "sales"], True),
        ("2024-03-01", ["/lake/year=2024/month=03/day=01"], True),
        ("2024-03-01", ["/lake/2024/03"], False),
        ("2024-03-01", ["t_202403011"], False),
        ("2024-03-01T05:00", ["/lake/2024-03-01T05:00"], True),
        ("1", ["/data/v1/sales"], False),
        ("1", ["sales_1"], True),
        ("us", ["raw.customers"], False),
        ("us", [None, "customers_US"], True),
        ("-", ["raw.sales"], False),
        ("day=2024-03-01|region=east", ["east", "t_20240301"], True),
        ("day=2024-03-01|region=east", ["t_20240301"], False),
    ],
)
def test_a_target_is_a_partitions_own_when_its_key_stands_there_as_words(key, names, named):
    assert kit.names_partition(key, *names) == named
