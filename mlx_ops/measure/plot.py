"""Draws comparisons as bars."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mlx_ops.measure.compare import Comparison


def save(path: Path, title: str, sides: Sequence[str], cases: Mapping[str, Comparison]) -> None:
    """Each case gets a bar for each side, whose length is its share of a copy's speed."""
    figure = Figure((8, 1.6 + 0.7 * len(cases)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(cases))
    for k, name in enumerate(sides):
        found = [[*vars(each).values()][k] for each in cases.values()]
        bars = axes.barh(
            places + 0.28 * (k - 1), [100 * x.share_of_copy for x in found], 0.26, label=name
        )
        axes.bar_label(bars, [f"{x.seconds * 1e6:,.0f} µs" for x in found], padding=3)
    axes.set_yticks(places, [*cases])
    axes.set(title=title, xlabel="Share of a copy's speed, %")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(sides), frameon=False)
    figure.savefig(path, dpi=120)
