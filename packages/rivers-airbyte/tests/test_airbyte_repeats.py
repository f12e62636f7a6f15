"""An incremental append loads once what its connector sends again."""

import contextlib
import json

import pytest
from airbyte_site import described, record, state, status

from rivers_airbyte import AirbyteError
from rivers_airbyte.connectors import repeats
from rivers_airbyte.connectors.streams import choose

CALLS = described("calls", {"id": {"type": "integer"}, "day": {"type": "integer"}}, default_cursor_field=["day"])


def read(remembered, days, stream_state=None):
    """The days that are let through, and what is then remembered."""
    with contextlib.closing(repeats.Repeats(*choose([CALLS], None), remembered)) as seen:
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
def test_only_what_a_state_can_bring_again_is_remembered_also_through_an_empty_read(days, stream_state, again):
    again = days[again] if isinstance(again, slice) else again
    _, remembered = read(None, days, stream_state)
    assert len(remembered["hashes"]) == len(set(again))
    assert read(remembered, [], stream_state) == ([], remembered)
    assert read(remembered, again, stream_state) == ([], remembered)


def test_too_many_records_at_the_cursor_are_refused_only_when_they_come_again(monkeypatch):
    monkeypatch.setattr(repeats, "MOST_REMEMBERED", 2)
    _, remembered = read(read(None, [5, 5, 5])[1], [])
    assert remembered == {"hashes": [], "forgotten": [5, 5]}
    with pytest.raises(AirbyteError, match=r"calls has more than 2 records at its cursor.*primary_key"):
        read(remembered, [5])
    admitted, later = read(remembered, [6, 6])
    assert (admitted, later["forgotten"], read(later, [6, 6, 6])[0]) == ([6, 6], [], [6])
