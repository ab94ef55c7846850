"""The small models that the GGUF tests start from."""

from functools import cache

import pytest

from tests.support.gguf_models import BLOCKED, GGUF_FAMILIES, contents_of
from tests.support.models import FAMILIES, build_model


@pytest.fixture(scope="session")
def original(small_model, tmp_path_factory):
    """Returns the safetensors folder of a family that GGUF can hold, or of `BLOCKED`."""

    @cache
    def folder(family):
        recipe = BLOCKED if family == "blocked" else GGUF_FAMILIES[family]
        if recipe == FAMILIES.get(family):
            return small_model(family)
        return build_model(tmp_path_factory.mktemp(family), recipe)

    return folder


@pytest.fixture
def llama(original):
    """Contents of its own, for a test to change."""
    return contents_of(original("llama"))
