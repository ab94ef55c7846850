"""The back ends under test: the reference, and the native one on each instruction set here."""

import pytest

from stretto.backends.native import _core
from stretto.backends.torch.backend import TorchBackend
from tests.backends.harness import open_native


@pytest.fixture(scope="package", params=_core.instruction_sets())
def isa(request):
    return request.param


@pytest.fixture(scope="package")
def native(isa):
    """Three threads share most amounts of work unevenly."""
    return open_native(isa, threads=3)


@pytest.fixture(scope="package")
def single(isa):
    return open_native(isa, threads=1)


@pytest.fixture(scope="package")
def reference():
    return TorchBackend(threads=1)


@pytest.fixture(scope="package", params=["torch", *_core.instruction_sets()])
def backend(request, reference):
    """For the rules that every back end keeps."""
    return reference if request.param == "torch" else open_native(request.param, threads=3)
