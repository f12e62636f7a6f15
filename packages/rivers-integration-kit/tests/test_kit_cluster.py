"""The promises under rivers' Kubernetes executor. Most of a run is waiting, so all the stories begin together."""

import shutil
from pathlib import Path

import pytest

from rivers_integration_kit.testing.stories import side_by_side, until

pytestmark = pytest.mark.cluster


class Site:
    def __init__(self, cluster, database, image):
        self.cluster, self.sql = cluster, database.sql
        self.sql("CREATE TABLE holds (name text); CREATE TABLE starts (name text); CREATE TABLE rows (name text)")
        shutil.copy(Path(__file__).with_name("kit_pod_site.py"), image)
        env = {"WAREHOUSE": database.url}
        code = cluster.deploy(image, "kit_pod_site", env)
        self.start, self.storage = code.start, code.storage
        self.with_default_policy = cluster.deploy(image, "kit_pod_site", env | {"DEFAULT_RETRY": "1"})

    def count(self, table, name):
        return int(self.sql(f"SELECT count(*) FROM {table} WHERE name = '{name}'")[0][0])

    def hold(self, *names):
        self.sql("".join(f"INSERT INTO holds VALUES ('{name}');" for name in names))

    def release(self, *names):
        self.sql("".join(f"DELETE FROM holds WHERE name = '{name}';" for name in names))

    def queries(self, name):
        """The server processes in which the tool is being held up."""
        active = "SELECT pid FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'DO%'"
        return self.sql(f"{active} AND strpos(query, '''{name}''') > 0")

    def until_held(self, name):
        until(lambda: self.queries(name))

    def until_waiting(self, run, name):
        until(lambda: any("another step is writing it" in run.log(pod) for pod in run.pods(name)))


def a_step_is_a_first_process_with_no_privileges_and_a_read_only_image(site):
    run = site.start("surroundings")
    assert run.wait() == "Success"
    assert "1 65534 ['.', '/var/tmp']" in dict(run.events("Materialization")["surroundings"][0].metadata)["seen"]


def an_output_other_than_the_lead_fails_the_run(site):
    run = site.start("a1", "a2_broken", "a_reader")
    assert run.wait() == "Failure"
    assert "division by zero" in run.errors()["a2_broken"]
    assert "a1 finished, but is reported as failed" in run.errors()["a1"]
    assert site.count("starts", "a_reader") == 0


def a_dependent_waits_for_the_whole_pod_even_without_a_gate(site):
    site.hold("b2")
    run = site.start("b1", "b2", "b_reader")
    site.until_held("b2")
    assert site.count("rows", "b1") == 3
    assert run.events("StepSuccess") == {}
    site.release("b2")
    assert run.wait() == "Success"
    assert run.events("StepStart")["b_reader"][0].timestamp > run.events("Materialization")["b2"][0].timestamp


def a_steps_own_policy_is_not_multiplied_by_the_default_one(site):
    run = site.with_default_policy.start("c1_broken", "c2")
    assert run.wait() == "Failure"
    assert (site.count("starts", "c1_broken"), site.count("rows", "c2"), len(run.pods())) == (3, 3, 1)


def the_default_policys_new_pod_runs_only_what_is_unfinished(site):
    healed = site.with_default_policy.start("d1", "d2", "d3_flaky")
    broken = site.with_default_policy.start("e1_broken", "e2")
    assert (healed.wait(), len(healed.pods())) == ("Success", 2)
    assert [site.count("rows", name) for name in ("d1", "d2", "d3_flaky")] == [3, 3, 3]
    recorded = healed.events("Materialization")
    assert {name: len(events) for name, events in recorded.items()} == {"d1": 1, "d2": 1, "d3_flaky": 1}
    assert dict(recorded["d1"][0].metadata) == dict(recorded["d2"][0].metadata)
    staleness = site.with_default_policy.storage.compute_staleness()
    assert {staleness[name][0] for name in recorded} == {"UpToDate"}

    assert broken.wait() == "Failure"
    assert (site.count("starts", "e1_broken"), site.count("rows", "e2")) == (2, 3)
    assert list(broken.errors()) == ["e1_broken"]


def cancelling_the_run_interrupts_the_tool_and_records_nothing(site):
    names = ["f_cancelled", "f_cancelled_async"]
    site.hold(*names)
    run = site.start(*names)
    until(lambda: all(map(site.queries, names)))
    pods = run.pods()
    run.cancel()
    # Only an interrupt cancels the query. After a kill, the server would go on with it.
    until(lambda: not any(map(site.queries, names)))
    until(lambda: all(map(site.cluster.kubelet.has_ended, pods)))
    assert run.wait() == "Cancelled"
    assert run.events("Materialization") == {}


