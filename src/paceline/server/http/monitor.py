"""What an operator sees of HTTP requests: metrics, why one was refused, and the access log."""

import logging
import time
from collections.abc import Awaitable, Iterable, Iterator
from http import HTTPMethod

from prometheus_client import Counter, Histogram
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.requests.metrics import ladder
from paceline.server.args import ServerArgs
from paceline.server.errors import ApiError
from paceline.server.redaction import Redactor
from paceline.server.routes.status import MONITORING_PATHS
from paceline.server.transport import FAILURE, Endpoint

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's status for a request whose client left before any reply
_METHODS = frozenset(map(str, HTTPMethod))
_UNCOUNTED = frozenset((*MONITORING_PATHS, "/load", "/version", "/page/load", "/page/model"))
_MAX_PATH_CHARS = 200


class HttpMonitor(Collector):
    """The outermost application. Its metrics have vLLM's names, and no client picks a label."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._redactor = Redactor()
        self._requests = Counter(
            "http_requests",
            "Requests that have ended.",
            ("handler", "method", "status", "code"),
            registry=None,
        )
        help, buckets = "From a request's head to the end of its reply.", ladder(0.005, 1000)
        self._duration = Histogram(
            "http_request_duration_seconds",
            help,
            ("handler", "method"),
            registry=None,
            buckets=buckets,
        )
        self._overall = Histogram(
            "http_request_duration_highr_seconds", help, registry=None, buckets=buckets
        )

    def collect(self) -> Iterator[Metric]:
        for family in (self._requests, self._duration, self._overall):
            yield from family.collect()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, path = time.monotonic(), scope["path"]
        head: Message | None = None

        def note_head(message: Message) -> Awaitable[None]:  # no coroutine: each token passes here
            nonlocal head
            head = head or message
            return send(message)

        unanswered = 500
        try:
            await self._app(scope, receive, note_head)
            unanswered = _CLIENT_LEFT
        finally:
            failure: ApiError | None = scope.get(FAILURE)
            status = failure.status if failure else head["status"] if head else unanswered
            self._count(scope, path, status, time.monotonic() - began)
        # With no head, it was the connection that refused, and that has been logged.
        if head and failure and failure.status < 500:
            await self._log(scope["method"], path, head.get("headers", ()), failure)

    def _count(self, scope: Scope, path: str, status: int, seconds: float) -> None:
        endpoint = scope.get("endpoint")
        handler = endpoint.path if isinstance(endpoint, Endpoint) else "none"
        is_file = endpoint is not None and handler == "none"
        if is_file or handler in _UNCOUNTED or path in _UNCOUNTED:
            return
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._requests.labels(handler, method, f"{status // 100}xx", status).inc()
        self._duration.labels(handler, method).observe(seconds)
        self._overall.observe(seconds)

    async def _log(
        self, method: str, path: str, headers: Iterable[tuple[bytes, bytes]], failure: ApiError
    ) -> None:
        reason, notes = await self._redactor.redact(failure.message), []
        if failure.param and self._redactor.is_plain(failure.param):
            notes.append(f"field {failure.param}")
        if request_id := dict(headers).get(b"x-request-id"):
            notes.append(f"request {request_id.decode('latin-1')!a}")
        details = f" ({', '.join(notes)})" if notes else ""
        line = "%s %a was refused with %d%s: %s"
        logger.warning(line, method, path[:_MAX_PATH_CHARS], failure.status, details, reason)


def filter_access_log(args: ServerArgs) -> None:
    """Leave out the listed paths, and the page's requests, of which there is one a second.

    A path matches with the root path or without it, and with any query.
    """
    listed = {path.strip() for path in args.disable_access_log_for_endpoints.split(",")} - {""}
    quiet = listed | {args.root_path + path for path in listed}
    page_prefixes = "/page/", f"{args.root_path}/page/"

    def is_kept(record: logging.LogRecord) -> bool:
        assert isinstance(record.args, tuple)
        _client, _method, target, _version, status = record.args
        path = str(target).partition("?")[0]
        return path not in quiet and not (status == 200 and path.startswith(page_prefixes))

    logging.getLogger("uvicorn.access").addFilter(is_kept)
