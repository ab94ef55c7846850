"""Has Serve size a deployment by its replicas' queues. Serve copies the policy by value."""

from collections.abc import Mapping
from typing import Any

from ray.serve.config import AutoscalingConfig

from stretto.errors import ConfigError
from stretto.pipeline.spec import suggest

QUEUE_LENGTH = "queue_length"

_TARGET_QUEUE_LENGTH = 16


def autoscaling_config(given: Mapping[str, Any]) -> dict[str, Any]:
    known = AutoscalingConfig.model_fields
    for key in given:
        if key not in known:  # Serve would pass over it in silence
            raise ConfigError(f"autoscaling has no key {key!r:.80}. {suggest(key, known)}")
    policy = {"policy_function": by_queue_length}
    return {"target_ongoing_requests": _TARGET_QUEUE_LENGTH, "policy": policy, **given}


def by_queue_length(context: Any) -> tuple[float, dict[str, Any]]:
    """Serve's own count is of calls, and a front has about one open whatever it has sent."""
    lengths = (context.aggregated_metrics or {}).get(QUEUE_LENGTH)
    if not lengths:
        return context.target_num_replicas, {}
    return sum(lengths.values()) / context.config.target_ongoing_requests, {}
