"""A library's loans and their fines, from dlt into DuckDB. Run it twice: the second run loads nothing new."""

from pathlib import Path

import dlt
import pyarrow as pa
import rivers as rs
from rivers.integrations.duckdb import DuckDBIOHandler, DuckDBResource

from rivers_dlt import DltSourceAssets

WAREHOUSE = str(Path("library.duckdb").resolve())
LOANS = [
    {"id": 1, "title": "Middlemarch", "days_late": 0, "returned_at": "2026-02-02T10:15:00Z"},
    {"id": 2, "title": "Kindred", "days_late": 4, "returned_at": "2026-02-03T16:40:00Z"},
    {"id": 3, "title": "Solaris", "days_late": 1, "returned_at": "2026-02-05T09:05:00Z"},
]


@dlt.source
def library():
    since = dlt.sources.incremental("returned_at", initial_value="2026-01-01T00:00:00Z")

    @dlt.resource(primary_key="id", write_disposition="merge")
    def loans(returned=since):
        yield [loan for loan in LOANS if loan["returned_at"] >= returned.start_value]

    @dlt.transformer(data_from=loans, primary_key="loan_id", write_disposition="merge")
    def fines(page):
        yield [{"loan_id": loan["id"], "cents": 25 * loan["days_late"]} for loan in page if loan["days_late"]]

    return loans, fines


pipeline = dlt.pipeline("library", destination=dlt.destinations.duckdb(WAREHOUSE), dataset_name="desk")
library_assets = DltSourceAssets(library, pipeline=pipeline)
desk = library_assets.resource_assets(io_handler=DuckDBIOHandler(resource=DuckDBResource(database=WAREHOUSE)))


@rs.Asset
def owed(library_fines: pa.Table) -> rs.Materialization:
    cents = sum(library_fines["cents"].to_pylist())
    print(f"{cents} cents are owed")
    return rs.Materialization(metadata={"cents": cents})


repo = rs.CodeRepository(assets=[*desk, owed])

if __name__ == "__main__":
    repo.materialize()
