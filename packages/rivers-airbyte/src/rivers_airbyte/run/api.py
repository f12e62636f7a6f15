"""Requests to Airbyte's public and configuration APIs: tokens, retries and pages."""

import base64
import contextlib
import contextvars
import email.utils
import functools
import itertools
import logging
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar
from urllib.parse import quote

from pydantic import ValidationError

import rivers_integration_kit as kit
from rivers_airbyte.definition.reply import Reply
from rivers_airbyte.errors import AirbyteError, RequestFailed
from rivers_airbyte.run.server import Server

if TYPE_CHECKING:
    import httpx

LOG = logging.getLogger("rivers.integrations.airbyte")
PAGE_SIZE = 100
_RENEW_EARLY = 30
_LONGEST_RETRY_AFTER = 600
_LONGEST_REPLY_SHOWN = 1000


R = TypeVar("R", bound=Reply)


class Page(Reply, Generic[R]):
    data: list[R]
    next: str | None = None


class _Token(Reply):
    access_token: str
    expires_in: float = 180


# One token serves all the steps of a process. Each comes with the time at which it is renewed.
_tokens: dict[tuple[str | None, ...], tuple[str, float]] = {}
_fetching_token = threading.Lock()
_loading_certificates = threading.Lock()


# rivers shows every library's INFO lines, and httpx writes one for each request. Other users of httpx keep theirs.
_requesting = contextvars.ContextVar("requesting", default=False)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not _requesting.get()


def segment(text: str) -> str:
    """Text as one segment of a URL's path."""
    return quote(text, safe="").replace(".", "%2E")


