"""Requests to one repository of a registry. ORAS finds the credentials and gets the tokens."""

import json
import logging
import os
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin, urlsplit

import msgspec
import oras.auth
import oras.provider
import requests
import tenacity
import urllib3
from requests.adapters import HTTPAdapter

from warmpod.api.address import Address, has_tls
from warmpod.transfer.backends import interface
from warmpod.transfer.backends.mirrors import Mirror

ERRORS = (OSError, urllib3.exceptions.HTTPError, subprocess.SubprocessError)
# ORAS raises these for a malformed config file, challenge or token.
_LOGIN_ERRORS = (ValueError, KeyError, AttributeError)
_BACKOFF = tenacity.wait_exponential(multiplier=0.025)
# Seconds. A pod is waiting, and the next mirror or the registry may answer.
_MIRROR_CONNECT = 1


class _Adapter(HTTPAdapter):
    """ORAS sets no time limit on its own requests, and knows nothing of containerd's settings."""

    def __init__(self, proxies: Mapping[str, str], mirror: Mirror | None) -> None:
        super().__init__(pool_maxsize=interface.THREADS + 2)
        self._proxies, self._mirror = proxies, mirror

    def send(self, request: requests.PreparedRequest, *_: Any, **options: Any) -> requests.Response:
        options["timeout"] = interface.SILENCE
        if self._mirror:
            options["timeout"] = _MIRROR_CONNECT, interface.SILENCE
            if urlsplit(request.url or "")[:2] == urlsplit(self._mirror.url)[:2]:
                request.headers.update(dict(self._mirror.headers))
                options["cert"] = self._mirror.cert
                if self._mirror.verify is not True:
                    options["verify"] = self._mirror.verify
        url = urlsplit(request.url or "")
        proxy = self._proxies.get(f"{url.scheme}_proxy")
        # As for containerd, loopback is never reached through a proxy.
        if proxy and has_tls(url.netloc, ()):
            skipped = self._proxies.get("no_proxy", "")
            if not requests.utils.should_bypass_proxies(url.geturl(), skipped):
                options["proxies"] = {url.scheme: proxy}
        return super().send(request, **options)


class RegistryClient:
    """Of the registry itself, or of one of its mirrors. `proxies` are containerd's variables."""

    def __init__(
        self,
        address: Address,
        is_secure: bool,
        proxies: Mapping[str, str] = {},
        mirror: Mirror | None = None,
    ) -> None:
        logging.getLogger("oras.logger").setLevel(logging.CRITICAL)
        api = mirror.url if mirror else f"http{'s' * is_secure}://{address.place}/v2"
        # A mirror gets only the credentials that are stored under its own name.
        self._address = msgspec.structs.replace(address, place=urlsplit(api).netloc)
        self._has_tls, self._base = api.startswith("https:"), f"{api}/{address.path}/"
        # ORAS's do_request sleeps for two minutes over a registry that is down.
        self._oras = oras.provider.Registry(self._address.place, insecure=not self._has_tls)
        self._session: requests.Session = self._oras.session
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, _Adapter(proxies, mirror))
        self._login: dict[str, str] = {}

    def __str__(self) -> str:
        return str(self._address)

    def request(
        self,
        method: str,
        url: str,
        body: bytes | Iterable[bytes] | None = None,
        headers: Mapping[str, str] = {},
        allowed: tuple[int, ...] = (),
    ) -> requests.Response:
        """`url` may be relative to the repository. The caller closes the reply."""
        url = urljoin(self._base, url)
        # An upload may be sent on to other storage, which must not see the registry's token.
        is_own = urlsplit(url)[:2] == urlsplit(self._base)[:2]

        def send() -> requests.Response:
            sent = {"Accept-Encoding": "identity", **headers, **(self._login if is_own else {})}
            return self._session.request(method, url, data=body, headers=sent, stream=True)

        # docker-registry answers 500 for a tag that another client is writing.
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda reply: reply.status_code >= 500),
            wait=_BACKOFF,
            # Part of a blob may have arrived, so its upload must start over.
            stop=tenacity.stop_after_attempt(1 if method == "PATCH" else 5),
            before_sleep=lambda state: _reply(state).close(),
            retry_error_callback=_reply,
        )
        with interface.failing_as(self, *ERRORS):
            if (reply := retrying(send)).status_code == 401 and is_own:
                with reply:
                    self._log_in(reply)
                reply = retrying(send)
            if reply.ok or reply.status_code in allowed:
                return reply
            with reply:
                raise interface.unavailable(self, _error_text(reply))

    def _log_in(self, challenge: requests.Response) -> None:
        is_basic = challenge.headers.get("Www-Authenticate", "").lower().startswith("basic")
        kind = "basic" if is_basic else "token"
        backend = oras.auth.get_auth_backend(kind, self._session, not self._has_tls)
        folder = os.environ.get("DOCKER_CONFIG")
        image = self._oras.get_container(f"{self._address.place}/{self._address.path}")
        image.registry = self._address.place
        # Without credentials the request is simply refused again, which gives the clearest error.
        with suppress(*_LOGIN_ERRORS):
            backend.load_configs(image, [f"{folder}/config.json"] if folder else None)
            self._login = backend.authenticate_request(challenge, {}, refresh=True)[0]


def _reply(state: tenacity.RetryCallState) -> Any:
    return state.outcome and state.outcome.result()


def _error_text(reply: requests.Response) -> str:
    said = ""
    with suppress(ValueError, LookupError, TypeError, *ERRORS):
        first = json.loads(reply.raw.read(4096))["errors"][0]
        said = f" ({first['message']})"
    advice = "; log in with `docker login` as root" if reply.status_code in (401, 403) else ""
    return f"it answered {reply.status_code} {reply.reason}{said}{advice}"
