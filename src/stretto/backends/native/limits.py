"""The limits that this machine puts on inference."""

from dataclasses import dataclass

from stretto.backends.native.device import choose_isa, open_device
from stretto.backends.native.work import Work
from stretto.machine import available_memory_bytes

_BEYOND_ANY_CACHE_BYTES = 2**30


@dataclass(frozen=True)
class Limits:
    read_gb_s: float  # bounds one stream, which reads every weight for each token
    int8_gmac_s: float  # bounds prompts on quantised weights
    fp32_gmac_s: float  # bounds attention, and prompts on float weights

    def least_time(self, work: Work) -> tuple[float, str]:
        """The seconds that the work must take, and the limit that makes it so."""
        return max(
            (work.read_bytes / self.read_gb_s / 1e9, "read"),
            (work.int8_macs / self.int8_gmac_s / 1e9, "int8"),
            (work.float_macs / self.fp32_gmac_s / 1e9, "float32"),
        )


def measure_limits(threads: int) -> Limits:
    device = open_device(choose_isa(), threads)
    nbytes = min(_BEYOND_ANY_CACHE_BYTES, available_memory_bytes() // 2)
    return Limits(
        device.read_bytes_per_s(nbytes) / 1e9,
        device.int8_macs_per_s() / 1e9,
        device.float_macs_per_s() / 1e9,
    )
