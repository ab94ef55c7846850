"""Each row's model, built once, with its oracle: the calls run alone and cold."""

from functools import cache

import pytest

pytest.register_assert_rewrite(*(f"tests.composition.{name}" for name in ("calls", "crash")))

from tests.composition.calls import Bench  # noqa: E402


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda model: model.build(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def bench_of(folder_of):
    return cache(lambda model: Bench(folder_of(model), model.ask))


@pytest.fixture
def bench(model, bench_of):
    return bench_of(model)
