"""Decides who may use the server: by key, and for browsers by origin and host."""

import hashlib
import ipaddress
import logging
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.datastructures import Headers

from stretto.server.options import ServerOptions
from stretto.server.sending.errors import HTTPError

logger = logging.getLogger("stretto")

_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


@dataclass(frozen=True)
class Key:
    """Its digest says whose a request is, since another front may list the keys otherwise."""

    digest: str
    number: int = field(compare=False)  # its place in the list, from 1, for the log


class Guard:
    def __init__(self, options: ServerOptions) -> None:
        self._keys = [key.encode(errors="surrogateescape") for key in options.api_keys]
        self._origins = set(options.allowed_origins)
        self._hosts = {*_LOCAL_NAMES, *options.allowed_hosts}
        # A page can point its own name at 127.0.0.1, and then counts as the same origin.
        is_at_risk = options.is_loopback and not self._keys
        self._checks_host = (is_at_risk or bool(options.allowed_hosts)) and "*" not in self._hosts

    def check_source(self, headers: Headers) -> None:
        """Refuses what a page of another site has made a browser send."""
        host = headers.get("host", "").lower()
        if self._checks_host and not self._is_known(name := _without_port(host)):
            raise HTTPError(
                403,
                f"This server does not answer to the name {name!r:.200}. Reach it by its address, "
                "or add the name with --allowed-hosts.",
                code="host_not_allowed",
            )
        if (origin := headers.get("origin")) is None or {origin, "*"} & self._origins:
            return
        # The second way holds behind a proxy that rewrites Host. No page can set that header.
        if origin.partition("://")[2] != host and headers.get("sec-fetch-site") != "same-origin":
            raise HTTPError(
                403,
                f"Pages from {origin!r:.200} may not use this server. Add that origin with "
                "--allowed-origins.",
                code="origin_not_allowed",
            )

    def identify(self, headers: Headers) -> Key | None:
        """`None` if the server has no keys."""
        if not self._keys:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for number, key in enumerate(self._keys, 1):
                # Header values arrive decoded as Latin-1, which gives their bytes back unchanged.
                if secrets.compare_digest(given.strip().encode("latin-1"), key):
                    return Key(hashlib.sha256(key).hexdigest(), number)
        raise HTTPError(
            401,
            "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`.",
            code="invalid_api_key",
        )

    def _is_known(self, name: str) -> bool:
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))  # nobody can repoint an address
        return not name or name in self._hosts or name.endswith(".localhost")


def warn_if_exposed(options: ServerOptions) -> None:
    if not (options.is_loopback or options.api_keys):
        logger.warning(
            "Anyone who can reach %s may use this server, since it has no key. Set --api-key.",
            options.host or "this machine",
        )


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
