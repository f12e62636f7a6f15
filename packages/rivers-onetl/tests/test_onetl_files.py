import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import rivers as rs
from etl_entities.hwm import FileListHWM, FileModifiedTimeHWM
from onetl.file import FileDownloader, FileMover, FileUploader
from onetl.file.filter import Glob
from onetl.file.limit import MaxFilesCount
from onetl.strategy import IncrementalBatchStrategy, IncrementalStrategy, SnapshotStrategy, StrategyManager
from onetl_site import as_asset, contents, facts, fill, resource, run

import rivers_integration_kit as kit
from rivers_integration_kit.testing import materialize, wait_until
from rivers_onetl import OnetlResource

TEN = {f"{number}.csv": f"row {number}\n" for number in range(10)}


def downloader(ftp, target, **settings):
    return FileDownloader(connection=ftp.connection(), source_path="/", local_path=target, **settings)


def fetch_new(onetl, operation, **options):
    return run(onetl, lambda c: onetl.transfer_files(c, operation, strategy=IncrementalStrategy()), **options)


def test_files_go_up_are_moved_and_come_down_over_sftp_with_their_options(onetl, sftp, tmp_path):
    connection, (out, up, moved, down) = sftp.connection(), (tmp_path / name for name in ("out", "up", "moved", "down"))
    fill(out, {"a.csv": "12345", "deep/b ü.csv": "123", "notes.txt": "1"})

    def transfer(operation, **options):
        return facts(run(onetl, lambda context: onetl.transfer_files(context, operation, **options)))

    sent = transfer(FileUploader(connection=connection, local_path=out, target_path=up, options={"delete_local": True}))
    assert (sent["onetl/files_transferred"], sent["onetl/bytes_transferred"], contents(out)) == (3, 9, {})

    shifted = transfer(FileMover(connection=connection, source_path=up, target_path=moved, filters=[Glob("*.csv")]))
    assert (shifted["onetl/files_transferred"], shifted["onetl/bytes_transferred"]) == (2, 8)
    assert contents(up) == {"notes.txt": "1"}

    fill(down, {"a.csv": "mine"})
    options = FileDownloader.Options(if_exists="ignore", delete_source=True, workers=2)
    got = transfer(FileDownloader(connection=connection, source_path=moved, local_path=down, options=options))
    assert (got["onetl/files_transferred"], got["onetl/files_skipped"]) == (1, 1)
    assert json.loads(got["onetl/skipped"]) == [str(moved / "a.csv")]
    assert (contents(down), contents(moved)) == ({"a.csv": "mine", "deep/b ü.csv": "123"}, {"a.csv": "12345"})

    replace = FileDownloader(connection=connection, local_path=down, options={"if_exists": "replace_entire_directory"})
    transfer(replace, files=[up / "notes.txt"])
    assert contents(down) == {"notes.txt": "1"}


def test_an_sftp_host_whose_key_is_unknown_is_refused(onetl, sftp):
    (sftp.home / ".ssh/known_hosts").unlink()
    [finding] = onetl.check(sftp.connection())
    assert not finding.ok
    assert "not found in known_hosts" in finding.detail


def test_each_run_fetches_only_new_files_under_any_executor(onetl, ftp, tmp_path, executor):
    def body(context):
        operation = downloader(ftp, tmp_path / "in", hwm=FileListHWM(name="drop"))
        return onetl.transfer_files(context, operation, strategy=IncrementalStrategy())

    for name, total in (("a.csv", 1), ("b.csv", 2)):
        fill(ftp.root, {name: name})
        found = facts(materialize([as_asset(body)], {"onetl": onetl}, executor=executor))
        assert (found["onetl/files_transferred"], found["onetl/hwm"]) == (1, f"{total} files")
    assert contents(tmp_path / "in") == {"a.csv": "a.csv", "b.csv": "b.csv"}


