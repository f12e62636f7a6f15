import rivers as rs

from rivers_sling import SlingConnection, SlingReplication, SlingResource

streams = {
    "public.kettles": {"object": "raw.kettles", "mode": "full-refresh"},
    "public.pours": {"object": "raw.pours", "mode": "snapshot"},
    "public.spouts": {"object": "raw.spouts", "mode": "full-refresh"},
}
replication = SlingReplication({"source": "PG", "target": "PG", "streams": streams})


@replication.assets()
def load(context, sling):
    yield from sling.replicate(context, replication)


repo = rs.CodeRepository(
    [load],
    resources={"sling": SlingResource(connections=[SlingConnection(name="PG", url="${WAREHOUSE}")])},
    default_executor=rs.Executor.kubernetes(),
    default_retry_policy=rs.RetryPolicy(max_retries=1),
)
