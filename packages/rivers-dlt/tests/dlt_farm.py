"""Sources at module level, so that workers can import them. They read what the test leaves in a folder."""

import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dlt

from rivers_dlt import DltSourceAssets

FIRST = datetime(2025, 3, 1, tzinfo=UTC)


@dlt.source(name="coop")
def coop(folder: str):
    @dlt.resource
    def calm():
        yield {"id": 1}

    @dlt.resource
    def moody():
        token = dlt.secrets["sources.coop.token"]
        if Path(folder, "broken").exists():
            raise ConnectionError(f"the feeder refused {token}")
        yield {"id": 1}

    return calm, moody


def load_coop(site, secret, context, _resource, timeout=None):
    dlt.secrets["sources.coop.token"] = secret
    loader = DltSourceAssets(lambda: coop(str(site.folder)))
    return loader.load(context, site.pipeline(), timeout=timeout)


@dlt.resource
def weighings(at=dlt.sources.incremental("at", FIRST)):  # noqa: B008
    """One row every six hours for four days, slowly enough for two runs to overlap."""
    for number in range(16):
        time.sleep(0.02)
        yield {"id": number, "at": FIRST + timedelta(hours=6 * number)}
