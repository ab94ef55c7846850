"""What the sdist and the wheel hold, against the repository and against PyPA's own checkers."""

import json
import re
import tarfile
import zipfile

import pytest
from packaging.metadata import Metadata
from packaging.utils import parse_wheel_filename

from stretto.version import __version__
from tests.install.declared import USERS

pytestmark = pytest.mark.slow

INFO = f"stretto-{__version__}.dist-info"


def test_the_sdist_holds_the_repository_and_none_of_its_litter(sdist, tracked):
    with tarfile.open(sdist) as archive:
        names = set(archive.getnames())
    assert names == {f"stretto-{__version__}/{name}" for name in {*tracked, "PKG-INFO"}}


def test_the_wheel_holds_the_package_one_compiled_module_and_the_licences(wheel, tracked):
    with zipfile.ZipFile(wheel) as archive:
        names = {member.filename for member in archive.infolist() if not member.is_dir()}
    package = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
    assert (
        {
            "stretto/py.typed",
            "stretto/backends/native/_core.pyi",
            "stretto/server/playground/index.html",
        }
        <= package
        <= names
    )
    assert {f"{INFO}/licenses/LICENSE", f"{INFO}/licenses/THIRD-PARTY-LICENSES"} <= names
    (compiled,) = (name for name in names - package if not name.startswith(INFO))
    assert re.fullmatch(r"stretto/backends/native/_core\..+\.so", compiled)


def test_the_metadata_is_valid(wheel, sdist, tools):
    with zipfile.ZipFile(wheel) as archive:
        metadata = Metadata.from_email(archive.read(f"{INFO}/METADATA"), validate=True)
    assert (str(metadata.version), metadata.license_expression) == (__version__, "Apache-2.0")
    assert [version in metadata.requires_python for version in ("3.10", "3.11")] == [False, True]
    assert set(metadata.provides_extra) == {"dev", *USERS}
    assert tools.call("twine", "check", "--strict", wheel, sdist).count("PASSED") == 2


def test_the_wheel_needs_no_library_but_the_systems_own(wheel, tools):
    report = json.loads(tools.call("auditwheel", "show", "--json", wheel))
    assert report["overall_tag"].startswith("manylinux_") and not report["external_libs"], report


def test_from_python_3_12_on_one_wheel_serves_all(wheel, tools):
    (tag,) = {f"{each.interpreter}-{each.abi}" for each in parse_wheel_filename(wheel.name)[3]}
    is_first = tools.call("python", "--version").startswith("Python 3.11.")
    assert tag == ("cp311-cp311" if is_first else "cp312-abi3")
    if not is_first:
        tools.call("abi3audit", "--strict", wheel)


@pytest.mark.parametrize(
    ("flags", "platforms"),
    [
        ("--platform linux --archs x86_64,aarch64", ["manylinux_x86_64", "manylinux_aarch64"]),
        ("--platform macos", ["macosx_arm64"]),
    ],
)
def test_cibuildwheel_reads_its_settings(repository, tools, flags, platforms):
    said = tools.call("cibuildwheel", "--print-build-identifiers", *flags.split(), repository)
    assert set(said.split()) == {f"cp3{n}-{each}" for n in range(11, 15) for each in platforms}
