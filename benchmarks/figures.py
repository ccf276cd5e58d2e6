"""Draws the plots of docs/benchmarks.md from the records. `python -m benchmarks.report` calls it."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.experiments import DISTANCES, REACH
from benchmarks.store import ROOT, load
from benchmarks.suite import TRAINERS, scores
from benchmarks.tasks import TASKS

PLOTS = ROOT / "docs" / "images"


def plot_suite() -> None:
    figure = Figure((7, 7), dpi=80, layout="constrained")
    axes = figure.subplots()
    for trainer, marker in zip(TRAINERS, "os^x", strict=True):
        if found := scores(load("suite"), trainer):
            means, rows = [np.mean(x) for x in found.values()], [list(TASKS).index(name) for name in found]
            axes.plot(means, rows, marker, label=trainer, fillstyle="full" if marker == "o" else "none")
    axes.set_yticks(range(len(TASKS)), [name + (" †" if task.set_aside else "") for name, task in TASKS.items()])
    axes.set_xlabel("score: 0 is random play, and 1 the reference")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(TRAINERS))
    figure.savefig(PLOTS / "suite.png")


def plot_reach() -> None:
    figure = Figure((6, 3.4), dpi=80, layout="constrained")
    axes = figure.subplots()
    axes.set_xlim(0.8 * min(DISTANCES), 1.2 * max(DISTANCES))
    for name in REACH:
        runs = {distance: found for distance in DISTANCES if (found := load("learning", f"{name}-cue-{distance}"))}
        means = [np.mean([run["eval_return_mean"] for run in found]) for found in runs.values()]
        axes.plot(list(runs), means, "o-", label=name, alpha=0.7)
    axes.axhline(1 / 3, color="grey", linestyle=":", label="chance")
    axes.set(xscale="log", xlabel="steps from the cue to the answer", ylabel="share of right answers", ylim=(0, 1.05))
    axes.set_xticks(list(DISTANCES), [str(distance) for distance in DISTANCES])
    axes.legend(fontsize="small")
    figure.savefig(PLOTS / "reach.png")
