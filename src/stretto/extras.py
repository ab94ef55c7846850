"""Says how to install the optional packages that a feature needs."""

from importlib.util import find_spec
from typing import Literal

from stretto.errors import ModelError

Extra = Literal["speech", "diffusion", "otel", "ray"]

_MODULES: dict[Extra, tuple[str, ...]] = {
    "speech": ("piper", "onnx", "onnxruntime", "av"),
    "diffusion": ("diffusers", "transformers", "torch"),
    "otel": ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http"),
    "ray": ("ray", "aiohttp", "grpc", "pyarrow"),
}


def require_extra(extra: Extra, user: str) -> None:
    """Imports nothing, so it is quick enough to come before a download."""
    if missing := [name for name in _MODULES[extra] if not _is_installed(name)]:
        raise ModelError(
            f"{user} needs the {extra} extra, for {', '.join(missing)}. Install it with "
            f"`pip install 'stretto[{extra}]'`, using the pip of Stretto's own environment."
        )


def _is_installed(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError:  # one of the packages around it
        return False
