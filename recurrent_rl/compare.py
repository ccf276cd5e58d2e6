"""Compares finished runs: a row for each group of settings, with the mean and a 95% interval over seeds.

    recurrent-rl-compare runs/*
    recurrent-rl-compare runs/* --format latex --plot curves.png --x seconds
    recurrent-rl-compare runs/* --statistic iqm --label runs/a "With memory" --label runs/b "Without"

Unfinished runs and repeats of a seed are left out, and listed on standard error.
"""

import csv
import io
import json
import math
import os
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from recurrent_rl.runs import RunFolder, Unusable, _find_runs, _origin, read_curve, read_run, thin

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from scipy import stats
    from tabulate import tabulate
except ImportError as error:
    raise SystemExit(f"error: {error}: pip install matplotlib scipy tabulate") from None

X_LABELS = {"steps": "env steps", "seconds": "seconds of training"}
_Statistic = Literal["mean", "iqm"]
_TASK = ["env_id", "env_kwargs", "total_timesteps"]  # what means the same in every script
_MOST_OVERLAID = 6  # groups; more bands than this hide each other, so then each gets a panel


def _warn(message: str) -> None:
    print(message, file=sys.stderr)


def _read(folders: Sequence[Path]) -> list[RunFolder]:
    """A folder that holds runs stands for them."""
    runs, paths = [], dict[str, Path]()
    for folder in folders:
        if not os.path.lexists(folder):
            raise SystemExit(f"error: there is no folder {folder}")
        for path in _find_runs(folder):
            paths.setdefault(os.path.realpath(path), path)
    for path in paths.values():
        try:
            runs.append(read_run(path))
        except Unusable as reason:
            _warn(f"left out {path}: {reason}")
    return runs


def _experiment(run: RunFolder, runs: list[RunFolder]) -> str:
    """Equal settings under several names are one experiment, unless a seed repeats: then the code differed."""
    alike = {(other.exp_name, other.seed) for other in runs if other.settings == run.settings}
    is_apart = len(alike) > len({seed for _, seed in alike})
    return run.exp_name if is_apart else "+".join(sorted({name for name, _ in alike}))


def _label(run: RunFolder, runs: list[RunFolder]) -> str:
    """What tells a run's settings from the others. Flags are compared within a script, since each has its defaults."""
    script, everyone = run.settings["script"], [other.settings for other in runs]
    peers = [other for other in everyone if other["script"] == script]
    words = [_experiment(run, runs)]
    if len(peers) < len(everyone) and script not in words:
        words.append(f"({script})")
    for name, value in run.settings.items():
        others = [other for other in everyone if name in other] if name in _TASK else peers
        if any(other.get(name) != value for other in others):
            text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
            words.append(text if name == "env_id" else f"{name}={text}")
    return " ".join(words)


def _warn_of_shared_starts(runs: list[RunFolder]) -> None:
    """A resume may take a new --seed, but all that it had learned by then came from the old one."""
    resumed = [run.path for run in runs if run.summary.get("args", {}).get("resume")]
    if len(runs) == 1 or not resumed:
        return
    families = defaultdict(list)
    for run in runs:
        families[_origin(run.path)].append(run.path)
    for path in families.pop(None, []):
        if path in resumed:
            _warn(f"warning: {path} was resumed from a run that cannot be traced, so may not be an independent seed")
    for paths in families.values():
        if len(paths) > 1 and set(paths) & set(resumed):
            names = ", ".join(map(str, paths))
            _warn(f"warning: {names} go back to one run, so they are not independent seeds: the interval is too narrow")


def group(folders: Sequence[Path]) -> dict[str, list[RunFolder]]:
    """Finished runs by label, one for each seed. Of several with one seed, the first that was named counts."""
    runs, groups = _read(folders), defaultdict[str, dict[int, RunFolder]](dict)
    for run in runs:
        seeds = groups[_label(run, runs)]
        if seeds.setdefault(run.seed, run) is not run:
            _warn(f"left out {run.path}: it repeats seed {run.seed} of {seeds[run.seed].path}")
    if not groups:
        raise SystemExit("error: give at least one finished training run's folder")
    for seeds in groups.values():
        _warn_of_shared_starts(list(seeds.values()))
    return {label: [seeds[seed] for seed in sorted(seeds)] for label, seeds in groups.items()}


