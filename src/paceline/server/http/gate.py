"""What stands before the routes: it answers probes while the model loads, and knows `root_path`."""

import asyncio

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from paceline.server.errors import OPENAI_ERRORS, ApiError
from paceline.server.routes.status import LIVENESS_PATH, MONITORING_PATHS
from paceline.server.transport import error_response


class Gate:
    """Requests other than probes wait here until `open` or `close` is called."""

    def __init__(self, root_path: str) -> None:
        self._root = root_path
        self._app: Starlette | None = None
        self._is_settled = asyncio.Event()

    def open(self, app: Starlette) -> None:
        self._app = app
        self._is_settled.set()

    def close(self) -> None:
        """If it never opened, those that wait are told so."""
        self._is_settled.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        spellings = path, path.removeprefix(self._root)
        if not any(spelling in MONITORING_PATHS for spelling in spellings):
            await self._is_settled.wait()
        if self._app is not None:
            # ASGI has the prefix in `path`, whether or not a proxy has taken it off.
            if self._root and not self._has_prefix(self._app, scope):
                scope["path"] = self._root + path
            scope["root_path"] = self._root
            await self._app(scope, receive, send)
        elif self._is_settled.is_set():
            await _unavailable("The server did not start. Its log says why.")(scope, receive, send)
        elif LIVENESS_PATH in spellings:
            await Response()(scope, receive, send)
        else:
            await _unavailable("The model is loading.")(scope, receive, send)

    def _has_prefix(self, app: Starlette, scope: Scope) -> bool:
        """Under the root path /v1, the path /v1/models is a route with its prefix taken off."""
        return f"{scope['path']}/".startswith(f"{self._root}/") and all(
            route.matches(scope)[0] is Match.NONE for route in app.routes
        )


def _unavailable(message: str) -> Response:
    return error_response(ApiError(503, message), OPENAI_ERRORS)