class Api:
    """One pool of connections to a server. Its errors are masked. No request is tried again after `timeout`."""

    def __init__(
        self,
        server: Server,
        masker: kit.Masker,
        log: logging.Logger = LOG,
        sleep: Callable[[float], None] = kit.sleep,
        timeout: float | None = None,
    ) -> None:
        import httpx

        logging.getLogger("httpx").addFilter(_is_not_ours)
        self.server, self.masker, self.log, self._sleep = server, masker, log, sleep
        self.limit = kit.TimeLimit(timeout, "The sync")
        self._configuration_api = server.configuration_api_url
        self.configuration_failure: RequestFailed | None = None
        try:
            with _loading_certificates:  # or all the steps that start together would miss the cache
                tls = _tls(server.ca_bundle, server.client_certificate, server.verify_tls)
            self._http = httpx.Client(
                headers={"Accept": "application/json", "User-Agent": "rivers-airbyte", **server.headers},
                timeout=server.request_timeout,
                proxy=server.proxy,
                verify=tls,
            )
        except (OSError, ValueError, httpx.InvalidURL) as error:
            options = "headers, proxy, ca_bundle or client_certificate"
            raise AirbyteError(masker.mask(f"Cannot use the resource's {options}: {error}")) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._http.close()

    def call(self, method: str, path: str, reply: type[R], *, retry: bool = True, **content: Any) -> R:
        """Call the public API. `content` is httpx's `params` or `json`."""
        return self._request(method, f"{self.server.api_url}/{path}", reply, retry, content)

    def every(self, path: str, item: type[R], key: Callable[[R], str], workspace_id: str | None) -> dict[str, R]:
        """All the items of a listing, each once."""
        found: dict[str, R] = {}
        where = {"workspaceIds": workspace_id} if workspace_id else {}
        offset = 0
        while True:
            # `next` can name the wrong host, so it is never followed.
            query = {**where, "limit": PAGE_SIZE, "offset": offset}
            page = self.call("GET", path, Page[item], params=query)  # type: ignore[valid-type]
            known = len(found)
            found |= {key(each): each for each in page.data}
            # Pages overlap, or deleting an item of this one would move another out of sight.
            offset += len(page.data) - len(page.data) // 10
            if len(found) == known or (len(page.data) < PAGE_SIZE and not page.next):
                return found

    def detail(self, path: str, reply: type[R], *, retry: bool = True, **body: Any) -> R | None:
        """Ask the configuration API. Airbyte does not promise that it works, so a failure gives None."""
        if not self._configuration_api:
            return None
        try:
            return self._request("POST", f"{self._configuration_api}/{path}", reply, retry, {"json": body})
        except RequestFailed as error:
            if error.status == 401 or (error.transient and retry):
                self._configuration_api = None  # each further call would cost a token, or all its retries
            if not self.configuration_failure:
                self.configuration_failure = error
                self.log.warning(f"Going on with less detail, because Airbyte's configuration API failed: {error}")
            return None

    def command(self, path: str, reply: type[R], **body: Any) -> R:
        """Have the configuration API do what the public one cannot. It is asked once."""
        if not self.server.configuration_api_url:
            raise AirbyteError("This needs Airbyte's configuration API. Give the resource its configuration_api_url.")
        return self._request("POST", f"{self.server.configuration_api_url}/{path}", reply, False, {"json": body})

    def _request(self, method: str, url: str, reply: type[R], retry: bool, content: dict[str, Any]) -> R:
        for failures in itertools.count():
            try:
                return self._send_logged_in(method, url, reply, content)
            except RequestFailed as error:
                delay = max(error.retry_after, self.server.request_retry_delay)
                if not (retry and error.transient and failures < self.server.request_max_retries):
                    raise
                if delay >= self.limit.remaining:
                    error.args = (f"{error}\nThe timeout leaves no time for another try.",)
                    raise
            self._sleep(delay)
        raise AssertionError

    def _send_logged_in(self, method: str, url: str, reply: type[R], content: dict[str, Any]) -> R:
        login = self._login()
        try:
            return self._send(method, url, reply, headers=login, **content)
        except RequestFailed as error:
            if error.status != 401 or not self.server.client_id:
                raise
        return self._send(method, url, reply, headers=self._login(refused=login["Authorization"]), **content)

    def _login(self, refused: str = "") -> dict[str, str]:
        server = self.server
        if server.username:
            scheme, secret = "Basic", base64.b64encode(f"{server.username}:{server.password}".encode()).decode()
        elif server.client_id:
            scheme, secret = "Bearer", self._token(refused.removeprefix("Bearer "))
        else:
            return {}
        self.masker.add(secret)
        return {"Authorization": f"{scheme} {secret}"}

    def _token(self, refused: str) -> str:
        server = self.server
        key = (server.api_url, server.client_id, server.client_secret)
        with _fetching_token:
            token, renew_at = _tokens.get(key, ("", 0))
            if token != refused and time.time() < renew_at:
                return token
            body = {"client_id": key[1], "client_secret": key[2], "grant-type": "client_credentials"}
            try:
                new = self._send("POST", f"{server.api_url}/applications/token", _Token, json=body)
            except RequestFailed as error:
                error.maybe_done = False  # the request that needed the token was never sent
                raise
            _tokens[key] = new.access_token, time.time() + new.expires_in - min(_RENEW_EARLY, new.expires_in / 2)
            return new.access_token

    def _send(self, method: str, url: str, reply: type[R], **content: Any) -> R:
        import httpx

        def failed(why: str, status: int | None = None, **facts: Any) -> RequestFailed:
            return RequestFailed(self.masker.mask(f"{method} {url}: {why}"), status, **facts)

        quiet = _requesting.set(True)
        try:
            response = self._http.request(method, url, **content)
        except (httpx.InvalidURL, httpx.LocalProtocolError) as error:
            raise failed(f"cannot be sent: {error}") from None
        except httpx.RequestError as error:
            sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
            why = f"{'no reply from' if sent else 'cannot reach'} Airbyte ({type(error).__name__}: {error})"
            raise failed(why, transient=True, maybe_done=sent) from None
        finally:
            _requesting.reset(quiet)
        status = response.status_code
        if not response.is_success:
            shown = self.masker.mask(response.text)[:_LONGEST_REPLY_SHOWN]
            if response.has_redirect_location:
                shown = f"to {response.headers['Location']}. Redirects are not followed: give the final address."
            raise failed(
                f"HTTP {status} {shown}",
                status,
                transient=status in (408, 429) or status >= 500,
                maybe_done=status >= 500,
                retry_after=_retry_after(response),
            )
        try:
            return reply.model_validate_json(response.content)
        except ValidationError as error:
            first = error.errors()[0]
            why = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
        # A gateway's maintenance page can come with a 200.
        raise failed(f"the reply is not Airbyte's ({why}). Is the address right?", transient=True, maybe_done=True)


def _retry_after(response: "httpx.Response") -> float:
    value, seconds = response.headers.get("Retry-After", ""), 0.0
    with contextlib.suppress(ValueError):
        seconds = float(value)
    if date := email.utils.parsedate_tz(value):
        seconds = email.utils.mktime_tz(date) - time.time()
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0


@functools.cache  # loading the certificates takes longer than most requests
def _tls(ca_bundle: Path | None, client_certificate: Path | None, verify: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca_bundle)
    if client_certificate:
        context.load_cert_chain(client_certificate)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
