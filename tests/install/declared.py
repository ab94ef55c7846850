"""What `pyproject.toml` declares, and which of Stretto's modules each extra is for."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.install.environments import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
USERS = {
    "diffusion": ("stages.diffuse",),
    "otel": ("server.watch.traces",),
    "ray": ("cluster.on_ray",),
    "speech": ("stages.speak", "media.sound_decoders", "media.sound_encoders"),
    "torch": ("backends.gpu", "backends.torch", "compat.vllm", "cluster.local", "sampling.check"),
}


def requirements(extra=None):
    """By name. With no extra, they are the core's."""
    lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    return {canonicalize_name(each.name): each for each in map(Requirement, lines)}


def modules():
    """The file of each, by its name within Stretto."""
    package = ROOT / "src" / "stretto"
    files = sorted(package.rglob("*.py"))
    return {".".join(file.relative_to(package).with_suffix("").parts): file for file in files}


def extra_of(module):
    for extra, users in USERS.items():
        if any(f"{module}.".startswith(f"{user}.") for user in users):
            return extra
    return None
