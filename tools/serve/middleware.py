"""The checks that a request passes before it reaches a route: its Host, its Origin and its API key."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .access import LOOPBACK_ORIGINS, Access
from .errors import ApiError

OPEN_PATHS = ("/health", "/metrics")
"""These routes need no API key. Every other one does, and so does a path that has no route."""

Refuse = Callable[[str, ApiError], Response]
"""Makes the response to a refused request, from its path and the error."""


def access_checks(access: Access, refuse: Refuse) -> list[Middleware]:
    """The outermost comes first. A browser's preflight has no key, so it is answered before the key is checked."""
    return [
        Middleware(TrustedHostMiddleware, allowed_hosts=access.allowed_hosts, www_redirect=False),
        Middleware(OriginCheck, access=access, refuse=refuse),
        Middleware(KeyCheck, access=access, refuse=refuse),
    ]


def api_key(headers: Headers) -> bytes:
    """The key that a request carries, which is empty if it has none."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.encode("latin-1") if scheme.lower() == "bearer" else b""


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
        await self.refuse(scope["path"], refusal)(scope, receive, send)


class KeyCheck:
    """Refuses a request without a valid API key, unless its path is open."""

    def __init__(self, app: ASGIApp, access: Access, refuse: Refuse) -> None:
        self.app = app
        self.access = access
        self.refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._may_pass(scope):
            await self.app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        refusal = ApiError(message, status=401, code="invalid_api_key")
        await self.refuse(scope["path"], refusal)(scope, receive, send)

    def _may_pass(self, scope: Scope) -> bool:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        return path in OPEN_PATHS or self.access.accepts(api_key(Headers(scope=scope)))
