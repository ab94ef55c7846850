"""The C++ core passes its checks with each compiler, sanitizer, architecture and processor."""

import pytest

from stretto.backends.native import _core
from tests.csrc.builds import ADDRESS, CLANG, EMULATED_SETS, HOST, THREAD, check, functions, gcc
from tests.support.isas import ROUNDING_ISAS

pytestmark = pytest.mark.slow

# An emulated processor refuses the instructions that it lacks, so these also show that none of a
# higher instruction set has leaked into a lower one's path.
PROCESSORS = {
    ("x86_64", "Nehalem"): ["portable"],
    ("aarch64", "cortex-a53"): ["portable"],
    ("aarch64", "cortex-a76"): ["portable", "neon"],
}
if HOST != "x86_64":  # which runs AVX2 itself
    PROCESSORS["x86_64", "max"] = ["portable", "avx2"]


def test_gcc():
    assert list(check(gcc(HOST))) == _core.instruction_sets()


@pytest.mark.parametrize("build", [gcc("x86_64"), gcc("aarch64"), CLANG], ids=lambda b: b.name)
def test_a_tile_is_compiled_as_one_function(build):
    """A step left out of line spills the tile's sums, and costs three quarters of its speed."""
    names = [name for name in functions(build) if "emulated" not in name]
    assert any("multiply_tile" in name for name in names)
    assert [name for name in names if "add_block" in name or "::accumulate<" in name] == []


def test_clang_with_emulated_avx512():
    assert list(check(CLANG)) == [*_core.instruction_sets(), *EMULATED_SETS]


@pytest.mark.parametrize("build", [ADDRESS, THREAD], ids=lambda build: build.name)
def test_the_sanitizers_find_nothing(build):
    assert set(check(build)) == set(build.only)


@pytest.mark.parametrize(("architecture", "cpu"), PROCESSORS)
def test_a_processor_runs_what_it_has_and_nothing_higher(architecture, cpu):
    assert list(check(gcc(architecture), architecture, cpu)) == PROCESSORS[architecture, cpu]


def kind_of_arithmetic(isa, topic):
    if isa == "portable":
        return "multiply, then add"
    if isa.endswith(ROUNDING_ISAS) and topic == "linear_bf16":
        return f"the dot product of {isa}"  # a processor's and the emulated one are not compared
    return "fused multiply-add"


def test_the_same_arithmetic_gives_the_same_bits_everywhere():
    runs = {"gcc": check(gcc(HOST)), "clang": check(CLANG)}
    runs |= {cpu: check(gcc(architecture), architecture, cpu) for architecture, cpu in PROCESSORS}
    found = {}
    for run, digests in runs.items():
        for isa, topics in digests.items():
            assert topics.keys() == runs["gcc"]["portable"].keys()
            for topic, digest in topics.items():
                owners = found.setdefault((topic, kind_of_arithmetic(isa, topic)), {})
                owners.setdefault(digest, []).append(f"{isa} by {run}")
    assert {key: list(owners.values()) for key, owners in found.items() if len(owners) > 1} == {}
