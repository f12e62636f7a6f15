"""The data versions that a step sees of other assets."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import rivers as rs
from rivers.testing import memory_storage

import rivers_integration_kit as kit
from rivers_integration_kit.testing import materialize

DAYS = rs.PartitionsDefinition.static_(["mon", "tue"])


class Mill:
    """A plain asset `flour`, and a step that looks at it."""

    def __init__(self, **options):
        self.storage, self.seen, self.gives = memory_storage(), [], []

        @rs.Asset(**options)
        def flour():
            if (version := self.gives.pop()) is None:
                raise OSError("the mill stopped halfway")
            return rs.Materialization(data_version=version)

        def bake(context):
            inputs = kit.Inputs(context)
            self.seen.append(inputs.versions(["flour"])["flour"].version)
            self.cleared = inputs.cleared(["bread"])
            yield rs.Materialization(output_name="bread")

        self.assets = [flour, kit.multi_asset(bake, [rs.AssetDef("bread", deps=[rs.AssetDef.dep("flour")])], **options)]

    def run(self, *gives, **options):
        self.gives += gives
        return materialize(self.assets, storage=self.storage, **options)


def test_a_step_sees_the_version_that_its_own_run_has_only_just_given():
    mill = Mill()
    assert mill.run("rye").success and mill.run("spelt").success
    assert mill.seen == ["rye", "spelt"]


def test_an_asset_whose_last_step_failed_has_no_version():
    mill = Mill()
    mill.run("rye")
    mill.run(None)
    mill.run(selection=["bread"])
    assert mill.seen == ["rye", None]


def test_the_version_of_one_partition_does_not_stand_for_the_table():
    mill = Mill(partitions_def=DAYS)
    mill.run("rye", partition="tue")
    mill.run("spelt", partition="mon", selection=["flour"])
    mill.run("rye", partition="tue")
    assert len({*mill.seen, None}) == 3


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_deleted_partition_is_told_of(is_cleared):
    mill = Mill(partitions_def=DAYS)
    mill.run("rye", partition="mon")
    if is_cleared:
        assert mill.run(action="mark_missing", selection=["bread"], partition="mon").success
    mill.run("rye", partition="tue")
    assert mill.cleared == ["bread"] * is_cleared


def test_a_run_that_waited_for_its_locks_and_then_died_makes_the_version_of_the_run_between_untrue():
    storage, before = memory_storage(), []

    def run(during=lambda ledger: None):
        def bake(context):
            with kit.Ledger(context, ["bread"], title="The oven failed") as ledger:
                before.append(ledger.version_before("bread"))
                during(ledger)
                yield ledger.written("bread")

        return materialize([kit.multi_asset(bake, [rs.AssetDef("bread")])], storage=storage).success

    def wait_and_die(ledger):
        with ThreadPoolExecutor() as other:
            assert other.submit(run).result()
        ledger.has_locks()
        raise OSError("no power")

    assert (run(), run(wait_and_die), run(), run()) == (True, False, True, True)
    assert [bool(version) for version in before] == [False, True, False, False, True]
