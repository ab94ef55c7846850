"""The tables of `stretto bench --profile`: where a step's time goes, beside what it must take."""

from rich.table import Column, Table

from stretto.backends.backend import Backend
from stretto.backends.native.backend import NativeBackend
from stretto.backends.native.limits import Limits
from stretto.backends.native.profile import OpCost, Profiler
from stretto.cli.timing import Interval
from stretto.errors import ConfigError

_HEADINGS = ("ms a step", "of the step", "of the limit")


def start_profiler(backend: Backend) -> Profiler:
    if not isinstance(backend, NativeBackend):
        raise ConfigError(
            f"--profile times the native kernels, but the device is {backend.name}. "
            "Use --device cpu."
        )
    backend.profiler.enabled = True
    return backend.profiler


def profile_table(title: str, interval: Interval, profiler: Profiler, limits: Limits) -> Table:
    costs = profiler.costs(interval.start.at_s, interval.end.at_s)
    passes_s = sum(cost.seconds for cost in costs.values())
    costs["sampling"] = OpCost(interval.compute_s - passes_s)
    costs["Python"] = OpCost(interval.seconds - interval.compute_s)
    figures = (Column(heading, justify="right") for heading in _HEADINGS)
    table = Table(title, *figures, "limit", box=None, pad_edge=False)

    def add_row(name: str, seconds: float, least_s: float, limit: str) -> None:
        table.add_row(
            name,
            f"{seconds / interval.steps * 1e3:,.3f}",
            f"{seconds / interval.seconds:.1%}",
            f"{least_s / seconds:.0%}" if least_s else "",
            limit if least_s else "",
        )

    total_least_s = 0.0
    for name, cost in sorted(costs.items(), key=lambda item: -item[1].seconds):
        least_s, limit = limits.least_time(cost.work)
        total_least_s += least_s
        add_row(name, cost.seconds, least_s, limit)
    add_row("step", interval.seconds, total_least_s, "")
    return table
