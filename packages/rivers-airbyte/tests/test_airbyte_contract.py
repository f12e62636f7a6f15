import pytest
import rivers as rs

from rivers_airbyte import connection_assets
from rivers_integration_kit.testing import PluginContract, Scenario, materialize


class TestAirbyteContract(PluginContract):
    name = "airbyte"
    module = "rivers_airbyte"
    heavy_modules = ("dlt", "httpx")

    @pytest.fixture(autouse=True)
    def airbyte_server(self, server, make_airbyte):
        self.server, self.make_airbyte = server, make_airbyte

    def make_scenario(self, folder, secret):
        server = self.server
        server.secret = secret
        airbyte, key = self.make_airbyte(client_secret=secret), server.add_connection()
        connection = airbyte.get_connection(key)
        streams = server.connections[key]["configurations"]["streams"]
        trips = streams[1]

        def sabotage():
            """A job fails as a whole, so the one way to fail a single output is to switch its stream off."""
            streams.remove(trips)
            server.next_job = {"logs": [[f"signing in with {secret}"]]}

        return Scenario(
            assets=lambda **options: connection_assets(connection, **options),
            run=lambda context, airbyte: airbyte.sync_outputs(context),
            resource=airbyte,
            steady="boats",
            fragile="trips",
            writes=lambda name: sum(stream["name"] == name for job in server.jobs for stream in job.streams),
            sabotage=sabotage,
            repair=lambda: streams.append(trips),
        )

    def test_a_subset_writes_only_what_it_selected(self, scenario):
        """Airbyte can sync only a whole connection. What holds is that only the selection is recorded."""
        outcome = self.run(scenario, scenario.run, selection=["trips"])
        assert (set(outcome.materialized), outcome.failed) == ({"trips"}, {})
        assert (scenario.writes("boats"), scenario.writes("trips")) == (1, 1)

    def test_a_retry_runs_only_what_failed(self, scenario):
        """The second job writes every stream again. What holds is that a finished output keeps its first result."""

        def repair_on_failure(context, airbyte):
            try:
                yield from airbyte.sync_outputs(context)
            except Exception:
                scenario.repair()
                raise

        scenario.sabotage()
        outcome = self.run(scenario, repair_on_failure, retry=rs.RetryPolicy(max_retries=1))
        assert outcome.failed == {}
        assert "41" in outcome.materialized["boats"]["airbyte/job_id"]
        assert "42" in outcome.materialized["trips"]["airbyte/job_id"]
        assert (scenario.writes("boats"), scenario.writes("trips")) == (2, 1)

    def run(self, scenario, body, selection=None, **options):
        asset = scenario.assets(name="step", **options)(body)
        return materialize([asset], {"airbyte": scenario.resource}, selection=selection)
