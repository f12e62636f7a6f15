"""The resource that holds the connections and runs replications."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from pydantic import Field, PositiveInt, field_validator
from pydantic_settings import SettingsConfigDict

import rivers_integration_kit as kit
from rivers_sling.definition.connections import Endpoint, SlingConnection, with_connections
from rivers_sling.definition.outputs import Outputs
from rivers_sling.errors import SlingError
from rivers_sling.run import probes
from rivers_sling.run.command import Command
from rivers_sling.run.locks import holding_files
from rivers_sling.run.prepare import environment, prepare
from rivers_sling.run.run import Run
from rivers_sling.run.secrets import mask_connection

FULL_REFRESH = kit.Action("full_refresh", "Load the table again from nothing.")
_NO_FILE = "Correct the path of a source. A target is created by its first load."


class SlingResource(kit.ToolResource):
    """Runs Sling.

    Attributes:
        connections: The connections. When not given, they are read from `SLING_CONNECTIONS`, as a JSON list.
        max_processes: How many Sling processes may share a run's streams, where that is safe. Each opens one
            connection to the source and one to the target. Also read from `SLING_MAX_PROCESSES`.
        timeout: Seconds that a Sling process may run. None is no limit. With either limit, each step of
            `stream_assets()` gets its own process. `SLING_TIMEOUT` stays Sling's own setting, in minutes.
        idle_timeout: Seconds that a Sling process may be silent. None is no limit, since Sling is silent while it
            streams a large table. Also read from `SLING_IDLE_TIMEOUT`.
    """

    model_config = SettingsConfigDict(env_prefix="SLING_")

    connections: list[SlingConnection] = Field(default_factory=list)
    max_processes: PositiveInt = 8

    @classmethod
    def settings_customise_sources(cls, settings_cls: Any, *args: Any, **sources: Any) -> Any:
        # SLING_TIMEOUT is Sling's own, and counts minutes.
        sources["env_settings"].env_vars.pop("sling_timeout", None)
        return super().settings_customise_sources(settings_cls, *args, **sources)

    @field_validator("connections")
    @classmethod
    def _each_name_once(cls, connections: list[SlingConnection]) -> list[SlingConnection]:
        names = [connection.name.upper() for connection in connections]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"the connection {twice[0]} is given twice (case does not tell names apart)")
        return connections

    def replicate(
        self,
        context: kit.Context,
        replication: Outputs,
        *,
        env: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> kit.Iteration[kit.Result]:
        """Run the selected streams, for the run's partition. Iterate the result with `for` or `async for`.

        Args:
            context: The step's context.
            replication: The `SlingReplication` that the step's outputs come from.
            env: Variables for this run, on top of the replication's `env`.
            mode: The mode of every stream for this run, such as `"full-refresh"`.

        Yields:
            A materialization for each stream that was written, and an observation for one that had nothing to write.

        Raises:
            ValueError: A variable is not set, or a stream would overwrite rows of others. Nothing was loaded.
            SlingError: A stream failed. Those that succeeded were yielded first.
        """
        return kit.Iteration(self._replicate(context, replication, env or {}, mode))

    def check(self) -> list[kit.Finding]:
        """Test every connection, and report on each. One that fails does not raise, and its secrets are masked."""
        masker = kit.Masker()
        masker.add_from(self.connections)
        environ = environment(masker)
        with kit.private_dir() as folder:
            return [
                self._check(connection, Command(folder, masker, self, environ, environ), masker)
                for connection in self.connections
            ]

    def _replicate(
        self,
        context: kit.Context,
        replication: Outputs,
        env: Mapping[str, Any],
        mode: str | None,
        *,
        is_shared: bool = False,
        refreshes: bool = False,
    ) -> Generator[kit.Result, None, None]:
        # One step may hold the outputs of several replications.
        outputs = {
            replication.streams[name].name: name for name in context.output_selection if name in replication.streams
        }
        if not outputs:
            context.log.info("None of the selected outputs belongs to this replication, so Sling does not run.")
            return
        with kit.Ledger(context, outputs.values(), title="Sling failed.", error=SlingError) as ledger:
            refreshes = refreshes or kit.action_of(context) == FULL_REFRESH.name
            plan = prepare(
                replication,
                outputs,
                self.connections,
                context,
                env=env,
                mode=mode,
                masker=ledger.masker,
                refreshes=refreshes,
            )
            with kit.private_dir() as folder:
                command = Command(folder, ledger.masker, self, plan.env, plan.settings)
                journal = kit.Journal(context)
                memory = None if is_shared else kit.memory_of(context)
                refreshed = [] if memory is None else memory.setdefault("sling/refreshed", [])
                discovered = replication._discovered
                run = Run(plan, outputs, command, ledger, journal, self.max_processes, is_shared, discovered, refreshed)
                yield from run.results()

    def _discover(self, replication: Outputs, wildcards: Sequence[str]) -> dict[str, list[str]]:
        """The tables or files of these wildcards."""
        if not wildcards:
            return {}
        masker = kit.Masker()
        masker.add_from(self.connections)
        plan = prepare(replication, (), self.connections, None, env={}, mode=None, masker=masker)
        with kit.private_dir() as folder, holding_files(plan.route.source):
            command = Command(folder, masker, self, plan.env, plan.settings)
            command.set_up(plan.route.source, plan.route.target)
            found = probes.matches(plan, wildcards, command)
        return {name: sorted(found.get(name, ())) for name in wildcards}

    def _check(self, connection: SlingConnection, command: Command, masker: kit.Masker) -> kit.Finding:
        try:
            endpoint = Endpoint(connection.name, kit.resolve(connection._properties(), masker, command.env))
            mask_connection(endpoint, masker)
            command.env = with_connections(command.env, [endpoint])
            if endpoint.file and not os.path.exists(endpoint.file):  # Sling would create it, and call that a success
                return kit.Finding(
                    connection.name, False, masker.mask(f"{endpoint.file} does not exist"), _NO_FILE, True
                )
            command.set_up(endpoint, endpoint)
            process = command.sling("conns", "test", connection.name.upper(), env=probes.AS_JSON)
            with holding_files(endpoint):
                answer = probes.answer_of(process)
            problem = None if answer.get("success") else answer.get("error") or probes.failure_of(process)
        except (ValueError, kit.ToolError) as error:
            problem = str(error)
        detail = masker.mask(problem.removeprefix("~ ")) if problem else "connected"
        return kit.Finding(connection.name, not problem, detail, "Correct the connection." if problem else "")
