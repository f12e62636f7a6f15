"""A program as new users write it: run as a script, so that rivers pickles its steps for the workers."""

import os
import sys
from datetime import date

import dlt
import pydantic
import rivers as rs
from rivers.integrations.dlt import DltSourceAssets

from rivers_integration_kit.testing import materialize


class Hen(pydantic.BaseModel):
    id: int
    hatched: date


@dlt.resource(primary_key="id", write_disposition="merge", columns=Hen)
def hens(count=2, key: str = dlt.secrets.value, after=dlt.sources.incremental("id")):  # noqa: B008
    assert (key, os.getpid() != int(os.environ["MAIN"])) == ("corn", True)
    yield from ({"id": number, "hatched": "2025-01-01"} for number in range(count))


@dlt.transformer(data_from=hens, table_name=lambda row: "eggs")
def eggs(hen):
    yield {"id": hen["id"] * 10}


@dlt.source
def coop(perches: int = dlt.config.value):
    return hens, eggs, dlt.resource([{"id": perches}], name="perches")


@dlt.source
def pond(size=1):
    @dlt.resource(parallelized=True)
    def ducks():
        yield [{"id": number} for number in range(size)]

    return ducks


os.environ |= {"MAIN": str(os.getpid()), "KEY": "corn", "PERCHES": "4"}
destination = dlt.destinations.duckdb(f"{sys.argv[1]}/farm.duckdb")
pipeline = dlt.pipeline("farm", pipelines_dir=sys.argv[1], destination=destination, dataset_name="raw", progress="log")
from_instance, from_function = DltSourceAssets(coop()), DltSourceAssets(pond)


@from_instance.assets()
def first(context: rs.AssetExecutionContext):
    yield from from_instance.load(context, pipeline)


@from_function.assets()
def second(context: rs.AssetExecutionContext):
    yield from from_function.load(context, pipeline, pond(size=3))


outcome = materialize([first, second], executor=rs.Executor.parallel(2))
assert outcome.success, outcome.failed
