"""The log reader, on logs that Sling 1.4.11 wrote: its standard output, then its standard error."""

import json
from pathlib import Path

from rivers_sling.results.events import LogReader, Outcome, message_of


def recorded(name):
    return (Path(__file__).parent / "recorded" / f"{name}.txt").read_text().splitlines()


def made_up(*texts):
    return [json.dumps({"lvl": "info", "msg": text}) for text in texts]


def follow(lines, names, returncode, **options):
    """The outcomes that came while Sling ran, those that came at its end, and the general problem."""
    reader = LogReader(names.split(), lambda: "1.9.9", **options)
    early = [reader.read(message_of(line), float(second)) for second, line in enumerate(lines)]
    late = reader.finish(returncode)
    return {one.name: one for one in early if one}, {one.name: one for one in late}, reader.problem


def test_a_success_is_known_at_once_and_a_failure_gets_its_own_reason():
    early, late, problem = follow(recorded("mixed"), "main.books main.absent main.fees main.loans", 1)
    books = early["main.books"]
    assert (books.rows, books.object, books.size, books.error) == (500, '"raw"."books"', 6800, None)
    assert books.seconds == 9
    assert "no rows" in early["main.fees"].skipped
    assert early["main.loans"].rows == 2
    assert list(late) == ["main.absent"]
    assert late["main.absent"].error.startswith("Could not get source columns\ndid not find any columns")
    assert problem is None


def test_a_stream_with_hooks_waits_for_the_closing_report():
    both = {"main.books", "main.loans"}
    early, late, _ = follow(recorded("post_hook"), "main.books main.loans", 1, held=both)
    assert early == {}
    assert late["main.books"].error is None
    assert "hook" in late["main.loans"].error
    assert (late["main.loans"].touched, late["main.loans"].broke_off) == (True, False)


def test_a_stream_with_hooks_is_no_success_when_the_closing_report_is_lost():
    lines = [line for line in recorded("post_hook") if line.startswith("{")]
    _, late, _ = follow(lines, "main.books main.loans", -9, held={"main.books", "main.loans"})
    assert all("rows were written, but" in outcome.error for outcome in late.values())


def test_exit_code_zero_is_no_success():
    early, late, _ = follow(recorded("dry_run"), "main.books main.loans", 0)
    assert early == {}
    assert ["Cannot tell from the log what was written" in outcome.error for outcome in late.values()] == [True] * 2


def test_a_failure_before_any_stream_is_a_problem_of_the_run():
    _, late, problem = follow(recorded("no_connection"), "main.books", 1)
    assert "could not find connection PG" in problem
    assert not late["main.books"].in_doubt


def test_a_log_that_is_cut_anywhere_gives_only_the_successes_that_it_holds():
    lines = recorded("mixed")
    for length in range(len(lines)):
        early, late, _ = follow(lines[:length], "main.books main.absent main.fees main.loans", -9)
        assert len(early) == sum("execution succeeded" in line for line in lines[:length])
        assert all(outcome.error for outcome in late.values())
    _, late, _ = follow(lines[:8], "main.books main.loans", -9)
    assert (late["main.books"].in_doubt, late["main.loans"].in_doubt) == (True, False)


def test_a_file_target_is_read():
    early, _, _ = follow(recorded("to_file"), "main.books", 0)
    assert early["main.books"].rows == 500
    assert early["main.books"].object.endswith("books in 2 secs.csv")


def test_chunks_add_up_and_all_must_succeed():
    # Chunking needs a licence, so this log is made up, with the names that Sling gives to chunks.
    lines = made_up(
        *('[1 / 2] running stream "main"."books" (part-001)', "inserted 3 rows into b in 0 secs [9 r/s]"),
        "execution succeeded",
        *('[2 / 2] running stream "main"."books" (part-002)', "inserted 4 rows into b in 0 secs [9 r/s]"),
        "execution succeeded",
    )
    _, late, _ = follow(lines, "main.books", 0, held={"main.books"})
    assert (late["main.books"].rows, late["main.books"].error) == (7, None)
    _, late, _ = follow(lines[:4], "main.books", 0, held={"main.books"})
    assert late["main.books"].error


def test_only_a_race_that_is_lost_before_the_write_may_go_second():
    def lost_race(error, *texts):
        lines = [*made_up("[1 / 2] running stream a", *texts, "execution failed"), "fatal:", f"{'-' * 27} a {'-' * 27}"]
        return follow([*lines, error], "a", 1)[1]["a"].lost_race

    assert lost_race("database is locked")
    assert lost_race("inserted in temp table but table count (0) != stream count (1).", "streaming data")
    assert not lost_race("database is locked", "streaming data")
    assert not lost_race("no such table: a")


def test_a_failure_spares_the_target_only_where_the_error_shows_it():
    def broke_off(error, streamed=True):
        return Outcome("a", error, streamed=streamed).broke_off

    assert broke_off("Error writing dataflow to disk: /tmp/a\ndriver: bad connection\n\nCould not WriteToDb")
    assert broke_off('Conversion Error\nFor query => \n\tdelete from "raw"."a" tgt\n\t;\n\tinsert into "raw"."a"')
    assert not broke_off('Conversion Error\nFor query => insert into "main"."a_sling_duckdb_tmp"')
    assert not broke_off("Error writing dataflow to disk: /tmp/a\ncontext canceled\n\nExecution interrupted")
    assert not broke_off("Could not get source columns", streamed=False)


def test_a_flood_of_errors_is_kept_within_bounds():
    _, _, problem = follow(["x" * 100] * 200_000, "main.books", 1)
    assert len(problem) < 4_000_000