@pytest.mark.parametrize("if_exists", ["error", "ignore", "replace_file"])
@pytest.mark.parametrize("kind", [FileListHWM, FileModifiedTimeHWM])
def test_one_failed_file_of_ten_fails_the_step_and_comes_with_the_next_run(onetl, ftp, tmp_path, kind, if_exists):
    fill(ftp.root, TEN)
    os.utime(ftp.root / "3.csv", (0, (ftp.root / "3.csv").stat().st_mtime - 3600))
    operation = downloader(ftp, tmp_path / "in", hwm=kind(name="drop"), options={"if_exists": if_exists})
    ftp.broken.add("3.csv")
    failure = fetch_new(onetl, operation).failed["copy"]
    assert "1 of 10 files failed" in failure
    assert "/3.csv: FileSizeMismatchError" in failure
    assert contents(tmp_path / "in") == {name: text for name, text in TEN.items() if name != "3.csv"}

    ftp.broken.clear()
    facts(fetch_new(onetl, operation))
    assert contents(tmp_path / "in") == TEN
    last = facts(fetch_new(onetl, operation))
    assert (last["onetl/files_transferred"], last["onetl/files_skipped"]) == (0, 0)


def test_after_a_kill_in_the_middle_of_a_file_the_next_run_completes_the_folder(onetl, ftp, tmp_path):
    fill(ftp.root, TEN)
    ftp.stalled.add("5.csv")
    program = f"""
import rivers as rs
from test_onetl_files import FileListHWM, IncrementalStrategy, Path, downloader, resource
from onetl_site import Ftp
folder, ftp = Path({str(tmp_path)!r}), Ftp({ftp.port}, None, None, None)
operation = downloader(ftp, folder / "in", hwm=FileListHWM(name="drop"))
resource(folder).transfer_files(rs.AssetExecutionContext("copy"), operation, strategy=IncrementalStrategy())
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parent) as victim:
        wait_until(lambda: not ftp.stalled or victim.poll())
        victim.kill()
    assert (len(list(tmp_path.glob("in/*.csv"))), onetl.read_mark("drop")) == (5, None)
    outcome = fetch_new(onetl, downloader(ftp, tmp_path / "in", hwm=FileListHWM(name="drop")))
    assert (facts(outcome)["onetl/files_transferred"], facts(outcome)["onetl/files_skipped"]) == (5, 5)
    assert "The last run with the mark drop died" in outcome.log
    assert (contents(tmp_path / "in"), len(onetl.read_mark("drop").value)) == (TEN, 10)


def test_a_file_that_is_already_there_is_taken_over_only_if_it_is_the_same(onetl, ftp, tmp_path):
    fill(ftp.root, {"same.csv": "abc", "other.csv": "abc", "new.csv": "abc"})
    fill(tmp_path / "in", {"same.csv": "abc", "other.csv": "xyz"})
    operation = downloader(ftp, tmp_path / "in", hwm=FileListHWM(name="drop"), options={"delete_source": True})
    assert "1 of 3 files failed:\n/other.csv: FileExistsError" in fetch_new(onetl, operation).failed["copy"]
    assert sorted(map(str, onetl.read_mark("drop").value)) == ["/new.csv", "/same.csv"]
    assert contents(ftp.root) == {"other.csv": "abc"}
    assert contents(tmp_path / "in") == {"same.csv": "abc", "other.csv": "xyz", "new.csv": "abc"}


def test_a_limit_spreads_the_files_over_several_runs(onetl, ftp, tmp_path):
    fill(ftp.root, TEN)
    operation = downloader(ftp, tmp_path / "in", hwm=FileListHWM(name="drop"), limits=[MaxFilesCount(4)])
    assert [facts(fetch_new(onetl, operation))["onetl/files_transferred"] for _ in range(3)] == [4, 4, 2]
    assert contents(tmp_path / "in") == TEN


def test_failed_uploads_moves_and_missing_files_are_named(onetl, ftp, tmp_path):
    fill(tmp_path / "out", {"a.csv": "new", "b.csv": "new"})
    fill(ftp.root, {"up/a.csv": "old", "done/b.csv": "old"})
    upload = FileUploader(connection=ftp.connection(), local_path=tmp_path / "out", target_path="/up")
    failure = run(onetl, lambda c: onetl.transfer_files(c, upload, files=["a.csv", "b.csv", "c.csv"])).failed["copy"]
    assert "a.csv: FileExistsError" in failure
    assert "c.csv: it does not exist" in failure
    move = FileMover(connection=ftp.connection(), source_path="/up", target_path="/done")
    assert "/up/b.csv: FileExistsError" in run(onetl, lambda c: onetl.transfer_files(c, move)).failed["copy"]
    assert contents(ftp.root) == {"done/a.csv": "old", "done/b.csv": "old", "up/b.csv": "new"}


def test_half_an_upload_is_not_skipped_as_a_file_that_is_there(onetl, ftp, tmp_path):
    fill(tmp_path / "out", {"deep/half.csv": "abcdef", "other.csv": "abcdef", "whole.csv": "abc"})
    fill(ftp.root, {"up/deep/half.csv": "abc", "up/other.csv": "xyz", "up/whole.csv": "abc"})
    places = {"local_path": tmp_path / "out", "target_path": "/up"}
    upload = FileUploader(connection=ftp.connection(), **places, options={"if_exists": "ignore"})
    failure = run(onetl, lambda context: onetl.transfer_files(context, upload)).failed["copy"]
    assert "1 of 3 files failed" in failure
    assert "half.csv: the server has only its first part" in failure


def test_a_partition_replaces_only_a_folder_of_its_own(onetl, ftp, tmp_path):
    fill(ftp.root, {"a.csv": "1"})

    def replace(folder):
        operation = downloader(ftp, tmp_path / folder, options={"if_exists": "replace_entire_directory"})
        ports = rs.PartitionsDefinition.static_(["oban"])
        return run(onetl, lambda c: onetl.transfer_files(c, operation), partition="oban", partitions_def=ports)

    assert "would delete the others" in replace("in").failed["copy"]
    assert facts(replace("in/oban"))["onetl/files_transferred"] == 1


def test_steps_that_overlap_in_one_process_each_use_their_own_mark(onetl, ftp, tmp_path):
    both_inside = threading.Barrier(2, timeout=120)

    class Meeting(Glob):
        def match(self, path):
            both_inside.wait()
            return super().match(path)

    def fetch(name):
        operation = downloader(ftp, tmp_path / name, hwm=FileListHWM(name=name), filters=[Meeting(f"{name}.*")])
        onetl.transfer_files(rs.AssetExecutionContext(name), operation, strategy=IncrementalStrategy())

    fill(ftp.root, {"left.csv": "l", "right.csv": "r"})
    with ThreadPoolExecutor() as threads:
        list(threads.map(fetch, ["left", "right"]))
    for name in ("left", "right"):
        assert list(map(str, onetl.read_mark(name).value)) == [f"/{name}.csv"]
    assert type(StrategyManager.get_current()) is SnapshotStrategy
    with IncrementalStrategy() as users_own:
        assert StrategyManager.get_current() is users_own


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mark_that_onetl_names_after_the_host_is_found_from_another_host(onetl, ftp, tmp_path, monkeypatch):
    fill(ftp.root, TEN)
    counts = []
    for host in ("pod-1", "pod-2"):
        monkeypatch.setattr("socket.getfqdn", lambda *_, host=host: host)
        operation = downloader(ftp, tmp_path / "in", hwm_type="file_list")
        assert operation.hwm.name.endswith(host)
        counts.append(facts(fetch_new(onetl, operation))["onetl/files_transferred"])
    assert counts == [10, 0]


def test_a_new_target_is_refused_until_the_user_says_what_it_should_get(onetl, ftp, tmp_path):
    def fetch(folder, **options):
        operation = downloader(ftp, tmp_path / folder, hwm=FileListHWM(name="drop"))
        outcome = run(onetl, lambda c: onetl.transfer_files(c, operation, strategy=IncrementalStrategy(), **options))
        return outcome.failed.get("copy") or sorted(contents(tmp_path / folder))

    fill(ftp.root, {"a": "1"})
    assert fetch("first") == ["a"]
    fill(ftp.root, {"b": "2"})
    assert f"{tmp_path / 'rolled'} would lack that" in fetch("rolled")
    assert fetch("rolled", rolling_target=True) == ["b"]
    fill(ftp.root, {"c": "3"})
    onetl.set_mark(onetl.read_mark("drop"))
    assert fetch("moved") == ["c"]
    onetl.reset_mark("drop")
    assert fetch("filled") == ["a", "b", "c"]


def test_a_second_asset_cannot_use_the_mark_of_the_first(onetl, ftp, tmp_path):
    fill(ftp.root, TEN)
    facts(fetch_new(onetl, downloader(ftp, tmp_path / "one", hwm=FileListHWM(name="drop"))))
    second = fetch_new(onetl, downloader(ftp, tmp_path / "two", hwm=FileListHWM(name="drop")), name="twin")
    assert "The mark drop belongs to the asset copy" in second.failed["twin"]
    renamed = fetch_new(onetl, downloader(ftp, tmp_path / "one", hwm=FileListHWM(name="drop")), name="renamed")
    assert facts(renamed, "renamed")["onetl/files_transferred"] == 0


@pytest.mark.parametrize(
    ("settings", "strategy", "message"),
    [
        ({"options": {"if_exists": "replace_entire_directory"}}, IncrementalStrategy(), "would delete the earlier"),
        ({"hwm": FileModifiedTimeHWM(name="m"), "limits": [MaxFilesCount(1)]}, IncrementalStrategy(), "older files"),
        ({}, IncrementalBatchStrategy(step=1), "do not come in batches"),
        ({}, None, "needs strategy="),
        ({"hwm": None}, IncrementalStrategy(), "has none"),
    ],
)
def test_what_would_lose_files_is_refused_before_anything_is_written(onetl, ftp, tmp_path, settings, strategy, message):
    fill(ftp.root, TEN)
    fill(tmp_path / "in", {"earlier.csv": "kept"})
    operation = downloader(ftp, tmp_path / "in", **{"hwm": FileListHWM(name="m")} | settings)
    with pytest.raises(ValueError, match=message):
        onetl.transfer_files(rs.AssetExecutionContext("copy"), operation, strategy=strategy)
    assert contents(tmp_path / "in") == {"earlier.csv": "kept"}


def test_a_move_that_would_delete_its_own_source_is_refused(onetl, ftp):
    fill(ftp.root, {"up/in/a.csv": "1"})
    for source, files, target, if_exists in [
        ("/up/in", None, "/up", "replace_entire_directory"),
        ("/up/in", None, "/up/in", "replace_file"),
        (None, ["/up/in/a.csv"], "/up/in", "replace_file"),
    ]:
        options = {"if_exists": if_exists}
        move = FileMover(connection=ftp.connection(), source_path=source, target_path=target, options=options)
        with pytest.raises(ValueError, match="also the source or holds it"):
            onetl.transfer_files(rs.AssetExecutionContext("copy"), move, files=files)
    assert contents(ftp.root) == {"up/in/a.csv": "1"}


def test_a_folder_that_an_empty_source_did_not_replace_gets_no_materialization(onetl, ftp, tmp_path, executor):
    (ftp.root / "empty").mkdir()
    fill(tmp_path / "in", {"old.csv": "1"})

    def replace(folder):
        def body(context):
            options = {"if_exists": "replace_entire_directory"}
            settings = {"source_path": "/empty", "local_path": tmp_path / folder, "options": options}
            return onetl.transfer_files(context, FileDownloader(connection=ftp.connection(), **settings))

        return as_asset(body, folder)

    outcome = materialize([replace("in"), replace("bare")], {"onetl": onetl}, executor=executor)
    assert list(outcome.materialized) == ["bare"]
    assert "the source has no files" in outcome.failed["in"]


def test_a_multi_asset_must_name_a_selected_output(onetl, ftp, tmp_path):
    context = rs.AssetExecutionContext("step", is_multi_asset=True, output_selection=["a"])
    with pytest.raises(ValueError, match="output='a'"):
        onetl.transfer_files(context, downloader(ftp, tmp_path / "in"))
    with pytest.raises(ValueError, match="did not select 'b'"):
        onetl.transfer_files(context, downloader(ftp, tmp_path / "in"), output="b")


def test_a_timeout_ends_a_file_transfer(ftp, tmp_path):
    fill(ftp.root, TEN)
    onetl = resource(tmp_path, timeout=1e-6)
    outcome = run(onetl, lambda context: onetl.transfer_files(context, downloader(ftp, tmp_path / "in")))
    assert "its timeout of" in outcome.failed["copy"]
    assert contents(tmp_path / "in") == {}
    patient = resource(tmp_path, timeout=600)
    facts(run(patient, lambda context: patient.transfer_files(context, downloader(ftp, tmp_path / "in"))))
    assert contents(tmp_path / "in") == TEN


def test_the_files_that_came_before_a_timeout_are_in_the_mark(ftp, tmp_path, monkeypatch):
    fill(ftp.root, TEN)
    onetl, clock = resource(tmp_path, timeout=600), time.monotonic
    operation = downloader(ftp, tmp_path / "in", hwm=FileListHWM(name="drop"))
    with monkeypatch.context() as patch:  # each file takes 250 s
        late = SimpleNamespace(monotonic=lambda: clock() + 250 * len(list(tmp_path.glob("in/*.csv"))))
        patch.setattr("rivers_integration_kit.process.time_limit.time", late)
        assert "its timeout of 600 s" in fetch_new(onetl, operation).failed["copy"]
    assert len(onetl.read_mark("drop").value) == 3
    rest = facts(fetch_new(onetl, operation))
    assert (rest["onetl/files_transferred"], rest["onetl/files_skipped"]) == (7, 0)


def test_file_transfers_need_neither_spark_nor_java(ftp, tmp_path):
    fill(ftp.root, TEN)
    program = f"""
