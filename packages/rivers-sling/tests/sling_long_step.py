"""A step whose query takes ten minutes: `sling_long_step.py URL in_process|parallel`."""

import sys

import rivers as rs
from sling_site import replication, step

from rivers_integration_kit.testing import materialize
from rivers_sling import SlingConnection, SlingReplication, SlingResource

# The columns are known at once, so only the load itself waits.
SLOW = {"sql": "select n from generate_series(1, 2) n where n = 1 or pg_sleep(600) is null"}

if __name__ == "__main__":
    executor = rs.Executor.in_process() if sys.argv[2] == "in_process" else rs.Executor.parallel(2)
    resource = SlingResource(connections=[SlingConnection(name="PG", url=sys.argv[1])])
    materialize(
        [step(SlingReplication(replication({"slow": SLOW}, "PG", "PG")))], {"sling": resource}, executor=executor
    )
