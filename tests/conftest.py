"""Fixtures that the whole suite shares."""

import pytest

from stretto.loading.hub import resolve_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real chat model, downloaded once."""
    return resolve_model(SMOLLM)
