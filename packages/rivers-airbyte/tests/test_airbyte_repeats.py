"""An incremental append loads once what its connector sends again."""

import contextlib
import json

import pytest
from airbyte_site import described, record, state, status

from rivers_airbyte import AirbyteError
from rivers_airbyte.connectors import repeats
from rivers_airbyte.connectors.streams import choose

CALLS = described("calls", {"id": {"type": "integer"}, "day": {"type": "integer"}}, default_cursor_field=["day"])


def read(remembered, days, stream_state=None, start=None):
    """The days that are let through, and what is then remembered."""
    with contextlib.closing(repeats.Repeats(*choose([CALLS], None), remembered, start)) as seen:
        admitted = [day for day in days if seen.admit({"day": day})]
        return admitted, json.loads(json.dumps(seen.remembered(stream_state or {})))


def test_each_record_arrives_once_and_a_further_copy_of_it_arrives_too(site):
    source = site.source([CALLS])
    old, twin, other = (record("calls", id=id, day=day) for id, day in ((1, 1), (2, 2), (3, 2)))
    site.run(source, twin, old, twin, state("calls", 2))
    site.fails("exit code 3", source, twin, twin, other, state("calls", 2), 3)
    # Another machine, and a connector that sends no state when its cursor has not moved.
    site.pipeline = site.pipeline.drop()
    site.run(source, twin, other, twin, twin, status("calls"))
    site.run(source, other, twin, twin, twin)
    assert site.sql("SELECT id FROM raw.calls ORDER BY id") == [(1,), (2,), (2,), (2,), (3,)]
    site.run(source, twin, state("calls", 2), refresh="drop_resources")
    assert site.sql("SELECT id FROM raw.calls") == [(2,)]


@pytest.mark.parametrize(
    ("days", "stream_state", "again"),
    [
        ([1, 2, 3, 3], {"page": 1}, [3, 3]),
        (["a", "b"], {"day": "b"}, ["b"]),
        ([1, 2, 3], {"cursor": "2"}, [2, 3]),
        ([1, 2, 3, 4], {"states": [{"cursor": {"day": 2}}, {"cursor": {"day": 4}}]}, [2, 4]),
        (["2026-02-01T23:00Z", "2026-02-02T08:00Z", "2026-02-02T09:00Z"], {"day": "2026-02-02"}, slice(1, None)),
        (["2026-02-01", "2026-02-02"], {"day": 1769990400}, ["2026-02-02"]),
    ],
)
def test_what_a_state_can_bring_again_is_remembered_also_when_the_last_read_did_not(days, stream_state, again):
    again = days[again] if isinstance(again, slice) else again
    _, remembered = read(read(None, days, stream_state)[1], days[-1:], stream_state)
    assert len(remembered["hashes"]) == len(set(again))
    assert read(remembered, [], stream_state) == ([], remembered)
    assert read(remembered, again, stream_state)[0] == []


def test_records_that_were_forgotten_are_refused_only_when_they_come_again(monkeypatch):
    monkeypatch.setattr(repeats, "MOST_REMEMBERED", 2)
    _, remembered = read(read(None, [5, 5, 5])[1], [])
    with pytest.raises(AirbyteError, match=r"further back than the 2 .*primary_key"):
        read(remembered, [5, 5, 5])
    admitted, later = read(remembered, [6, 6])
    assert (admitted, read(later, [6, 6, 6, 1])[0]) == ([6, 6], [6, 1])


def test_a_lookback_window_and_null_cursors_repeat_nothing_and_a_late_record_arrives():
    remembered, arrived = None, []
    for days in ([None, 1, 2, 4], [None, 2, 3, 4, 5], [None, 4, 5, 6, None], [None, None, 6, 7]):
        admitted, remembered = read(remembered, days)
        arrived.append(admitted)
    assert arrived == [[None, 1, 2, 4], [3, 5], [6, None], [7]]
    with pytest.raises(AirbyteError, match="further back"):  # the window was made longer
        read(remembered, [5, 6, 7])


@pytest.mark.parametrize(
    ("old", "day", "is_new"),
    [(9, 10, True), (9, 9, False), (9, None, False), ("2026-02-01", "2026-02-01T08:00Z", False), (9, "b", False)],
)
def test_after_a_state_of_the_first_release_only_a_record_past_its_cursor_is_new(old, day, is_new):
    with contextlib.nullcontext() if is_new else pytest.raises(AirbyteError, match=r"0\.1\.0.*keep_repeats"):
        assert read(None, [day], start={"day": old})[0] == [day]


def test_without_a_cursor_or_a_state_a_record_that_came_before_is_refused_until_that_is_allowed(site):
    first, second = ([record("boats", id=id), status("boats")] for id in (1, 2))
    site.run(site.source([described("boats")]), *first)
    site.fails("has no cursor_field", site.source([described("boats")]), *first, *second)
    site.run(site.source([described("boats")], keep_repeats=["boats"]), *first, *second)
    assert site.sql("SELECT id FROM raw.boats ORDER BY id") == [(1,), (1,), (2,)]
    with pytest.raises(ValueError, match="keep_repeats names streams that are not read: boat"):
        site.source([described("boats")], keep_repeats="boat")
