"""Rewrites the tables in docs/benchmarks.md, and the plots beside it, from the records.

python -m benchmarks.report
"""

import re
import statistics
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.experiments import ABLATIONS
from benchmarks.store import ROOT, load
from recurrent_rl.compare import draw, interval, table

PAGE, PLOTS = ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "images"
RACERS = {
    "lander": "ppo_lstm.py",
    "race-release": "ppo_lstm.py 0.1",
    "race-SampleFactory": "Sample Factory",
    "race-RecurrentPPO": "RecurrentPPO",
}


def number(x: float) -> str:
    return f"{x:.2f}" if abs(x) < 20 else f"{x:.0f}"


def with_interval(runs: list[dict[str, Any]], key: str = "eval_return_mean") -> str:
    if not runs:
        return ""
    mean, half = interval([run[key] for run in runs])
    return number(mean) + ("" if np.isnan(half) else f" ± {half:.2f}" if abs(mean) < 20 else f" ± {half:.0f}")


def learning_table(names: str) -> str:
    rows = []
    for name in names.split():
        if not (runs := load("learning", name)):
            continue
        steps, seconds = runs[0]["flags"]["total_timesteps"], statistics.median(run["train_seconds"] for run in runs)
        seeds = ", ".join(number(run["eval_return_mean"]) for run in runs)
        scores = [f"**{with_interval(runs)}**", seeds, with_interval(runs, "eval_return_sampled")]
        rows.append(
            [
                f"`{name}`",
                f"{steps / 1000:,.0f}k",
                *scores,
                with_interval(load("learning", f"release-{name}")),
                f"{seconds:.0f}",
            ]
        )
    head = ["Experiment", "Steps", "Greedy", "Each seed, from 1", "Sampled", "Version 0.1", "Seconds"]
    filled_columns = [i for i in range(len(head)) if any(row[i] for row in rows)]
    return table([head[i] for i in filled_columns], [[row[i] for i in filled_columns] for row in rows])


def ablation_table(tasks: str) -> str:
    def cell(name: str) -> str:
        if not (scores := [run["eval_return_mean"] for run in load("learning", name) if run["seed"] <= 3]):
            return ""
        return f"**{number(statistics.mean(scores))}** ({', '.join(map(number, scores))})"

    suffixes = {"the defaults": ""} | {f"`{name}`": f"-{name}" for name in ABLATIONS}
    rows = [[label, *(cell(task + suffix) for task in tasks.split())] for label, suffix in suffixes.items()]
    return table(["Ablation", *(f"`{task}`" for task in tasks.split())], rows)


def race_table(_: str) -> str:
    rows = []
    for name, label in RACERS.items():
        if runs := load("learning", name):
            each = [f"{r['solved'][1]:.0f}" if r["solved"] else f"cut at {r['train_seconds']:.0f}" for r in runs]
            steps, seconds = np.median([run["solved"] or [np.inf, np.inf] for run in runs], axis=0)
            medians = [f"**{seconds:.0f}**", f"{steps / 1000:.0f}k"] if seconds < np.inf else ["not solved", ""]
            sps = statistics.median(run["global_step"] / run["train_seconds"] for run in runs)
            rows.append([label, *medians, ", ".join(each), f"{sps:,.0f}"])
    return table(["Trainer", "Median seconds", "Median steps", "Seconds, each seed from 1", "Steps/s"], rows)


def speed_table(cases: str) -> str:
    rows = []
    for case in cases.split():
        rounds = load("speed", case)[0]["rounds"]
        first = next(iter(rounds[0]))
        for name, figures in rounds[0].items():
            median = {key: statistics.median(r[name][key] for r in rounds) for key in figures}
            ratios = [r[first]["sps"] / r[name]["sps"] for r in rounds]
            ratio = f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
            shares = " / ".join(f"{median[key]:.0%}" for key in ("env", "acting", "update") if key in median)
            label, ratio = (f"`{case}`", "") if name == first else ("", ratio)
            rows.append([label, name, f"{median['sps']:,.0f}", ratio, shares])
    return table(["Case", "Contender", "Steps/s", "First row over this one", "Env / acting / update"], rows)


def memory_table(_: str) -> str:
    rows = []
    for row in load("memory")[0]["rows"]:
        flags = row["flags"]
        size = f"{flags['buffer_size']:,} steps" if "buffer_size" in flags else f"{flags['num_envs']} envs"
        figures = (str(row[key] or "") for key in ("halfway_mb", "end_mb", "peak_mb", "sample_ms"))
        rows.append([row["script"], size, *figures])
    return table(["Script", "Size", "MB halfway", "MB at the end", "Peak MB", "ms to sample"], rows)


def mutation_table(_: str) -> str:
    def caught(mutants: list[dict[str, Any]], *kinds: str) -> str:
        found = [mutant["caught"] for mutant in mutants if mutant["kind"] in kinds]
        return f"{sum(found)} of {len(found)} ({statistics.mean(found):.0%})"

    rows = [
        [
            r["name"],
            str(len(r["mutants"])),
            f"**{caught(r['mutants'], 'silent', 'crashes')}**",
            caught(r["mutants"], "silent"),
        ]
        for r in load("mutation")
    ]
    return table(["Script", "Mutants", "Caught, of those that change behaviour", "Of those that do so silently"], rows)


def plot_race() -> None:
    figure = Figure((10, 3.6), dpi=80, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for x, axes in zip(("steps", "seconds"), panels, strict=True):
        for name, label in RACERS.items():
            if runs := load("learning", name):
                ending = ", stopped once solved" if all(run["solved"] for run in runs) else ", cut short"
                note = "" if name == "lander" else ending
                draw(axes, f"{label} (n={len(runs)}{note})", [run["curve"] for run in runs], x)
    panels[0].set(title="LunarLanderNoVel", ylabel="training return", ylim=(-300, 320))
    figure.legend(*panels[1].get_legend_handles_labels(), fontsize="small", loc="outside lower center", ncols=4)
    figure.savefig(PLOTS / "lander.png")


def plot_memory() -> None:
    tasks = [task for task in ["cartpole", "lander-500k", "cue-25"] if load("learning", f"{task}-no-memory")]
    figure = Figure((5 * len(tasks), 3.2), dpi=80, layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        for suffix, label in {"": "LSTM", "-4-frames": "4 frames", "-no-memory": "no memory"}.items():
            curves = [run["curve"] for run in load("learning", task + suffix)]
            draw(axes, f"{label} (n={len(curves)})", curves, "steps")
        axes.set(title=task, ylabel="training return")
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        axes.legend(fontsize="small")
    figure.savefig(PLOTS / "memory.png")


def filled(page: str) -> str:
    """Each table stands between `<!-- KIND: WHICH -->` and `<!-- end -->`."""
    makers = {"learning": learning_table, "ablation": ablation_table, "race": race_table}
    makers |= {"speed": speed_table, "memory": memory_table, "mutation": mutation_table}
    return re.sub(
        r"(?s)(<!-- (\w+): ([^\n]*) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{makers[m[2]](m[3])}\n{m[4]}", page
    )


if __name__ == "__main__":
    plot_race()
    plot_memory()
    PAGE.write_text(filled(PAGE.read_text()))
