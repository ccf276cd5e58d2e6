"""Compares finished runs: a row for each experiment, with the mean and a 95% interval over seeds.

    recurrent-rl-compare runs/*
    recurrent-rl-compare runs/* --format latex --plot curves.png --x seconds
    recurrent-rl-compare runs/* --statistic iqm --label runs/a "With memory" --label runs/b "Without"

Runs share a row only if their name, code, settings, lineage and way of scoring are the same.
Unfinished runs and repeats of a seed are left out, and listed on standard error.
"""

import math
from pathlib import Path
from typing import Any, Literal

import tyro

from recurrent_rl.groups import Groups, group, warn

try:
    from recurrent_rl.intervals import Statistic, estimate
    from recurrent_rl.plots import plot_groups
    from recurrent_rl.tables import cell, number, table
except ImportError as error:
    raise SystemExit(f"error: {error}: pip install matplotlib scipy tabulate") from None


def _tables(groups: Groups, key: str, form: str, statistic: Statistic) -> list[list[list[str]]]:
    """The rows of a table for each way of scoring, since scores of different things cannot be ranked."""
    ways: list[Any] = []
    tables: dict[int, list[list[str]]] = {}
    for label, runs in groups.items():
        scores = []
        for run in runs:
            if isinstance(score := run.summary.get(key), int | float) and math.isfinite(score):
                scores.append(score)
            else:
                warn(f"left out {run.path}: its summary.json has no number for {key}")
        if scores:
            ways.append(runs[0].experiment.scoring if key.startswith("eval_") else None)
            figures = [number(x, form) for x in estimate(scores, statistic)]
            tables.setdefault(ways.index(ways[-1]), []).append([cell(label, form), str(len(scores)), *figures])
    if not tables:
        raise SystemExit(f"error: no run has a number for {key}")
    return list(tables.values())


def _compare(
    folders: tyro.conf.Positional[list[Path]],
    key: str = "eval_return_mean",
    format: Literal["markdown", "csv", "latex"] = "markdown",
    plot: Path | None = None,
    tag: str = "charts/episodic_return",
    x: Literal["steps", "seconds"] = "steps",
    statistic: Statistic = "mean",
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
    groups = group(folders, label)
    name = {"mean": "Mean", "iqm": "IQM"}[statistic]
    head = ["Runs", "Seeds", cell(f"{name} {key}", format), "95% from", "95% to"]
    tables = _tables(groups, key, format, statistic)
    if len(tables) > 1:
        warn(
            f"warning: the runs were scored in {len(tables)} ways, as their labels show, and cannot be ranked together"
        )
    if format == "csv":  # a file has one head
        tables = [[row for rows in tables for row in rows]]
    print("\n\n".join(table(head, rows, format) for rows in tables))
    if plot:
        plot_groups(groups, plot, tag, x, statistic)


def main() -> None:
    tyro.cli(_compare, description=__doc__)


if __name__ == "__main__":
    main()
