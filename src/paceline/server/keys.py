"""API keys. Each key is a tenant: what it stores and what it has cached are its own."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from paceline.requests.prompts import check_salt


def find_tenant(headers: Mapping[str, str], api_keys: Sequence[str]) -> str | None:
    """A name for the key that the request presents, or None if it has no valid one."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offers = headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""
    for offer in offers:
        presented = offer.encode("latin-1").strip()  # the header's own bytes
        if any(hmac.compare_digest(presented, key.strip().encode()) for key in api_keys):
            return hashlib.blake2b(presented, digest_size=16).hexdigest()
    return None


def tenant_salt(tenant: str, cache_salt: str | None) -> str:
    """The salt that the engine sees. No `cache_salt` makes it equal to another tenant's."""
    own = (check_salt(cache_salt) or "").encode()
    return hashlib.blake2b(own, digest_size=32, key=tenant.encode()).hexdigest()
