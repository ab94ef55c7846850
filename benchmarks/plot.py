"""Draws how many times as fast as each peer Stretto is, for a light page or a dark one."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.comparison import PEERS, Comparison, contests
from benchmarks.errors import BenchmarkError
from benchmarks.hardware import NATIVE
from benchmarks.models import TITLES
from benchmarks.workloads import WORKLOADS

_INK = "#777f89"  # about 4 to 1 against both white and black
_COLOURS = ("#4c9be8", "#f0a13c", "#4fbf9f", "#c58be0")
_TARGET = {"color": "#e5484d", "linewidth": 1.6}
_PAR = {"color": _INK, "linewidth": 0.8, "linestyle": (0, (3, 3))}
_GROUP_WIDTH = 0.84
_STYLE = {
    "font.size": 9,
    **dict.fromkeys(
        ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK
    ),
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.hashsalt": "stretto",  # the same results give the same file
}


def plot_speed(comparisons: Sequence[Comparison], file: Path) -> None:
    """A row of panels for each peer, and a column for each model."""
    by_peer = {peer: each for (peer, isa), each in contests(comparisons).items() if isa == NATIVE}
    shown = [comparison for each in by_peer.values() for comparison in each]
    if not shown:
        raise BenchmarkError("No result has Stretto beside a peer, so there is nothing to plot.")
    models = list(dict.fromkeys(each.model for each in shown))
    colours = dict(zip(dict.fromkeys(each.kind for each in shown), cycle(_COLOURS)))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.3 * len(models), 0.4 + 2.1 * len(by_peer)), layout="constrained")
        grid = figure.subplots(len(by_peer), len(models), sharey="row", squeeze=False)
        for row, (peer, contest) in zip(grid, by_peer.items(), strict=True):
            for axes, model in zip(row, models, strict=True):
                _draw_panel(axes, [each for each in contest if each.model == model], peer, colours)
            row[0].set_ylabel(f"times as fast as\n{PEERS[peer]}")
        for axes, model in zip(grid[0], models, strict=True):
            axes.set_title(TITLES[model], fontweight="bold")
        keys = [Patch(color=colour, label=kind) for kind, colour in colours.items()]
        keys += [Line2D([], [], label="target", **_TARGET), Line2D([], [], label="as fast", **_PAR)]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        try:
            figure.savefig(file, transparent=True, dpi=150, metadata={"Date": None})
        except (OSError, ValueError) as error:
            raise BenchmarkError(f"Cannot write the plot to {file}: {error}") from error


def _draw_panel(
    axes: Axes, comparisons: Sequence[Comparison], peer: str, colours: Mapping[str, str]
) -> None:
    kinds = [kind for kind in colours if any(each.kind == kind for each in comparisons)]
    width = _GROUP_WIDTH / len(colours)
    for each in comparisons:
        offset = (kinds.index(each.kind) - (len(kinds) - 1) / 2) * width
        x = list(WORKLOADS).index(each.workload) + offset
        ratio, target = each.ratio(peer), each.target(peer)
        axes.bar(x, ratio, 0.9 * width, color=colours[each.kind])
        axes.hlines(target, x - width / 2, x + width / 2, **_TARGET)
        axes.annotate(
            f"{ratio:.{1 if ratio >= 2 else 2}f}",
            (x, max(ratio, target)),
            xytext=(0, 3),
            textcoords="offset points",
            ha="center",
            fontsize=7,
        )
    axes.axhline(1, **_PAR)
    axes.set_xticks(range(len(WORKLOADS)), list(WORKLOADS))
    axes.set_xlim(-0.5, len(WORKLOADS) - 0.5)
    axes.margins(y=0.12)
    axes.tick_params(axis="x", length=0)
    axes.spines[["top", "right"]].set_visible(False)