def _rename(groups: dict[str, list[RunFolder]], labels: Sequence[tuple[Path, str]]) -> dict[str, list[RunFolder]]:
    """Each label goes to the group that has a run in its folder."""
    names: dict[str, str] = {}
    for folder, text in labels:
        inside = {os.path.realpath(path) for path in _find_runs(folder)}
        matches = [old for old, runs in groups.items() if any(os.path.realpath(run.path) in inside for run in runs)]
        if len(matches) != 1:
            raise SystemExit(f"error: --label {folder} must hold counted runs of one group, not of {len(matches)}")
        if names.setdefault(matches[0], text) != text:
            raise SystemExit(f"error: the group {matches[0]} has two labels, {names[matches[0]]!r} and {text!r}")
    renamed = {}
    for old, runs in groups.items():
        if (text := names.get(old, old)) in renamed:
            raise SystemExit(f"error: two groups would have the label {text!r}")
        renamed[text] = runs
    return renamed


def interval(values: Any) -> tuple[Any, Any]:
    """The mean over the first axis, and half the width of its 95% interval by Student's t. One seed has none: NaN."""
    values, n = np.asarray(values, float), len(values)
    half = stats.t.ppf(0.975, n - 1) * stats.sem(values) if n > 1 else np.full_like(values[0], np.nan)
    return values.mean(0), half


def _iqm(values: np.ndarray, axis: int = 0) -> np.ndarray:
    return stats.trim_mean(values, 0.25, axis)


def _estimate(values: Any, statistic: _Statistic) -> tuple[Any, Any, Any]:
    """The statistic over the first axis, and the two ends of its 95% interval."""
    if statistic == "mean" or len(values) == 1:
        mean, half = interval(values)
        return mean, mean - half, mean + half
    values = np.sort(np.asarray(values, float), axis=0)  # so that the draws do not depend on the seeds' order
    # Percentiles, as in Agarwal et al. 2021, "Deep RL at the Edge of the Statistical Precipice": they stay in range.
    result = stats.bootstrap([values], _iqm, n_resamples=5000, batch=500, method="percentile", random_state=0)
    return _iqm(values), result.confidence_interval.low, result.confidence_interval.high


