"""What `rivers-integrations doctor` says about the installation, and `AirbyteResource.check` about a server."""

from collections.abc import Iterator

import rivers_integration_kit as kit
from rivers_airbyte.compat.versions import DLT
from rivers_airbyte.definition.connection import AirbyteConnection
from rivers_airbyte.errors import INSTALL_DLT, RequestFailed
from rivers_airbyte.run.api import Api, Page
from rivers_airbyte.run.catalog import fetch_columns
from rivers_airbyte.run.server import Settings, server_of


def doctor() -> Iterator[kit.Finding]:
    """Check the libraries, and the `AIRBYTE_*` variables. This makes no request."""
    yield kit.Finding.of_package("httpx", "pip install httpx")
    yield kit.Finding.of_package("dlt", f"{INSTALL_DLT} (only connector_source needs it)", optional=True)
    if DLT.installed:
        yield DLT.finding()
    masker = kit.Masker()
    try:
        server = server_of(Settings(), masker)
    except ValueError as error:
        # Optional, because a program may give the rest of the settings itself.
        yield kit.Finding("AIRBYTE_* variables", False, masker.mask(str(error)), "Correct them.", optional=True)
    else:
        login = "client credentials" if server.client_id else "basic authentication" if server.username else "no login"
        yield kit.Finding("AIRBYTE_* variables", True, masker.mask(f"{server.api_url} with {login}, not contacted"))


def check_server(api: Api) -> Iterator[kit.Finding]:
    try:
        connections = api.call("GET", "connections", Page[AirbyteConnection], params={"limit": 1}).data
    except RequestFailed as error:
        yield kit.Finding(
            "public API", False, str(error), "Check the login, and api_url: a self-hosted one ends in /api/public/v1."
        )
        return
    yield kit.Finding("public API", True, api.masker.mask(api.server.api_url))
    address = api.server.configuration_api_url
    if address and connections and fetch_columns(api, connections[0].connection_id) is not None:
        yield kit.Finding("configuration API", True, api.masker.mask(address))
    else:
        why = api.configuration_failure or ("there is no connection to try it on" if address else "it has no address")
        fix = "Set configuration_api_url. Without it, syncs have no counts, schemas, logs or failure reasons."
        yield kit.Finding("configuration API", False, str(why), fix, optional=True)
