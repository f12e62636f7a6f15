import contextlib
import os

import dlt
import psycopg2
import rivers as rs

from rivers_dlt import DltSourceAssets


@dlt.resource(write_disposition="append")
def visits(since=dlt.sources.incremental("id", initial_value=0)):  # noqa: B008
    with contextlib.closing(psycopg2.connect(os.environ["WAREHOUSE"])) as source, source.cursor() as cursor:
        cursor.execute("SELECT id FROM visits WHERE id > %s AND (SELECT released())", [since.start_value])
        yield [{"id": number} for (number,) in cursor]


pipeline = dlt.pipeline("door", destination=dlt.destinations.postgres(os.environ["WAREHOUSE"]), dataset_name="raw")
repo = rs.CodeRepository(
    DltSourceAssets(visits, pipeline=pipeline).resource_assets(), default_executor=rs.Executor.kubernetes()
)