def a_pod_that_is_cancelled_while_it_loads_its_definitions_starts_no_tool(site):
    run = site.start("m_slow_to_load")
    [pod] = until(lambda: [pod for pod in run.pods() if "still loading" in run.log(pod)])
    run.cancel()
    until(lambda: site.cluster.kubelet.has_ended(pod))
    assert "missed SIGTERM" in run.log(pod)
    assert (run.wait(), site.count("starts", "m_slow_to_load")) == ("Cancelled", 0)


def a_killed_pod_is_retried_only_where_that_is_safe(site):
    site.hold("g3_replacing", "h2")
    run = site.start("g1", "g2", "g3_replacing", "h1", "h2")
    until(lambda: site.queries("g3_replacing") and site.queries("h2") and "g2" in run.events("StepSuccess"))
    for pod in run.pods():
        run.kill(pod)
    until(lambda: site.count("starts", "g3_replacing") == 2)
    site.release("g3_replacing", "h2")
    assert run.wait() == "Failure"
    assert sorted(run.events("Materialization")) == ["g1", "g2", "g3_replacing"]
    assert [site.count("starts", name) for name in ("g1", "g2", "h1", "h2")] == [1, 1, 1, 1]
    assert "Not retrying: another attempt could write the rows of h2 twice" in run.errors()["h2"]


def a_pod_that_is_evicted_frees_its_table_and_one_that_is_killed_loses_it(site):
    name, storage = "i_shared_replacing", site.storage
    site.hold(name)
    run = site.start(name)
    site.until_held(name)
    [evicted] = run.pods()
    [first] = storage.get_pool_slot_holders(f"writer of {name}")
    run.evict(evicted)
    until(lambda: site.cluster.kubelet.has_ended(evicted))
    assert first.run_id not in [holder.run_id for holder in storage.get_pool_slot_holders(f"writer of {name}")]
    until(lambda: site.count("starts", name) == 2)
    run.kill(run.pods()[-1])
    site.release(name)
    assert run.wait() == "Success"
    assert site.count("starts", name) == 3


def two_runs_take_turns_on_one_table(site):
    site.hold("j_shared_by_one", "j_neighbour")
    first = site.start("j_shared_by_one", "j_neighbour")
    site.until_held("j_shared_by_one")
    site.release("j_neighbour")  # when a pod ends, rivers frees all the slots of its run
    until(lambda: any(map(site.cluster.kubelet.has_ended, first.pods("j_neighbour"))))
    second = site.start("j_shared_by_two")
    site.until_waiting(second, "j_shared_by_two")
    assert site.count("starts", "j_shared_by_two") == 0
    site.release("j_shared_by_one")
    assert (first.wait(), second.wait()) == ("Success", "Success")


def steps_in_the_runs_own_pod_stop_cleanly_and_resume_safely(site):
    names = ["k_appending", "k_replacing", "k_shared_replacing"]
    site.hold(*names)
    run = site.start(*names)
    until(lambda: all(map(site.queries, names)))
    run.evict(run.pod)
    until(lambda: not any(map(site.queries, names)))
    site.release(*names)
    run.launch()
    assert (run.wait(), run.pods()) == ("Failure", [])
    assert sorted(run.events("Materialization")) == names[1:]
    assert "could write the rows of k_appending twice" in run.errors()["k_appending"]


def bad_data_shows_as_missing_and_stops_a_later_runs_pod(site):
    names = ["l_spoiling", "l_spoiling_here"]
    assert site.start(*names).wait() == "Success"
    spoiling = site.start(*names)
    assert spoiling.wait() == "Failure"
    until(lambda: {site.storage.compute_staleness()[name][0] for name in names} == {"Missing"})
    reading = site.start("l_reader")
    assert reading.wait() == "Failure"
    assert f"l_spoiling_here, since run {spoiling.id}" in reading.errors()["l_reader"]


STORIES = [
    a_pod_that_is_evicted_frees_its_table_and_one_that_is_killed_loses_it,
    a_killed_pod_is_retried_only_where_that_is_safe,
    two_runs_take_turns_on_one_table,
    an_output_other_than_the_lead_fails_the_run,
    a_dependent_waits_for_the_whole_pod_even_without_a_gate,
    a_steps_own_policy_is_not_multiplied_by_the_default_one,
    the_default_policys_new_pod_runs_only_what_is_unfinished,
    cancelling_the_run_interrupts_the_tool_and_records_nothing,
    a_pod_that_is_cancelled_while_it_loads_its_definitions_starts_no_tool,
    bad_data_shows_as_missing_and_stops_a_later_runs_pod,
    steps_in_the_runs_own_pod_stop_cleanly_and_resume_safely,
    a_step_is_a_first_process_with_no_privileges_and_a_read_only_image,
]


@pytest.fixture(scope="module")
def stories(request, cluster, shared_postgres, tmp_path_factory):
    site = Site(cluster, shared_postgres.new_database(), tmp_path_factory.mktemp("image"))
    with side_by_side(request, lambda: site) as started:
        yield started


@pytest.mark.parametrize("story", STORIES)
def test_in_pods(stories, story):
    stories[story].result()
