"""Serve's own routing loop around `ByName`, with stand-ins for the replicas."""

import asyncio

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.ray]


class Replica:
    max_ongoing_requests = 100

    def __init__(self, replica_id):
        self.replica_id = replica_id

    async def get_queue_len(self, deadline_s):
        return 0


def test_calls_to_a_replica_that_has_gone_hold_up_no_others():
    from ray.serve._private import common
    from ray.serve.request_router import PendingRequest

    from stretto.cluster.on_ray.router import ByName

    async def scenario():
        deployment = common.DeploymentID("model", "app")
        router = ByName(deployment, common.DeploymentHandleSource.UNKNOWN)
        router.initialize_state()
        router.update_replicas([alive := Replica(common.ReplicaID("alive", deployment))])

        def route(name, number):
            request = PendingRequest([name], {}, common.RequestMetadata(str(number), str(number)))
            return asyncio.create_task(router._choose_replica_for_request(request))

        stuck = [route("gone", number) for number in range(60)]
        for number in range(60, 90):
            call = route("alive", number)
            await asyncio.sleep(0)
            assert router.curr_num_routing_tasks <= len(stuck) + 2  # none for calls that are over
            assert await asyncio.wait_for(call, 5) is alive
        assert not any(each.done() for each in stuck)

    asyncio.run(scenario())
