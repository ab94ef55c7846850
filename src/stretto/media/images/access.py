"""The hosts and folders that a request's URLs may lead to. By default there are none."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from stretto.config import EngineConfig
from stretto.errors import ConfigError


@dataclass(frozen=True)
class Access:
    hosts: frozenset[tuple[str, int | None]] = frozenset()  # with no port, any is allowed
    folders: tuple[Path, ...] = ()

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        return cls(
            frozenset(map(_read_host, config.allow_media_host)),
            tuple(map(_read_folder, config.allow_media_dir)),
        )

    def allows_host(self, host: str, port: int) -> bool:
        return not self.hosts.isdisjoint({(host, port), (host, None)})

    def allowed_file(self, path: str) -> Path | None:
        """Where `path` leads, through any links and `..`, if that is in an allowed folder."""
        if not self.folders:
            return None
        try:
            # One pass stops following links at a loop, which a `..` after it then hides.
            place = Path(os.path.realpath(path)).resolve()
        except (OSError, ValueError, RuntimeError):  # a NUL in the path, or links that form a loop
            return None
        return place if any(map(place.is_relative_to, self.folders)) else None


def _read_host(entry: str) -> tuple[str, int | None]:
    try:
        is_bare_ipv6 = entry.count(":") > 1 and "[" not in entry
        parts = urlsplit(f"//[{entry}]" if is_bare_ipv6 else f"//{entry}")
        if parts.hostname and not set(entry) & set("/?#@*, "):
            return parts.hostname, parts.port
    except (ValueError, AttributeError):
        pass
    raise ConfigError(
        f"--allow-media-host takes one exact HOST or HOST:PORT, not {entry!r}. Repeat it for more."
    )


def _read_folder(entry: str) -> Path:
    folder = Path(os.path.expanduser(entry))  # noqa: PTH111  (Path raises for an unknown user)
    if not (entry and folder.is_dir()):
        raise ConfigError(f"--allow-media-dir {entry!r} is not a folder. Name one that exists.")
    return folder.resolve()
