"""Where Airbyte is, and how to talk to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import rivers as rs
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, SecretStr, model_validator
from pydantic_settings import SettingsConfigDict

import rivers_integration_kit as kit

CLOUD_API = "https://api.airbyte.com/v1"
CLOUD_CONFIGURATION_API = "https://cloud.airbyte.com/api/v1"
_API_PATH, _CONFIGURATION_PATH = "/api/public/v1", "/api/v1"


@dataclass(frozen=True, repr=False)
class Server:
    """The settings of requests, with variables resolved. It pickles, so that the kit's guard can cancel a job."""

    api_url: str
    configuration_api_url: str | None
    client_id: str | None
    client_secret: str | None
    username: str | None
    password: str | None
    headers: dict[str, str]
    proxy: str | None
    ca_bundle: Path | None
    client_certificate: Path | None
    verify_tls: bool
    request_timeout: float
    request_max_retries: int
    request_retry_delay: float

    def job_link(self, workspace_id: str | None, connection_id: str, job_id: int) -> str:
        """The job's page in Airbyte's UI, which shares its address with the configuration API."""
        if not (workspace_id and self.configuration_api_url):
            return f"{self.api_url}/jobs/{job_id}"
        site = self.configuration_api_url.removesuffix(_CONFIGURATION_PATH)
        return f"{site}/workspaces/{workspace_id}/connections/{connection_id}/timeline?jobId={job_id}&openLogs=true"


class Settings(rs.Resource):
    """The fields of `AirbyteResource`, which describes them."""

    model_config = SettingsConfigDict(env_prefix="AIRBYTE_", extra="forbid", hide_input_in_errors=True)

    # An address may hold a password, which rivers' launch dialog would show.
    api_url: str = Field(default=CLOUD_API, json_schema_extra={"writeOnly": True})
    configuration_api_url: str = Field(default=CLOUD_CONFIGURATION_API, json_schema_extra={"writeOnly": True})
    host: str | None = None
    # Not only int: Kubernetes sets AIRBYTE_PORT=tcp://... in every pod beside a service named airbyte.
    port: int | str | None = None
    use_https: bool = False
    client_id: str | None = None
    client_secret: SecretStr | None = None
    username: str | None = None
    password: SecretStr | None = None
    headers: dict[str, SecretStr] = {}  # noqa: RUF012
    proxy: SecretStr | None = None
    ca_bundle: Path | None = None
    client_certificate: Path | None = None
    verify_tls: bool = True
    request_timeout: PositiveFloat = 15
    request_max_retries: NonNegativeInt = 3
    request_retry_delay: NonNegativeFloat = 0.25
    timeout: PositiveFloat | None = None
    poll_interval: NonNegativeFloat = 10
    poll_timeout: NonNegativeFloat | None = None
    outage_timeout: NonNegativeFloat | None = 3600
    cancel_on_interrupt: bool = True
    forward_logs: bool = True

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        for first, second in (("client_id", "client_secret"), ("username", "password")):
            if bool(getattr(self, first)) != bool(getattr(self, second)):
                raise ValueError(f"{first} and {second} only work as a pair: give both.")
        if self.client_id and self.username:
            raise ValueError("There are two logins. Keep client_id and client_secret, or username and password.")
        return self


def server_of(settings: Settings, masker: kit.Masker) -> Server:
    """Resolve the settings in the process that makes the requests. The masker learns the secrets."""
    names = [*Server.__dataclass_fields__, "host", "port"]
    values = kit.resolve({name: getattr(settings, name) for name in names}, masker)
    api, configuration = values["api_url"].rstrip("/"), values["configuration_api_url"].rstrip("/")
    host, port = values.pop("host"), values.pop("port")
    if host and api == CLOUD_API:
        api = _site(host, port, settings.use_https) + _API_PATH
    elif host and not _is_at(api, host, port):
        raise ValueError("host and api_url name different servers. Keep one; also check AIRBYTE_HOST and _API_URL.")
    if configuration == CLOUD_CONFIGURATION_API and api != CLOUD_API:
        # The login of a self-hosted Airbyte must not go to Airbyte Cloud.
        configuration = api.removesuffix(_API_PATH) + _CONFIGURATION_PATH if api.endswith(_API_PATH) else ""
    for name, url in (("api_url", api), ("configuration_api_url", configuration or api)):
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError(f"{name} must start with http:// or https://, not {masker.mask(url)!r}.")
    return Server(**values | {"api_url": api, "configuration_api_url": configuration or None})


def _is_at(url: str, host: str, port: int | str | None) -> bool:
    actual, named = urlsplit(url), urlsplit(_site(host, port if str(port).isdecimal() else None, False))
    usual_port = 443 if actual.scheme == "https" else 80
    return named.hostname == actual.hostname and named.port in (None, actual.port or usual_port)


def _site(host: str, port: int | str | None, use_https: bool) -> str:
    if port and not str(port).isdecimal():
        raise ValueError("port must be a number. If you did not give one, it came from AIRBYTE_PORT.")
    site = host if "://" in host else f"{'https' if use_https else 'http'}://{host}"
    return site.rstrip("/") + (f":{port}" if port else "")
