"""Fetches an image over HTTP, from allowed hosts only, within limits of size and time."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from stretto.errors import RequestError
from stretto.media.images import limits
from stretto.media.images.access import Access
from stretto.text.parts import ImagePart
from stretto.version import __version__

_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": f"stretto/{__version__}", "Accept": "image/*", "Connection": "close"}
_REMEDY = "Check the URL, or send the image as a data URL."


def download(part: ImagePart, url: str, access: Access, deadline_s: float) -> bytes:
    """`deadline_s` is a reading of `time.monotonic()`. No proxy, cookie or password is used."""
    try:
        for hop in range(limits.MOST_REDIRECTS + 1):
            parts = urlsplit(url)
            connection = _allowed_connection(part, parts, access, is_redirect=hop > 0)
            with _until(deadline_s, connection):
                answer = _get(part, connection, parts)
            if isinstance(answer, bytes):
                return answer
            url = urljoin(url, answer)
    except TimeoutError as error:
        raise part.refuse(
            f"took too long to fetch: a server may be silent for {limits.MOST_SILENCE_S:g} s, and "
            f"a request's images may take {limits.MOST_DOWNLOAD_S:g} s. {_REMEDY}"
        ) from error
    except RequestError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        # The error's own text could quote what the server said, which is not the client's to see.
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise part.refuse(f"could not be fetched ({cause}). {_REMEDY}") from error
    raise part.refuse(f"is redirected more than {limits.MOST_REDIRECTS} times. {_REMEDY}")


def _allowed_connection(
    part: ImagePart, url: SplitResult, access: Access, is_redirect: bool
) -> HTTPConnection:
    """It goes to the very host that was checked, so no other reading of the URL matters."""
    leads = "is redirected to" if is_redirect else "is a URL on"
    if url.scheme not in _CONNECTIONS or not url.hostname:
        raise part.refuse(f"leads to no http or https host. {_REMEDY}")
    kind = _CONNECTIONS[url.scheme]
    port = url.port or kind.default_port
    if not access.allows_host(url.hostname, port):
        host = url.netloc.rpartition("@")[2]
        raise part.refuse(
            f"{leads} {host!r:.200}, which is not an allowed host. Send the image as a data URL, "
            "or allow the host with --allow-media-host."
        )
    return kind(url.hostname, port)


@contextmanager
def _until(deadline_s: float, connection: HTTPConnection) -> Iterator[None]:
    """Connects, and cuts the line at the deadline: a server that drips bytes never times out."""
    if (left_s := deadline_s - time.monotonic()) <= 0:
        raise TimeoutError
    connection.timeout = min(left_s, limits.MOST_SILENCE_S)
    with closing(connection):
        connection.connect()
        line = connection.sock
        with socket.fromfd(line.fileno(), line.family, line.type) as handle:
            timer = threading.Timer(deadline_s - time.monotonic(), _cut, [handle])
            timer.start()
            try:
                yield
            finally:
                timer.cancel()
                timer.join()
                if time.monotonic() >= deadline_s:
                    raise TimeoutError


def _cut(line: socket.socket) -> None:
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


def _get(part: ImagePart, connection: HTTPConnection, url: SplitResult) -> bytes | str:
    """Returns the file, or where it has moved."""
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    connection.request("GET", quote(target, safe="%/?:@!$&'()*+,;=[]"), headers=_HEADERS)
    with connection.getresponse() as response:
        if response.status in _REDIRECTS and (location := response.getheader("Location")):
            return location
        if response.status != 200:
            raise part.refuse(f"could not be fetched (status {response.status}). {_REMEDY}")
        limits.check_file_bytes(part, response.length or 0)
        return response.read(limits.MOST_FILE_BYTES + 1)