import sys
sys.modules["pyspark"] = sys.modules["py4j"] = None
import rivers as rs, rivers_onetl
from onetl.connection import FTP
from onetl.file import FileDownloader
ftp = FTP(host="127.0.0.1", port={ftp.port}, user="tester", password={ftp.password!r})
onetl = rivers_onetl.OnetlResource()
onetl.transfer_files(rs.AssetExecutionContext("a"), FileDownloader(connection=ftp, source_path="/", local_path="in"))
print(*(finding.fix for finding in rivers_onetl.doctor() if not finding.ok))
onetl.spark
"""
    environment = os.environ | {"PATH": str(Path(sys.executable).parent), "JAVA_HOME": ""}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert contents(tmp_path / "in") == TEN
    assert "Install Java 17" in done.stdout
    assert 'Spark is not installed. Install it with: pip install "pyspark<4.3"' in done.stderr


def test_a_step_of_the_kit_has_the_action_reset_mark_with_no_code(onetl, ftp, tmp_path):
    def step(context, files: OnetlResource):
        operation = downloader(ftp, tmp_path / "in", hwm=FileListHWM(name="drop"))
        yield files.transfer_files(context, operation, strategy=IncrementalStrategy(), output="copy")

    def run_step(**options):
        outcome = materialize([kit.multi_asset(step, [rs.AssetDef("copy")])], {"files": onetl}, **options)
        assert outcome.failed == {}

    fill(ftp.root, {"a.csv": "a", "b.csv": "b"})
    run_step()
    (tmp_path / "in/a.csv").unlink()
    run_step(action="reset_mark", selection=["copy"])
    run_step()
    assert contents(tmp_path / "in") == {"a.csv": "a", "b.csv": "b"}
