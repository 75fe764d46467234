"""Who may ask: the holder of a key, and no web page that was not let in."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from lookup_cli.server.errors import ApiError

_AUTHORITY = re.compile(r"(?:\[([\da-f:.]+)\]|([^:\[\]]+))(:\d+)?")


class Access(NamedTuple):
    is_loopback: bool
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()  # Further names by which a loopback server may be reached.


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._digests = [_digest(key) for key in access.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        # A page can have its own name point at this machine, and then needs no CORS.
        is_listed = re.sub(r":\d+$", "", host) in self._access.hosts
        if self._access.is_loopback and _local_port(host) is None and not is_listed:
            remedy = "use localhost, or list the name in --allowed-hosts"
            return ApiError(f"the Host header does not name this machine; {remedy}", 403)
        # A page's images and scripts are fetched without an Origin.
        is_foreign = origin is None and headers.get("sec-fetch-site", "").lower() == "cross-site"
        if is_foreign and "*" not in self._access.origins:
            return ApiError("Sec-Fetch-Site says that another site's page has sent this", 403)
        if origin is not None and not self._lets_in(origin.lower(), host):
            return ApiError("the Origin header names a page that --cors-origins does not list", 403)
        if self._digests and path != "/health" and not self._has_key(headers):
            return ApiError("the API key is missing or wrong", 401, code="invalid_api_key")
        return None

    def _lets_in(self, origin: str, host: str) -> bool:
        page = origin.partition("://")[2]
        is_own = page == host or _local_port(page) == _local_port(host) is not None
        return is_own or not {origin, "*"}.isdisjoint(self._access.origins)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = _digest(key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", ""))
        return sum(hmac.compare_digest(given, digest) for digest in self._digests) > 0


def _digest(key: str) -> bytes:
    """So that the time taken does not tell a key's length either."""
    return hashlib.sha256(key.encode()).digest()


def _local_port(authority: str) -> str | None:
    """`"localhost:80"` gives `":80"`, `"[::1]"` gives `""`, and another machine gives None."""
    if not (found := _AUTHORITY.fullmatch(authority)):
        return None
    name, port = found[1] or found[2], found[3] or ""
    try:
        return port if name == "localhost" or ipaddress.ip_address(name).is_loopback else None
    except ValueError:
        return None