def table(head: list[str], rows: list[list[str]], form: str = "markdown") -> str:
    if form == "csv":
        # A spreadsheet would take a label that begins like a formula for one.
        rows = [[re.sub(r"^(?=\s*[=+@-])", "'", label), *rest] for label, *rest in rows]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([head, *rows])
        return text.getvalue().rstrip()
    if form == "latex":
        # tabulate leaves these: [ and * are options to the row before, -- is a dash, and so is | in the default font.
        latex = tabulate(rows, head, "latex_booktabs", disable_numparse=True)
        return re.sub(r"[\[*]|-(?=-)", r"{\g<0>}", latex).replace("|", r"\textbar{}")
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _cell(text: str, form: str) -> str:
    """A user's text on one line. `table` takes Markdown as it is, so that is escaped here."""
    text = " ".join(text.splitlines())
    if form != "markdown":
        return text
    # An underscore between two letters is no emphasis.
    return re.sub(r"[|*`<\[\\$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _rows(groups: dict[str, list[RunFolder]], key: str, form: str, statistic: _Statistic) -> list[list[str]]:
    rows = []
    for label, runs in groups.items():
        scored = []
        for run in runs:
            if isinstance(score := run.summary.get(key), int | float) and math.isfinite(score):
                scored.append(run)
            else:
                _warn(f"left out {run.path}: its summary.json has no number for {key}")
        for name in ("eval_max_steps", "eval_env_kwargs") if key.startswith("eval_") else ():
            values = [run.summary["args"].get(name) or None for run in scored]
            if any(value != values[0] for value in values):
                _warn(f"warning: the runs of {label} were scored with different --{name.replace('_', '-')}")
        if scored:
            digits = ".10g" if form == "csv" else ".4g"
            figures = _estimate([run.summary[key] for run in scored], statistic)
            texts = ["" if np.isnan(x) else f"{x:{digits}}" for x in figures]
            rows.append([_cell(label, form), str(len(scored)), *texts])
    if not rows:
        raise SystemExit(f"error: no run has a number for {key}")
    return rows


def _caption(text: str, width: int) -> str:
    """A user's text for matplotlib, wrapped, and not read as a formula."""
    return textwrap.fill(text, width, break_on_hyphens=False).replace("$", r"\$")


def draw(axes: Axes, label: str, curves: list[Any], x: str, *, statistic: _Statistic = "mean", **style: Any) -> None:
    """Draws the statistic and its 95% interval, over the stretch that every seed covers."""
    column, arrays = list(X_LABELS).index(x), [np.array(curve) for curve in curves]
    first = max(curve[0, column] for curve in arrays)
    last = min(curve[-1, column] for curve in arrays)
    if first >= last:  # a line through one point would not show
        last, style = first, {"marker": "o"} | style
    grid = np.linspace(first, last, 100)
    centre, low, high = _estimate([np.interp(grid, curve[:, column], curve[:, 2]) for curve in arrays], statistic)
    (line,) = axes.plot(grid, centre, label=_caption(label, 110), **style)
    axes.fill_between(grid, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set_xlabel(X_LABELS[x])
    axes.grid(visible=True, alpha=0.3)


def _curves(runs: list[RunFolder], tag: str) -> list[Any]:
    curves = []
    for run in runs:
        try:
            curves.append(thin(read_curve(run.path, tag), 100))
        except SystemExit:
            _warn(f"left out of the plot {run.path}: it has no values of {tag}")
    return curves


def _fit_to_seeds(axes: Axes, groups: list[list[Any]]) -> None:
    """Two seeds give an interval many times their spread, which would flatten every line if it set the scale."""
    values = np.array([value for curves in groups for curve in curves for _, _, value in curve])
    values = values[np.isfinite(values)]
    if values.size and (margin := 0.05 * np.ptp(values)):
        axes.set_ylim(values.min() - margin, values.max() + margin)


def _overlay(curves: dict[str, list[Any]], x: str, statistic: _Statistic) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for label, seeds in curves.items():
        draw(axes, label, seeds, x, statistic=statistic)
    _fit_to_seeds(axes, list(curves.values()))
    # The space keeps a label that begins with an underscore, which matplotlib takes as a wish to be left out.
    labels = [f" {line.get_label()}" for line in axes.lines]
    figure.legend(axes.lines, labels, fontsize="small", loc="outside lower center")
    return figure


def _panels(curves: dict[str, list[Any]], envs: dict[str, Any], x: str, statistic: _Statistic) -> Figure:
    """A panel for each group, with the other groups on its env in grey behind it."""
    titles = {label: _caption(label, 36) for label in curves}
    columns = math.ceil(math.sqrt(len(curves)))
    rows = math.ceil(len(curves) / columns)
    title_inches = 0.15 * max(len(title.splitlines()) for title in titles.values())
    figure = Figure((3.2 * columns, (2.1 + title_inches) * rows), layout="constrained")
    panels = {label: figure.add_subplot(rows, columns, i + 1) for i, label in enumerate(curves)}
    for label, axes in panels.items():
        draw(axes, label, curves[label], x, statistic=statistic, zorder=3)
        axes.set_title(titles[label], fontsize="small")
        axes.set_xlabel("")
        axes.tick_params(labelsize="small")
        axes.locator_params(nbins=4)
    for label, axes in panels.items():
        peers = [other for other in curves if envs[other] == envs[label]]
        for other in peers:
            axes.plot(*panels[other].lines[0].get_data(), color="0.8", linewidth=0.7, zorder=0.5)
        _fit_to_seeds(axes, [curves[other] for other in peers])
    figure.supxlabel(X_LABELS[x], fontsize="medium")
    return figure


def plot_groups(
    groups: dict[str, list[RunFolder]], out: Path, tag: str, x: str, statistic: _Statistic = "mean"
) -> None:
    curves, envs = {}, {}
    for label, runs in groups.items():
        if seeds := _curves(runs, tag):
            title = f"{label} (n={len(seeds)})"
            curves[title] = seeds
            envs[title] = runs[0].settings.get("env_id")
    if not curves:
        raise SystemExit(f"error: no run has values of {tag}")
    figure = _overlay(curves, x, statistic) if len(curves) <= _MOST_OVERLAID else _panels(curves, envs, x, statistic)
    figure.supylabel(_caption(tag, 60), fontsize="medium")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot write {out}: {error}") from None
    _warn(f"wrote {out}")


def _compare(
    folders: tyro.conf.Positional[list[Path]],
    key: str = "eval_return_mean",
    format: Literal["markdown", "csv", "latex"] = "markdown",
    plot: Path | None = None,
    tag: str = "charts/episodic_return",
    x: Literal["steps", "seconds"] = "steps",
    statistic: _Statistic = "mean",
    label: tyro.conf.UseAppendAction[tuple[tuple[Path, str], ...]] = (),
) -> None:
    """Prints the table, and draws the plot if one is asked for.

    Args:
        folders: run folders, or folders that hold them
        key: the figure in summary.json to compare
        format: of the table
        plot: picture file to draw the curves into
        tag: the logged figure to draw
        x: what to draw it against
        statistic: the mean with Student's interval, or the interquartile mean with a bootstrap interval
        label: a folder, and your own label for the group whose runs it holds; give it once for each group
    """
    groups = _rename(group(folders), label)
    name = {"mean": "Mean", "iqm": "IQM"}[statistic]
    head = ["Runs", "Seeds", _cell(f"{name} {key}", format), "95% from", "95% to"]
    print(table(head, _rows(groups, key, format, statistic), format))
    if plot:
        plot_groups(groups, plot, tag, x, statistic)


def main() -> None:
    tyro.cli(_compare, description=__doc__)


if __name__ == "__main__":
    main()
