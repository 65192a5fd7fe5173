"""API keys on HTTP."""

from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from baton_scheduler.callers import Callers
from baton_scheduler.errors import Unauthenticated
from baton_scheduler.http_front.errors import error_response

OPEN_PATHS = frozenset({"/health", "/health/live", "/metrics"})


@dataclass(frozen=True)
class RequireKey:
    """Stands before every route, so a new one is closed until it is listed above. It sets `scope["caller"]`."""

    app: ASGIApp
    callers: Callers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["path"] not in OPEN_PATHS:
            try:
                scope["caller"] = self.callers.identify(Headers(scope=scope).get("authorization"))
            except Unauthenticated as error:
                app = error_response(error)
        await app(scope, receive, send)
