"""Who may ask: the holder of a key, and no web page that was not let in."""

import hashlib
import hmac
import ipaddress
import logging
import re
from collections.abc import Sequence
from ssl import SSLContext
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.http import error_response
from lookup_cli.server.page import PAGE_FILES

_AUTHORITY = re.compile(r"(?:\[([\da-f:.]+)\]|([^:\[\]]+))(:\d+)?")
_ORIGIN = re.compile(r"[a-z][a-z\d+.-]{0,32}://[\w.:\[\]-]{1,256}", re.ASCII)
_MAX_LOGGED_ORIGINS = 16


class Access(NamedTuple):
    is_loopback: bool
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()  # Further names by which a loopback server may be reached.
    prefix: str = ""  # Of every route.
    tls: SSLContext | None = None
    has_page: bool = False

    @property
    def tenants(self) -> list[str | None]:
        """One for each key, or the one of a server that has no key."""
        return [_tenant_of(key) for key in self.keys] or [None]


class Guard:
    """It gives the application each request's tenant, as `scope["tenant"]`."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._tenants = list(filter(None, access.tenants))
        self._refused_origins: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, prefix = Headers(scope=scope), self._access.prefix
        given = scope["path"]
        scope["path"] = path = given.removeprefix(prefix)
        # The page's files are the same for everyone, so a link may lead there, without a key.
        is_page = self._access.has_page and path in PAGE_FILES
        scope["tenant"], refusal = self._tenant(headers), self._refusal(headers, is_page=is_page)
        if prefix and not (refusal or given.startswith(f"{prefix}/")):
            refusal = ApiError(f"every route here begins with {prefix}/", 404)
        if self._tenants and not (refusal or scope["tenant"] or is_page or path == "/health"):
            refusal = ApiError("the API key is missing or wrong", 401, code="invalid_api_key")
        await (error_response(refusal, path) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, *, is_page: bool) -> ApiError | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        # A page can have its own name point at this machine, and then needs no CORS.
        is_listed = re.sub(r":\d+$", "", host) in self._access.hosts
        if self._access.is_loopback and _local_port(host) is None and not is_listed:
            remedy = "use localhost, or list the name in --allowed-hosts"
            return ApiError(f"the Host header does not name this machine; {remedy}", 403)
        # A page's images and scripts are fetched without an Origin.
        is_foreign = origin is None and headers.get("sec-fetch-site", "").lower() == "cross-site"
        if is_foreign and not is_page and "*" not in self._access.origins:
            return ApiError("Sec-Fetch-Site says that another site's page has sent this", 403)
        if origin is not None and not self._lets_in(origin.lower(), host):
            return self._origin_refusal(origin.lower())
        return None

    def _origin_refusal(self, origin: str) -> ApiError:
        """A browser hides the response from the page, so the log has the remedy too."""
        if not _ORIGIN.fullmatch(origin):
            return ApiError("the Origin header names no site, so only --cors-origins '*' fits", 403)
        cause = f"the Origin {origin} is not let in; to allow it, add --cors-origins {origin}"
        if origin not in self._refused_origins and len(self._refused_origins) < _MAX_LOGGED_ORIGINS:
            self._refused_origins.add(origin)
            logging.getLogger("lookup").warning(f"A page was refused: {cause}")
        return ApiError(cause, 403)

    def _lets_in(self, origin: str, host: str) -> bool:
        page = origin.partition("://")[2]
        is_own = page == host or _local_port(page) == _local_port(host) is not None
        return is_own or not {origin, "*"}.isdisjoint(self._access.origins)

    def _tenant(self, headers: Headers) -> str | None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        given = _tenant_of(key)
        return given if sum(hmac.compare_digest(given, known) for known in self._tenants) else None


def _tenant_of(key: str) -> str:
    """A digest, so that the time taken to compare it does not tell a key's length either."""
    return hashlib.sha256(key.encode()).hexdigest()


def _local_port(authority: str) -> str | None:
    """`"localhost:80"` gives `":80"`, `"[::1]"` gives `""`, and another machine gives None."""
    if not (found := _AUTHORITY.fullmatch(authority)):
        return None
    name, port = found[1] or found[2], found[3] or ""
    try:
        return port if name == "localhost" or ipaddress.ip_address(name).is_loopback else None
    except ValueError:
        return None
