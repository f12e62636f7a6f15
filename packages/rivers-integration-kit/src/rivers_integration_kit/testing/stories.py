"""Tests of pods mostly wait, so a module's stories run at the same time, and each test reports on one."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import pytest

from rivers_integration_kit.testing.runs import wait_until

T = TypeVar("T")

Story = Callable[[Any], None]


@contextlib.contextmanager
def side_by_side(request: pytest.FixtureRequest, site: Callable[[], object]) -> Iterator[dict[Story, Future[None]]]:
    """Begin the `story` parameter of each selected test of the module, four at a time, with what `site` gives."""
    calls = [getattr(item, "callspec", None) for item in request.session.items if item.path == request.path]
    with ThreadPoolExecutor(4) as pool:
        yield {story: pool.submit(story, site()) for story in (call.params["story"] for call in calls if call)}


def until(condition: Callable[[], T], seconds: float = 300) -> T:
    """`wait_until`, for a condition that is costly to ask for."""

    def look() -> T:
        if not (found := condition()):
            time.sleep(0.5)
        return found

    return wait_until(look, seconds)
