"""Takes the choice of a replica away from Serve, which copies this module by value."""

from typing import Any

from ray.serve.request_router import RequestRouter

from stretto.cluster.on_ray import directory


class ByName(RequestRouter):  # type: ignore[misc]
    """Sends a call to the replica that its first argument names, and says which there are."""

    def initialize_state(self, **_: Any) -> None:
        self._key = self._deployment_id.app_name, self._deployment_id.name

    @property
    def max_num_routing_tasks(self) -> int:
        """One for each waiting call. With Serve's few, those to a lost replica hold up the rest."""
        return len(self._pending_requests_by_id)

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        pending_request.routing_context.should_backoff = True  # or a miss would never yield
        name = pending_request.args[0]
        return [[each for each in candidate_replicas if name in (None, each.replica_id.unique_id)]]

    def update_replicas(self, replicas: list[Any]) -> None:
        super().update_replicas(replicas)
        self._publish()

    def on_replica_actor_died(self, replica_id: Any) -> None:
        super().on_replica_actor_died(replica_id)
        self._publish()

    def _publish(self) -> None:
        directory.publish(self._key, [each.unique_id for each in self.curr_replicas])
