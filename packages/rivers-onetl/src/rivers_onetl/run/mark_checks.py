"""Refuses a read in which a mark would pass over rows."""

import time
from datetime import datetime
from typing import Any

from onetl.connection.db_connection.jdbc_connection import JDBCConnection
from onetl.hwm import Window

from rivers_onetl.compat import spark_context
from rivers_onetl.errors import OnetlError
from rivers_onetl.plan.plan import Plan


def check_nulls(plan: Plan) -> None:
    """No window of a mark holds a row whose value is NULL."""
    reader = plan.reader
    options = {"options": reader.options} if isinstance(reader.connection, JDBCConnection) else {}
    found, _ = reader.connection.get_min_max_values(
        reader.source, Window("1"), reader.hint, plan.null_filter, **options
    )
    if found is not None:
        expression = plan.reader.hwm.expression
        raise OnetlError(
            f"Nothing was written: {plan.reader.source} has rows whose {expression} is NULL, and "
            f"{type(plan.strategy).__name__} would never read them. Follow an expression that has no NULL, or leave "
            f'them out on purpose with where="{expression} IS NOT NULL".'
        )


def check_time(plan: Plan) -> None:
    """onETL gets a timestamp in Python's time zone, and puts it into a query that is read in Spark's."""
    value: Any = getattr(getattr(plan.strategy, "hwm", None), "value", None)
    if not isinstance(value, datetime):
        return
    spark = plan.reader.connection.spark
    if isinstance(plan.reader.connection, JDBCConnection):
        setting, zone = "the JVM's user.timezone", spark_context.time_zone(spark, None)
    else:
        setting = "spark.sql.session.timeZone"
        zone = spark_context.time_zone(spark, spark.conf.get(setting))
    seasons = (int(time.time()) + days * 86_400 for days in (0, 182))
    if any(zone.getOffset(moment * 1000) != time.localtime(moment).tm_gmtoff * 1000 for moment in seasons):
        raise OnetlError(
            f"A mark on a timestamp would skip or repeat rows, because {setting} is {zone.getID()} and this "
            f"process's time zone is {time.tzname[0]}. Give them the same, such as with TZ={zone.getID()}."
        )
    # Between two batches either reading will do, since both take the same.
    is_last = not plan.batched or value == plan.strategy.stop
    if is_last and value.replace(fold=0).timestamp() < value.replace(fold=1).timestamp():
        raise OnetlError(
            f"The newest row's time, {value}, comes twice in the zone {zone.getID()}, so a mark there could skip rows. "
            "Run again when the source has a later row."
        )
