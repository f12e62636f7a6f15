import json
import os

import rivers as rs

from rivers_onetl import OnetlResource


@rs.Asset
def readings(context: rs.AssetExecutionContext, onetl: OnetlResource):
    from onetl.connection import Postgres
    from onetl.db import DBReader, DBWriter
    from onetl.strategy import IncrementalBatchStrategy

    database = Postgres(**json.loads(os.environ["LOGIN"]), spark=onetl.spark)
    reader = DBReader(connection=database, source="public.meter", hwm=DBReader.AutoDetectHWM(name="m", expression="id"))
    writer = DBWriter(connection=database, target="public.readings")
    return onetl.transfer(context, reader, writer, strategy=IncrementalBatchStrategy(step=60))


repo = rs.CodeRepository([readings], resources={"onetl": OnetlResource()}, default_executor=rs.Executor.kubernetes())
