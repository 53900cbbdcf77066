"""Who may connect. A web page may not, although the browser that runs it is on this machine."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tilewright.server.errors import APIError


@dataclass(frozen=True)
class Settings:
    """`tilewright serve`'s flags. `name` is the model's."""

    name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    no_api_key: bool = False
    allowed_hosts: Collection[str] = ()
    max_queue: int = 1024


class Access:
    def __init__(self, settings: Settings, address: str) -> None:
        """`address` is what the host resolved to."""
        key, self._is_local = settings.api_key, ipaddress.ip_address(address).is_loopback
        if key is not None and settings.no_api_key:
            raise ValueError("--no-api-key cannot go with --api-key or TILEWRIGHT_API_KEY")
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise ValueError("the API key must be printable ASCII, not empty, and with no space at either end")
        if not (self._is_local or key or settings.no_api_key):
            raise ValueError(
                f"other machines can reach {settings.host}: give --api-key or TILEWRIGHT_API_KEY, or else --no-api-key"
            )
        self._key_digest = _digest(key) if key else None
        own = () if self._is_local else (socket.gethostname(),)
        self._names = {name.lower() for name in ("localhost", settings.host, *own, *settings.allowed_hosts)}

    def check(self, headers: Mapping[str, str], *, needs_key: bool) -> None:
        host = headers.get("host", "")
        if not self._is_own(host):
            raise APIError(403, "this server does not answer to that Host; see --allow-host", "forbidden_host")
        # Browsers leave Origin off a plain GET, as for a picture, and say where it is from in the other header.
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin not in (None, f"http://{host}") or site in ("cross-site", "same-site"):
            raise APIError(403, "this server does not answer web pages", "forbidden_origin")
        if needs_key and self._key_digest:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            # Digests are equally long, so the time taken says nothing of the key's length either.
            if not any(hmac.compare_digest(_digest(each), self._key_digest) for each in given):
                raise APIError(401, "the API key is missing or wrong", "invalid_api_key")

    def _is_own(self, host: str) -> bool:
        """A page can have its own name resolve to this machine (DNS rebinding), but then sends that name."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name.lower() in self._names or (self._key_digest and not self._is_local):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self._is_local
        except ValueError:
            return False


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
