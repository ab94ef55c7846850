"""What an application's `autoscaling` may hold. Building one starts no Ray."""

import pytest

from stretto import ConfigError
from stretto.cluster import build_app

pytestmark = [pytest.mark.slow, pytest.mark.ray]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"upscale_delay": 1}, "no key 'upscale_delay'. Did you mean upscale_delay_s"),
        ({"min_replicas": 3}, "Ray refuses the deployment m"),
    ],
)
def test_a_mistake_is_named(given, words):
    with pytest.raises(ConfigError, match=words):
        build_app({"model": "m", "autoscaling": {"max_replicas": 2} | given})
