"""Opens the back end that a device names, importing only that one."""

from stretto.backends.backend import Backend
from stretto.config import Device
from stretto.errors import ConfigError


def open_backend(device: Device, threads: int) -> Backend:
    if device != "torch":
        from stretto.backends.native.backend import NativeBackend

        return NativeBackend(threads)
    try:
        from stretto.backends.torch.backend import TorchBackend
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ConfigError(
            "The torch device needs PyTorch. Install Stretto with its `torch` extra."
        ) from error
    return TorchBackend(threads)
