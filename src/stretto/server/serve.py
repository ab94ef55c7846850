"""Starts the server: takes the port, loads the models, and answers until it is told to stop."""

import errno
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from importlib import import_module

from stretto.errors import ConfigError
from stretto.extras import require_extra
from stretto.server.heap import tune_heap
from stretto.server.lineup import Lineup
from stretto.server.options import ServerOptions
from stretto.startup import Fleet, start_fleet

logger = logging.getLogger("stretto")

_MANY_FILES = 65_536
# After each read or write, the event loop waits this long for every thread that is busy in Python.
_SWITCH_S = 0.0005


def serve(
    lineup: Lineup,
    options: ServerOptions,
    open_fleet: Callable[[int], AbstractContextManager[Fleet]] | None = None,
) -> None:
    """`open_fleet` is told the port. By default, the models run in one worker."""
    if options.otlp_traces_endpoint is not None:
        require_extra("otel", "--otlp-traces-endpoint")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until it serves, nothing is open
    allow_many_files()
    tune_heap()
    with (
        listen(options.host, options.port) as listener,
        open_fleet(listener.getsockname()[1]) if open_fleet else _own_fleet(lineup) as fleet,
    ):
        from stretto.server.core.guard import warn_if_exposed
        from stretto.server.core.service import Service
        from stretto.server.http import HTTPServer
        from stretto.server.served.catalogue import Catalogue

        catalogue = Catalogue(lineup, fleet, options)
        with closing(Service(catalogue, options)) as service:
            server = HTTPServer(service)
            gc.freeze()  # a collection that walked the libraries would stall every stream
            sys.setswitchinterval(_SWITCH_S)
            warn_if_exposed(options)
            what, url = catalogue.describe(), _url(listener)
            logger.info("Serving %s at %s/v1, and a playground at %s/", what, url, url)
            server.run([listener])
        if server.has_failed:
            sys.exit(1)  # the log has said why


@contextmanager
def _own_fleet(lineup: Lineup) -> Iterator[Fleet]:
    # Importing the web libraries takes about as long as loading a small model.
    fleet = start_fleet(lineup.wanted, lambda: import_module("stretto.server.http"))
    try:
        yield fleet
    finally:
        fleet.shutdown()


def allow_many_files() -> None:
    """Each connection is a file, and the usual soft limit of 1,024 is below the queue's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MANY_FILES if hard == resource.RLIM_INFINITY else min(hard, _MANY_FILES)
    with suppress(ValueError, OSError):
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the models are loaded wait in this socket's backlog."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # A name such as localhost has both kinds of address, and more clients try IPv4.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address[:2], family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} on {host} is in use. Stop the program that holds it, or choose "
                "another with --port."
            ) from error
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {error}. Check --host and --port."
        ) from error


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
