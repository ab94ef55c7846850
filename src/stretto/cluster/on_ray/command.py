"""`stretto serve --replicas`: the models run on Ray, and this process is their one front."""

import logging
import re
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from stretto.cluster.connect import Connector
from stretto.cluster.dispatcher import Dispatcher
from stretto.cluster.layout import Layout, Scale
from stretto.cluster.on_ray.directory import ServeDirectory
from stretto.cluster.on_ray.session import open_ray
from stretto.cluster.recipe import Whereabouts
from stretto.errors import EngineError, StrettoError
from stretto.extras import require_extra
from stretto.server.lineup import Lineup
from stretto.startup import Fleet

logger = logging.getLogger("stretto")

_WATCH_S = 2
_OWN_ERROR = re.compile(r"^stretto\.errors\.\w+: (.*)", re.MULTILINE)


@contextmanager
def fleet_on_ray(lineup: Lineup, scale: Scale, address: str | None, port: int) -> Iterator[Fleet]:
    """On leaving, what it deployed is deleted."""
    require_extra("ray", "Running replicas")
    layout = Layout.of(lineup, scale)
    connector = Connector(layout)
    with ExitStack() as stack:
        # So a command that was killed leaves nothing that its next start does not replace.
        names = {g.name: f"stretto-{socket.gethostname()}-{port}-{g.name}" for g in layout.groups}
        layout = stack.enter_context(open_ray(layout, address))
        _start_serve()
        if address is not None:
            stack.callback(_delete, set(names.values()))
        handles = _deploy(layout, names)
        deployed = zip(layout.groups, handles, strict=True)
        fleet = connector.connect({g.name: ServeDirectory(h, g.version) for g, h in deployed})
        stack.callback(fleet.shutdown)
        stack.callback((has_ended := threading.Event()).set)
        threading.Thread(target=_watch, args=(connector.dispatcher, has_ended), daemon=True).start()
        yield fleet


def own_error(report: object) -> StrettoError | None:
    """Ray passes on another process's error as the text of its traceback."""
    found = _OWN_ERROR.findall(str(report))
    return StrettoError(found[-1]) if found else None


def _watch(dispatcher: Dispatcher, has_ended: threading.Event) -> None:
    """Ray replaces replicas, but not the node through which this process reaches them."""
    import ray

    own = ray.get_runtime_context().get_node_id()
    while not has_ended.wait(_WATCH_S):
        if not dispatcher.is_ready and own not in {n["NodeID"] for n in ray.nodes() if n["Alive"]}:
            dispatcher.give_up("Ray has died on this machine. Start Stretto again.")


def _start_serve() -> None:
    """One that is running stays as it is. This process takes the requests, so needs no proxies."""
    from ray import serve

    if not logger.isEnabledFor(logging.DEBUG):
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(proxy_location="Disabled")


def _deploy(layout: Layout, names: Mapping[str, str]) -> list[Any]:
    """An application for each group. Blocks until all replicas have loaded their models."""
    from ray import serve

    from stretto.cluster.on_ray.replica import bind_group

    whereabouts, targets = Whereabouts(), []
    for group in layout.groups:
        each = ", ".join(f"{amount:g} {name}" for name, amount in group.resources.items())
        logger.info(
            "Waiting for Ray to place %s: %d with %s each.", group.name, group.replicas, each
        )
        targets.append(serve.RunTarget(bind_group(group, whereabouts), names[group.name], None))
    try:
        return list(serve.run_many(targets))
    except RuntimeError as error:
        own = (each for name, each in serve.status().applications.items() if name in names.values())
        said = "\n".join(each.message for app in own for each in app.deployments.values())
        raise own_error(said) or EngineError(f"{error}\n{said}") from error


def _delete(names: set[str]) -> None:
    from ray import serve

    status = serve.status()
    if not status.proxies and status.applications.keys() <= names:
        serve.shutdown()  # or whoever deploys next would find it without proxies
    else:
        for name in names:
            serve.delete(name)
