"""The checks that a request passes before it reaches a route: its Host, its Origin and its API key."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .access import LOOPBACK_ORIGINS, Access, is_among
from .errors import ApiError

OPEN_PATHS = ("/health", "/metrics")
"""These routes need no API key. Every other one does, and so does a path that has no route."""

Refuse = Callable[[Scope, ApiError], Response]
"""Makes the response to a refused request, from its ASGI scope and the error."""


def access_checks(access: Access, refuse: Refuse) -> list[Middleware]:
    """The outermost comes first. A browser's preflight has no key, so it is answered before the key is checked."""
    return [
        Middleware(HostCheck, hosts=access.allowed_hosts, refuse=refuse),
        Middleware(OriginCheck, access=access, refuse=refuse),
        Middleware(KeyCheck, access=access, refuse=refuse),
    ]


class HostCheck:
    """Refuses a request that calls the server by a name that is not among the `hosts`."""

    def __init__(self, app: ASGIApp, hosts: list[str], refuse: Refuse) -> None:
        self.app = app
        self.hosts = hosts
        self.refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or is_among(Headers(scope=scope).get("host", ""), self.hosts):
            await self.app(scope, receive, send)
            return
        message = "The Host header is not a name of this server. Start it with --allow-host NAME, or with --api-key."
        await self.refuse(scope, ApiError(message, code="host_not_allowed"))(scope, receive, send)


class OriginCheck(CORSMiddleware):
    """CORS only keeps a foreign page from reading the answer. This also keeps its request from running."""

    def __init__(self, app: ASGIApp, access: Access, refuse: Refuse) -> None:
        super().__init__(
            app,
            allow_origins=access.allowed_origins,
            allow_origin_regex=LOOPBACK_ORIGINS,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after"],
        )
        self.refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origins = Headers(scope=scope).getlist("origin") if scope["type"] == "http" else []
        if all(map(self.is_allowed_origin, origins)):
            await super().__call__(scope, receive, send)
            return
        message = "Web pages from this Origin may not call the server. Start it with --allow-origin ORIGIN."
        refusal = ApiError(message, status=403, code="origin_not_allowed")
        await self.refuse(scope, refusal)(scope, receive, send)


class KeyCheck:
    """Refuses a request without a valid API key, unless its path is open. The valid key becomes `state.api_key`."""

    def __init__(self, app: ASGIApp, access: Access, refuse: Refuse) -> None:
        self.app = app
        self.access = access
        self.refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._admit(scope):
            await self.app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        refusal = ApiError(message, status=401, code="invalid_api_key")
        await self.refuse(scope, refusal)(scope, receive, send)

    def _admit(self, scope: Scope) -> bool:
        for key in _offered_keys(Headers(scope=scope)):
            if self.access.accepts(key):
                scope["state"] = scope.get("state", {}) | {"api_key": key}
                return True
        return route_path(scope) in OPEN_PATHS


def route_path(scope: Scope) -> str:
    """A request's path, without the prefix under which a host such as Ray has mounted the application."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _offered_keys(headers: Headers) -> list[bytes]:
    """Anthropic's clients send x-api-key, and some send a bearer token too. A request with neither has an empty key."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    return [key.encode("latin-1") for key in keys if key] or [b""]
