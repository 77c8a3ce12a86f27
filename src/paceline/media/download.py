"""Fetching http(s) URLs that a client chose, without reaching the server's own network.

An address is checked when its socket is made, which defeats DNS rebinding.
"""

import asyncio
import io
import ipaddress
import socket
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import aiohttp
from yarl import URL

from paceline.media import limits
from paceline.media.errors import MediaError, cause
from paceline.version import __version__

_REDIRECTS = (301, 302, 303, 307, 308)
# A compressed reply could expand past the size limit before it is counted.
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"paceline/{__version__}"}
_IPV6_UNICAST = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Azure's host agent, and a reserved block that older versions of Python take for public.
_INTERNAL = ipaddress.ip_network("168.63.129.16"), ipaddress.ip_network("192.0.0.0/24")


def is_public(text: str) -> bool:
    """An IPv6 address that carries an IPv4 one is judged by that."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        inner = address.ipv4_mapped or address.sixtofour or translated
        if inner is None:
            return address in _IPV6_UNICAST and address.is_global
        address = inner
    is_internal = any(address in network for network in _INTERNAL)
    return address.is_global and not address.is_multicast and not is_internal


async def download(url: str, domains: Sequence[str], spend: Callable[[int], None]) -> bytes:
    """`spend` is told the size of each piece before it is kept, and raises past the limit."""
    try:
        target = URL(url)
        for _ in range(limits.MAX_REDIRECTS + 1):
            found = await _get(target, domains, spend)
            if isinstance(found, bytes):
                return found
            target = target.join(found)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise MediaError(f"cannot be fetched: {cause(error)}.") from None
    raise MediaError(f"is redirected more than {limits.MAX_REDIRECTS} times.")


async def _get(url: URL, domains: Sequence[str], spend: Callable[[int], None]) -> bytes | URL:
    """The body, or where the reply redirects to."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise MediaError("does not lead to an http(s) URL with a host.")
    host = url.raw_host.lower().rstrip(".")
    allowed = [domain.lower().strip("[].") for domain in domains]
    if not any(fnmatchcase(host, pattern) for pattern in allowed):
        raise MediaError(f"leads to {host[:100]!r}, which --allowed-media-domains does not list.")
    is_named = host in allowed and "*" not in host
    verdicts: list[bool] = []

    def open_socket(found: tuple[Any, ...]) -> socket.socket:
        """Every connection starts here, with the very address that it will be made to."""
        family, kind, protocol, _, address = found
        verdicts.append(is_named or is_public(address[0]))
        if not verdicts[-1]:
            raise OSError("the address is not public")
        return socket.socket(family, kind, protocol)

    # The environment's proxy is not used: it would connect to addresses that are never seen here.
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=open_socket),
        trust_env=False,
        auto_decompress=False,
        headers=_HEADERS,
    )
    try:
        async with session, session.get(url, allow_redirects=False) as reply:
            if reply.status in _REDIRECTS and "Location" in reply.headers:
                return URL(reply.headers["Location"])
            if reply.status != 200:
                raise MediaError(f"cannot be fetched: its server answered {reply.status}.")
            return await _read_body(reply, spend)
    except aiohttp.ClientConnectorError:
        if verdicts and not any(verdicts):
            raise MediaError(
                f"leads to {host[:100]!r}, which has no public address. Send the file as a data: "
                "URL, or start the server with that host in --allowed-media-domains."
            ) from None
        raise


async def _read_body(reply: aiohttp.ClientResponse, spend: Callable[[int], None]) -> bytes:
    body, declared = io.BytesIO(), reply.content_length or 0
    spend(declared)
    async for piece in reply.content.iter_any():
        spend(max(body.tell() + len(piece) - max(declared, body.tell()), 0))
        body.write(piece)
        await asyncio.sleep(0)  # a fast sender must not hold up the loop
    return body.getvalue()
