"""Starts a Ray that keeps to this machine, or joins one. Ray must not have been imported yet."""

import logging
import math
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stretto.cluster.layout import Layout, Room
from stretto.cluster.local import for_this_machine
from stretto.errors import ConfigError

logger = logging.getLogger("stretto")

_MOST_FOLDER_CHARACTERS = 20  # Ray's sockets lie deep below it, and their paths have 107 at most
_KNOCK_S = 10


def quiet_environment(home: Path) -> dict[str, str]:
    """The variables with which a Ray sends nothing out, binds to loopback and asks for a token."""
    # Without this file Ray asks three clouds' metadata addresses where it is, reporting or not.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, it then keeps to 127.0.0.1
        "RAY_AUTH_MODE": "token",
    }
    if not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        (token := home / "token").write_text(secrets.token_hex(32))
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    return variables


@contextmanager
def open_ray(
    layout: Layout, address: str | None, store_bytes: int | None = None
) -> Iterator[Layout]:
    """Joins the Ray at this address, or starts one, and gives the layout as it fits there."""
    if address is None:
        layout = for_this_machine(layout)
        with _local_ray(layout.total("CPU"), layout.total("GPU"), store_bytes):
            yield layout
        return
    if address != "auto":
        _knock(address)
    with _connected(address=address):
        yield layout.fitted(cluster_room())


@contextmanager
def _local_ray(cpus: float, gpus: float, store_bytes: int | None) -> Iterator[None]:
    """It is told that it has as many cores as its replicas ask for, so that all of them start."""
    with _private_folder() as home:
        own_home = str(Path.home())
        os.environ.update(quiet_environment(Path(home)))
        # At Ray's default of 15, any busy program would leave a replica a thirtieth of a core.
        os.environ.setdefault("RAY_worker_niceness", "0")
        try:
            with _connected(
                address="local",
                num_cpus=math.ceil(cpus),
                num_gpus=math.ceil(gpus),
                resources={"TPU": 0},  # on finding one, Ray would ask Google's metadata about it
                object_store_memory=store_bytes,
                include_dashboard=False,
                runtime_env={"env_vars": {"HOME": own_home}},  # where the models are
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
            ):
                os.environ["HOME"] = own_home
                yield
        finally:
            os.environ["HOME"] = own_home


def cluster_room() -> Room:
    """It is empty if this process has joined none, as when a config is only being built."""
    import ray

    known = ray.nodes() if ray.is_initialized() else []
    nodes = [node["Resources"] for node in known if node["Alive"]]
    return Room([each.get("CPU", 0) for each in nodes], sum(each.get("GPU", 0) for each in nodes))


def _knock(address: str) -> None:
    """Ray itself would go on trying a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port) < 2**16):
        raise ConfigError(
            f"--ray-address is {address!r}. Run this on a node of the cluster, and give the head's "
            "HOST:PORT, or auto."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _KNOCK_S).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"No Ray answers at --ray-address {address}: {error}.") from error


@contextmanager
def _private_folder() -> Iterator[str]:
    """A shell removes it when its input closes, and so even if this process is killed."""
    is_short = len(tempfile.gettempdir()) <= _MOST_FOLDER_CHARACTERS
    folder = tempfile.mkdtemp(prefix="stretto-", dir=None if is_short else "/tmp")
    sweeper = ["sh", "-c", 'read -r _; rm -rf -- "$1"', "sh", folder]
    with subprocess.Popen(sweeper, stdin=subprocess.PIPE, process_group=0):
        yield folder


@contextmanager
def _connected(**options: Any) -> Iterator[None]:
    import ray

    is_verbose = logger.isEnabledFor(logging.DEBUG)
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        try:
            level = logging.INFO if is_verbose else logging.ERROR
            ray.init(**options, log_to_driver=is_verbose, logging_level=level)
        except SystemExit:  # from Ray's own handler of SIGTERM
            if callable(on_term):
                on_term(signal.SIGTERM, None)
            raise
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            if (address := options["address"]) == "local":
                raise ConfigError(f"Ray could not start: {error}") from error
            raise ConfigError(f"The Ray at {address} could not be joined: {error}") from error
        signal.signal(signal.SIGTERM, on_term)  # Ray has put in its own
        yield
    finally:
        ray.shutdown()
