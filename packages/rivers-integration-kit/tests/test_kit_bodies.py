"""Bodies that do more than pass one run's results on."""

import asyncio
import contextlib
import sys

import psutil
import pytest
import rivers as rs
from pydantic import BaseModel, SecretStr
from test_kit_steps import Vault, leave_alone, outputs, reader_of, tool

import rivers_integration_kit as kit
from rivers_integration_kit.process.iteration import Stopped
from rivers_integration_kit.testing import materialize


def test_a_later_command_that_leaves_a_failed_output_alone_does_not_make_it_succeed():
    def body(context):
        try:
            yield from tool(context, {"a": {}})
        finally:
            yield from leave_alone(context)

    outcome = materialize([kit.multi_asset(body, outputs("a", "b")), reader_of("a")])
    assert (set(outcome.materialized), outcome.observed, "a" in outcome.failed) == ({"b"}, {}, True)


def test_results_that_were_collected_first_give_one_verdict_for_each_output():
    def body(context):
        return [*leave_alone(context), *tool(context, {})]

    outcome = materialize([kit.multi_asset(body, outputs("a", "b"))])
    assert (set(outcome.materialized), outcome.observed) == ({"a", "b"}, {})


def collects(context):
    yield from list(tool(context, {"b": {}}))


def breaks_off(context):
    for result in tool(context, {}):
        yield result
        raise OSError


def fails_what_it_wrote(context):
    with kit.Ledger(context, ["a"], title="failed") as account:
        yield account.written("a")
    yield from tool(context, {"a": {}, "b": {}})


@pytest.mark.parametrize(
    ("run", "reason"),
    [(collects, "rows of a twice"), (breaks_off, "rows of b twice"), (fails_what_it_wrote, "would skip a")],
)
def test_no_retry_doubles_rows_or_hides_a_failure(run, reason):
    attempts = []

    def body(context):
        attempts.append(1)
        yield from run(context)

    outcome = materialize([kit.multi_asset(body, outputs("a", "b"), retry=rs.RetryPolicy())])
    assert (attempts, outcome.success) == ([1], False)
    assert reason in outcome.log


@pytest.mark.parametrize("shape", ["async_break", "async_sibling", "kept_iterator"])
def test_a_run_that_the_body_abandons_ends_before_the_step_does(shape):
    program = "import os, signal, time; signal.signal(2, signal.SIG_IGN); print(os.getpid()); time.sleep(60)"
    pids, tasks = [], []

    def run(context):
        with kit.Ledger(context, ["a"], title="failed") as account:
            for line in kit.Process([sys.executable, "-uc", program], grace=0.5):
                pids.append(int(line.raw))
                yield account.written("a")

    async def async_break(context):
        async for result in kit.Iteration(run(context)):
            yield result
            break

    async def async_sibling(context):
        async def sibling():
            with contextlib.suppress(Stopped):
                async for _ in kit.Iteration(run(context)):
                    pass

        tasks.append(asyncio.create_task(sibling()))
        while not pids:
            await asyncio.sleep(0.01)
        raise OSError

    def kept_iterator(context):
        results = kit.Iteration(run(context))
        yield next(results)
        raise OSError

    materialize([kit.multi_asset(locals()[shape], outputs("a"))])
    assert [psutil.pid_exists(pid) for pid in pids] == [False]


class Login(BaseModel):
    token: SecretStr = SecretStr("hunter-three")


def test_secrets_stay_out_of_what_the_body_itself_reports(executor):
    def body(context: rs.AssetExecutionContext[Login], vault: Vault):
        password = vault.password.get_secret_value()
        context.log.info(f"token {context.config.token.get_secret_value()}")
        for name in "ab":
            context.add_output_metadata({"registered": password})
            yield rs.Materialization(output_name=name, metadata={"own": password, "rows": 3}, data_version="v1")
        sys.exit(password)

    outcome = materialize([kit.multi_asset(body, outputs("a", "b", "c"))], {"vault": Vault()}, executor=executor)
    assert [set(outcome.materialized[name]) for name in "ab"] == [{"registered", "own", "rows"}] * 2
    assert outcome.repo.storage.get_latest_materialization("b").data_version == "v1"
    assert ("token ***" in outcome.log, "***" in outcome.failed["c"]) == (True, True)
    assert "hunter" not in outcome.everything


def test_the_copies_of_a_large_steps_error_are_bounded_and_its_log_has_every_reason():
    names = [f"table_{number}" for number in range(300)]

    def body(context):
        with kit.Ledger(context, names, title="failed") as account:
            for name in names:
                account.failed(name, f"reason of {name}: " + "x" * 2000)
        yield

    outcome = materialize([kit.multi_asset(body, outputs(*names))])
    assert sum(map(len, outcome.failed.values())) < 10_100_000
    assert "reason of table_0:" in outcome.failed["table_0"]
    assert "reason of table_299:" in outcome.log
