"""Loads a library's loans into DuckDB one day at a time, and in any order. It makes its files where it is run."""

import sqlite3
from datetime import datetime

import duckdb
import rivers as rs

from rivers_sling import SlingConnection, SlingReplication, SlingResource

replication = SlingReplication(
    {
        "source": "LIBRARY",
        "target": "DEPOT",
        "streams": {
            "main.loans": {"object": "raw.loans", "mode": "backfill", "primary_key": "id", "update_key": "lent_at"},
        },
    }
)
days = rs.PartitionsDefinition.daily(start=datetime(2024, 3, 1), end=datetime(2024, 3, 4))
sling = SlingResource(
    connections=[
        SlingConnection(name="LIBRARY", type="sqlite", instance="library.db"),
        SlingConnection(name="DEPOT", type="duckdb", instance="depot.duckdb"),
    ]
)
repo = rs.CodeRepository(assets=replication.stream_assets(partitions_def=days), resources={"sling": sling})

if __name__ == "__main__":
    sqlite3.connect("library.db").executescript("""
        create table if not exists loans (id integer primary key, lent_at timestamp);
        replace into loans values (1, '2024-03-01 09:30:00'), (2, '2024-03-02 00:00:00'), (3, '2024-03-03 00:00:00');
    """)
    for day in ("2024-03-02", "2024-03-01"):
        repo.materialize(partition_key=rs.PartitionKey.single(day))
        with duckdb.connect("depot.duckdb") as depot:
            print(f"After {day}:", [id for (id,) in depot.sql("select id from raw.loans order by id").fetchall()])
