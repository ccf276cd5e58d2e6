"""Draws the learning curves of groups of runs."""

import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from recurrent_rl.groups import Groups, warn
from recurrent_rl.intervals import Statistic, estimate
from recurrent_rl.runs import RunFolder, read_curve, thin

_X_LABELS = {"steps": "env steps", "seconds": "seconds of training"}
_MOST_OVERLAID = 6  # groups; more bands than this hide each other, so then each gets a panel


def _caption(text: str, width: int) -> str:
    """A user's text for matplotlib, wrapped, and not read as a formula."""
    return textwrap.fill(text, width, break_on_hyphens=False).replace("$", r"\$")


def _draw(axes: Axes, label: str, curves: list[Any], x: str, *, statistic: Statistic = "mean", **style: Any) -> None:
    """Draws the statistic and its 95% interval, over the stretch that every seed covers."""
    column, arrays = list(_X_LABELS).index(x), [np.array(curve) for curve in curves]
    first = max(curve[0, column] for curve in arrays)
    last = min(curve[-1, column] for curve in arrays)
    if first >= last:  # a line through one point would not show
        last, style = first, {"marker": "o"} | style
    grid = np.linspace(first, last, 100)
    centre, low, high = estimate([np.interp(grid, curve[:, column], curve[:, 2]) for curve in arrays], statistic)
    (line,) = axes.plot(grid, centre, label=_caption(label, 110), **style)
    axes.fill_between(grid, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set_xlabel(_X_LABELS[x])
    axes.grid(visible=True, alpha=0.3)


def _curves(runs: list[RunFolder], tag: str) -> list[Any]:
    curves = []
    for run in runs:
        try:
            curves.append(thin(read_curve(run.path, tag), 100))
        except SystemExit:
            warn(f"left out of the plot {run.path}: it has no values of {tag}")
    return curves


def _fit_to_seeds(axes: Axes, groups: list[list[Any]]) -> None:
    """Two seeds give an interval many times their spread, which would flatten every line if it set the scale."""
    values = np.array([value for curves in groups for curve in curves for _, _, value in curve])
    values = values[np.isfinite(values)]
    if values.size and (margin := 0.05 * np.ptp(values)):
        axes.set_ylim(values.min() - margin, values.max() + margin)


def _overlay(curves: dict[str, list[Any]], x: str, statistic: Statistic) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for label, seeds in curves.items():
        _draw(axes, label, seeds, x, statistic=statistic)
    _fit_to_seeds(axes, list(curves.values()))
    # The space keeps a label that begins with an underscore, which matplotlib takes as a wish to be left out.
    labels = [f" {line.get_label()}" for line in axes.lines]
    figure.legend(axes.lines, labels, fontsize="small", loc="outside lower center")
    return figure


def _panels(curves: dict[str, list[Any]], envs: dict[str, Any], x: str, statistic: Statistic) -> Figure:
    """A panel for each group, with the other groups on its env in grey behind it."""
    titles = {label: _caption(label, 36) for label in curves}
    columns = math.ceil(math.sqrt(len(curves)))
    rows = math.ceil(len(curves) / columns)
    title_inches = 0.15 * max(len(title.splitlines()) for title in titles.values())
    figure = Figure((3.2 * columns, (2.1 + title_inches) * rows), layout="constrained")
    panels = {label: figure.add_subplot(rows, columns, i + 1) for i, label in enumerate(curves)}
    for label, axes in panels.items():
        _draw(axes, label, curves[label], x, statistic=statistic, zorder=3)
        axes.set_title(titles[label], fontsize="small")
        axes.set_xlabel("")
        axes.tick_params(labelsize="small")
        axes.locator_params(nbins=4)
    for label, axes in panels.items():
        peers = [other for other in curves if envs[other] == envs[label]]
        for other in peers:
            axes.plot(*panels[other].lines[0].get_data(), color="0.8", linewidth=0.7, zorder=0.5)
        _fit_to_seeds(axes, [curves[other] for other in peers])
    figure.supxlabel(_X_LABELS[x], fontsize="medium")
    return figure


def plot_groups(groups: Groups, out: Path, tag: str, x: str, statistic: Statistic = "mean") -> None:
    curves, envs = {}, {}
    for label, runs in groups.items():
        if seeds := _curves(runs, tag):
            title = f"{label} (n={len(seeds)})"
            curves[title] = seeds
            envs[title] = runs[0].summary["args"].get("env_id")
    if not curves:
        raise SystemExit(f"error: no run has values of {tag}")
    figure = _overlay(curves, x, statistic) if len(curves) <= _MOST_OVERLAID else _panels(curves, envs, x, statistic)
    figure.supylabel(_caption(tag, 60), fontsize="medium")
    save(figure, out)


def save(figure: Figure, out: Path) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot write {out}: {error}") from None
    warn(f"wrote {out}")
