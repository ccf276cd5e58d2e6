"""Rewrites the tables in docs/benchmarks.md, and the plots beside it, from the records.

python -m benchmarks.report
"""

import re
import statistics
from collections.abc import Iterable

from matplotlib.figure import Figure

from benchmarks.experiments import CARTPOLE, DISTANCES, EXPERIMENTS, LANDER, PENDULUM, PPO, WHOLESEQ
from benchmarks.plot import draw
from benchmarks.records import ROOT, load

PAGE, PLOTS = ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "images"
CONTENDERS = {"": ("ppo_lstm", "C0"), "wholeseq-": (WHOLESEQ, "C1"), "dqn-": ("dqn_lstm_episodic", "C2")}
CONTENDERS["zoo-"] = ("RecurrentPPO, RL Zoo's settings", "C3")
TASKS = {"lander": LANDER, "cartpole": CARTPOLE, "pendulum": PENDULUM}
TASKS |= {"mountaincar": "MountainCarContinuousNoVel-v0", "lander-continuous": "LunarLanderContinuousNoVel-v2"}


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def score(x: float) -> str:
    return f"{x:.2f}" if abs(x) < 20 else f"{x:.1f}"


def learning_table(pattern: str) -> str:
    """A row for each experiment whose name matches."""
    rows = []
    for name in filter(re.compile(pattern).fullmatch, EXPERIMENTS):
        if runs := load(f"learning/{name}.*"):
            steps, seconds, mean = (
                statistics.median(run[key] for run in runs)
                for key in ("global_step", "train_seconds", "eval_return_mean")
            )
            wiped = [run["eval_return_no_memory"] for run in runs]
            seeds = ", ".join(score(run["eval_return_mean"]) for run in runs)
            figures = [
                f"{steps / 1000:,.0f}k",
                seeds,
                f"**{score(mean)}**",
                "" if None in wiped else score(statistics.median(wiped)),
            ]
            rows.append([f"`{name}`", runs[0]["flags"]["env_id"].rpartition(":")[2], *figures, f"{seconds:.0f}"])
    return table(["Experiment", "Env", "Steps", "Each seed, from 1", "Median", "Memory wiped", "Seconds"], rows)


def speed_table(cases: str) -> str:
    rows = []
    for case in cases.split():
        rounds = load(f"speed/{case}")[0]["rounds"]
        first = next(iter(rounds[0]))
        for name, figures in rounds[0].items():
            median = {key: statistics.median(r[name][key] for r in rounds) for key in figures}
            ratios = ", ".join(f"{r[first]['sps'] / r[name]['sps']:.2f}" for r in rounds)
            shares = " / ".join(f"{median[key]:.0%}" for key in ("env", "acting", "update") if key in median)
            label, ratios = (f"`{case}`", "") if name == first else ("", ratios)
            rows.append([label, name, f"{median['sps']:,.0f}", ratios, shares])
    return table(["Case", "Contender", "Steps/s", "First row over this one, each round", "Env / acting / update"], rows)


def memory_table(_: str) -> str:
    rows = []
    for row in load("memory")[0]["rows"]:
        flags = row["flags"]
        size = f"{flags['buffer_size']:,} steps" if "buffer_size" in flags else f"{flags.get('num_envs', 16)} envs"
        figures = (str(row[key] or "") for key in ("halfway_mb", "end_mb", "peak_mb", "sample_ms"))
        rows.append([row["script"], size, *figures])
    return table(["Script", "Size", "MB halfway", "MB at the end", "Peak MB", "ms to sample"], rows)


def plot_learning(tasks: list[str], name: str) -> None:
    figure = Figure((10, 3.2 * len(tasks)), dpi=80, layout="constrained")
    for task, row in zip(tasks, figure.subplots(len(tasks), 2, sharey="row", squeeze=False), strict=True):
        for x, axes in zip(("steps", "seconds"), row, strict=True):
            for prefix, (label, colour) in CONTENDERS.items():
                if runs := load(f"learning/{prefix}{task}.*"):
                    draw(axes, f"{label} (n={len(runs)})", [run["curve"] for run in runs], x, color=colour)
        row[0].set(title=TASKS[task], ylabel="training return")
        row[1].legend(fontsize="small", loc="lower right")
    figure.savefig(PLOTS / name)


def plot_cue() -> None:
    figure = Figure((6, 3.5), dpi=90, layout="constrained")
    axes = figure.subplots()
    for script, colour in ((PPO, "C0"), (WHOLESEQ, "C1")):
        scores = {d: [run["eval_return_mean"] for run in load(f"learning/cue-{script}-{d}.*")] for d in DISTANCES}
        scores = {distance: values for distance, values in scores.items() if values}
        axes.plot(list(scores), [statistics.median(values) for values in scores.values()], color=colour, label=script)
        for distance, values in scores.items():
            axes.plot([distance] * len(values), values, "o", color=colour, alpha=0.6)
    axes.axhline(1 / 3, color="grey", linestyle=":", label="chance")
    axes.set(xlabel="steps from cue to answer", ylabel="success rate", ylim=(0, 1.05), xticks=list(DISTANCES))
    axes.legend()
    figure.savefig(PLOTS / "cue.png")


def filled(page: str) -> str:
    """Each table stands between `<!-- KIND: WHICH -->` and `<!-- end -->`."""
    makers = {"learning": learning_table, "speed": speed_table, "memory": memory_table}
    return re.sub(
        r"(?s)(<!-- (\w+): ([^\n]*) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{makers[m[2]](m[3])}\n{m[4]}", page
    )


if __name__ == "__main__":
    PLOTS.mkdir(exist_ok=True)
    plot_learning(["lander"], "lander.png")
    plot_learning(list(TASKS)[1:], "learning.png")
    plot_cue()
    PAGE.write_text(filled(PAGE.read_text()))
