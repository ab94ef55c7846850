"""One front asks the others, through Serve's own broadcast response and stand-ins for its calls."""

import asyncio
from types import SimpleNamespace

import pytest

from stretto import EngineError

pytestmark = [pytest.mark.slow, pytest.mark.ray]


class Call:
    def __init__(self, reply):
        self._reply = reply

    async def get_async(self):
        return await asyncio.Future() if self._reply is None else self._reply


@pytest.fixture
def ask(monkeypatch):
    """Takes each running front's reply, the asker's empty one among them. `None` never comes."""
    from ray import serve
    from ray.serve.exceptions import DeploymentUnavailableError
    from ray.serve.handle import DeploymentBroadcastResponse

    from stretto.cluster.on_ray import fronts

    def ask(replies, world_size, **options):
        async def send():
            if not replies:
                raise DeploymentUnavailableError("front")
            return list(map(Call, replies))

        context = SimpleNamespace(
            replica_tag="own", deployment="front", app_name="app", world_size=world_size
        )
        handle = SimpleNamespace(broadcast=lambda *_: DeploymentBroadcastResponse(send(), None))
        monkeypatch.setattr(serve, "get_replica_context", lambda: context)
        monkeypatch.setattr(serve, "get_deployment_handle", lambda *_: handle)
        monkeypatch.setattr(fronts, "_ANSWER_S", 0.2)
        return asyncio.run(fronts.ServeFronts(None).ask_others(print, **options))

    return ask


def test_a_front_that_began_alone_asks_those_that_were_added(ask):
    assert ask([[], ["later"]], world_size=1) == ["later"]


def test_a_hung_front_costs_only_its_own_reply(ask):
    assert ask([[], None, ["third"]], world_size=3) == ["third"]
    with pytest.raises(EngineError, match="Not every front"):
        ask([[], None, ["third"]], world_size=3, needs_all=True)


def test_the_last_front_to_stop_has_nobody_to_tell(ask):
    assert ask([], world_size=2, needs_all=True) == []
