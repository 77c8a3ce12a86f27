"""Which web pages may use the server.

A browser lets any page send a POST to any address: CORS only hides the reply. A page can also
point its own DNS name at 127.0.0.1, and so become the server's own origin. Where there is no API
key to stop them, requests are therefore refused by their Origin and Host headers. Only a server
on loopback can check Host, since any other may be reached under names that it does not know.
"""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.server.args import ServerArgs
from paceline.server.errors import OPENAI_ERRORS, ApiError
from paceline.server.transport import error_response

_ALL_INTERFACES = "0.0.0.0"  # as a destination, this machine


class OriginPolicy(CORSMiddleware):
    """`address` is the IP address that the server is bound to, or None for a Unix socket."""

    def __init__(self, app: ASGIApp, args: ServerArgs, address: str | None) -> None:
        self._is_keyless = not args.api_key
        self._is_private = self._is_keyless and address is not None and _is_loopback(address)
        origins = [origin.lower().rstrip("/") for origin in args.allowed_origins]
        # Elsewhere than on loopback, a list replaces this machine's origins.
        self._allows_local_pages = self._is_private or not origins
        self._own_hosts = {args.host.lower(), _ALL_INTERFACES}
        self._listed_hosts = set(map(_host_name, origins)) - {""}
        super().__init__(
            app,
            allow_origins=origins if origins or self._is_keyless else ["*"],
            allow_methods=args.allowed_methods,
            allow_headers=args.allowed_headers,
            allow_credentials=args.allow_credentials,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_keyless and (problem := self._problem(Headers(scope=scope))):
            message = f"{problem} Add it to --allowed-origins, or give the server an --api-key."
            await error_response(ApiError(403, message), OPENAI_ERRORS)(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def is_allowed_origin(self, origin: str) -> bool:
        is_local = self._allows_local_pages and self._is_this_machine(_host_name(origin))
        return is_local or super().is_allowed_origin(origin)

    def _problem(self, headers: Headers) -> str | None:
        if self.allow_all_origins:
            return None
        host, origin = headers.get("host"), headers.get("origin")
        if self._is_private and host:
            name = _host_name(host)
            if not self._is_this_machine(name) and name not in self._listed_hosts:
                return f"This server does not answer to the host {host!r}."
        if origin is None or self.is_allowed_origin(origin) or _is_own_page(origin, headers):
            return None
        return f"This server does not answer pages from the origin {origin!r}."

    def _is_this_machine(self, name: str) -> bool:
        return name in self._own_hosts or _is_loopback(name)


def _is_own_page(origin: str, headers: Headers) -> bool:
    """Behind a proxy that rewrites Host, the other two headers tell. No page can forge them."""
    hosts = headers.get("host"), headers.get("x-forwarded-host")
    return origin.partition("://")[2] in hosts or headers.get("sec-fetch-site") == "same-origin"


def _host_name(origin_or_host: str) -> str:
    """Without the scheme and the port. It is empty if the text is malformed."""
    try:
        return urlsplit(f"//{origin_or_host.split('://')[-1]}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
