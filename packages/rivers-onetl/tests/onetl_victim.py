"""A process to be killed. It runs one batched transfer for each point, and each stands still at its point.

They share a process because Spark takes long to start. The write itself is held up by a trigger in the database.
"""

import json
import os
import sys
import threading
import traceback
from pathlib import Path

import rivers as rs
from onetl.db import DBReader, DBWriter
from onetl.strategy import IncrementalBatchStrategy
from onetl_site import connect, resource

from rivers_integration_kit.testing import Postgres
from rivers_onetl.state.marks import Mark
from rivers_onetl.state.series import Series

POINTS = ["before_read", "after_read", "in_write", "after_write", "after_save", "before_release"]


def copy(onetl, db, point, transform=None):
    reader = DBReader(connection=db, source="public.sales", hwm=DBReader.AutoDetectHWM(name=point, expression="id"))
    writer, strategy = DBWriter(connection=db, target=f"public.{point}"), IncrementalBatchStrategy(step=2)
    return onetl.transfer(rs.AssetExecutionContext(point), reader, writer, strategy=strategy, transform=transform)


def main(folder, postgres):
    passed = []

    def reach(point, nth):
        if threading.current_thread().name == point:
            passed.append(point)
            if passed.count(point) == nth:
                (folder / point).touch()
                threading.Event().wait()

    def before(owner, method, point, nth):
        original = getattr(owner, method)
        setattr(owner, method, lambda *args, **options: reach(point, nth) or original(*args, **options))

    threading.excepthook = lambda failure: traceback.print_exception(failure.exc_value) or os._exit(1)
    before(Mark, "check", "before_read", 1)
    before(Mark, "write", "after_write", 2)
    before(DBReader, "run", "after_save", 2)
    before(Series, "rewrite", "before_release", 1)
    onetl = resource(folder, hwm_lease=3600, config={"spark.hadoop.lab.secret": "not-for-ps-Pa55"})
    db = connect(postgres, onetl)
    for point in POINTS:
        arguments = (onetl, db, point, lambda frame: reach("after_read", 2) or frame)
        threading.Thread(target=copy, args=arguments, name=point).start()
    sys.stdin.read()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Postgres(**json.loads(sys.argv[2])))
