"""A field that changes a chat's answer is honoured in the other dialects, or refused by name."""

import pytest

from tests.server.dialects.wire import MESSAGES, RESPONSES, taken
from tests.server.every_route.wire import post, refusal
from tests.server.harness import CHAT


@pytest.mark.parametrize("dialect", [RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("vllm_xargs", {"say": [300]}),
        ("structured_outputs", {"regex": "[a-c]+"}),
        ("logit_bias", {"300": 100}),
        ("allowed_token_ids", [300]),
        ("bad_words", ["fox"]),
        ("stop_token_ids", [300]),
        ("skip_special_tokens", False),
        ("include_stop_str_in_output", True),
        ("thinking_token_budget", 2),
        ("n", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_never_ignored(small, dialect, name, value):
    with taken(small) as requests:
        response = post(small, dialect, seed=1, **{name: value})
        assert post(small, CHAT, seed=1, **{name: value}).is_success
    if response.is_success:
        assert requests[0].params == requests[1].params
    else:
        assert name in refusal(response)["message"]
