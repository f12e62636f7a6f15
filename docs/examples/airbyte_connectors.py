"""Two real Airbyte connectors load DuckDB, with no Airbyte server.

Each connector needs a virtual environment of its own, with Python 3.11:

    python3.11 -m venv faker && faker/bin/pip install airbyte-source-faker
    python3.11 -m venv file && file/bin/pip install airbyte-source-file
    python airbyte_connectors.py

It writes into the current folder. SOURCE_FAKER and SOURCE_FILE name the programs, if they are elsewhere.
"""

import os
from pathlib import Path

import dlt
import duckdb
import rivers as rs

from rivers_airbyte import connector_source
from rivers_dlt import DltSourceAssets

DATABASE, TIDES = Path("harbour.duckdb").absolute(), Path("tides.csv").absolute()
if not TIDES.exists():
    TIDES.write_text("Port,High water,Metres\nOban,06:12,3.9\nMallaig,06:31,4.8\nUig,07:05,5.1\n")

people = DltSourceAssets(
    connector_source(
        os.environ.get("SOURCE_FAKER", "faker/bin/source-faker"),
        {"count": 200, "seed": 7, "parallelism": 1, "always_updated": False},
        streams=["users", "purchases"],
    )
)
tides = DltSourceAssets(
    connector_source(
        os.environ.get("SOURCE_FILE", "file/bin/source-file"),
        {"dataset_name": "tides", "format": "csv", "url": str(TIDES), "provider": {"storage": "local"}},
    )
)
pipeline = dlt.pipeline(
    "harbour", destination=dlt.destinations.duckdb(str(DATABASE)), dataset_name="landing", pipelines_dir="pipelines"
)


@people.assets()
def load_people(context):
    yield from people.load(context, pipeline)


@tides.assets()
def load_tides(context):
    yield from tides.load(context, pipeline)


repo = rs.CodeRepository(assets=[load_people, load_tides])

if __name__ == "__main__":
    repo.materialize()
    with duckdb.connect(DATABASE) as database:
        for table in ("users", "purchases", "tides"):
            print(table, database.execute(f"SELECT count(*) FROM landing.{table}").fetchall()[0][0])
