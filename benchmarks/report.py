"""Rewrites the tables in docs/benchmarks.md, and the plots beside it, from the records.

python -m benchmarks.report
"""

import re
import statistics
from typing import Any

import numpy as np

from benchmarks import figures
from benchmarks.experiments import ABLATIONS, DISTANCES, DQN_ABLATIONS, REACH
from benchmarks.store import ROOT, load
from benchmarks.suite import OURS, pooled, scores, suite_table
from benchmarks.tasks import TASKS
from recurrent_rl.compare import table

PAGE = ROOT / "docs" / "benchmarks.md"
RACERS = {
    "race": "ppo_lstm.py",
    "race-release": "ppo_lstm.py 0.2",
    "race-SampleFactory": "Sample Factory",
    "race-RecurrentPPO": "RecurrentPPO",
}


def number(x: float) -> str:
    return f"{x:.2f}" if abs(x) < 20 else f"{x:.0f}"


def mean_of(runs: list[dict[str, Any]], key: str = "eval_return_mean") -> str:
    return number(statistics.mean(run[key] for run in runs)) if runs and key in runs[0] else ""


def learning_table(names: str) -> str:
    rows = []
    for name in names.split():
        if runs := load("learning", name):
            seeds = ", ".join(number(run["eval_return_mean"]) for run in runs)
            others = [mean_of(runs, "eval_return_sampled"), mean_of(runs, "eval_return_no_memory")]
            steps = f"{runs[0]['flags']['total_timesteps'] / 1000:,.0f}k"
            rows.append([f"`{name}`", steps, f"**{mean_of(runs)}**", seeds, *others])
    return table(["Experiment", "Steps", "Greedy", "Each seed, from 1", "Sampled", "Memory wiped"], rows)


def reach_table(_: str) -> str:
    def cell(runs: list[dict[str, Any]]) -> str:
        return ", ".join(number(run["eval_return_mean"]) for run in runs)

    rows = [[name, *(cell(load("learning", f"{name}-cue-{x}")) for x in DISTANCES)] for name in REACH]
    return table(["Agent", *(f"{distance}, in {steps / 1000:,.0f}k" for distance, steps in DISTANCES.items())], rows)


def _ablation_row(name: str, found: dict[str, list[float]], ours: dict[str, list[float]]) -> list[str]:
    """Each task is compared with the defaults on the same seeds."""
    theirs = {task: ours[task][: len(x)] for task, x in found.items()}
    gaps = {task: statistics.mean(found[task]) - statistics.mean(theirs[task]) for task in found}
    iqm_gap = (pooled(found, list(found)) or 0) - (pooled(theirs, list(found)) or 0)
    far = [", ".join(f"`{task}` {x:+.1f}" for task, x in gaps.items() if sign * x > 0.25) for sign in (-1, 1)]
    runs = sum(map(len, found.values()))
    return [f"`{name}`", str(runs), f"{iqm_gap:+.2f}", f"{statistics.mean(gaps.values()):+.2f}", *far]


def ablation_table(learner: str) -> str:
    base, *ablations = DQN_ABLATIONS if learner == "dqn" else [OURS, *ABLATIONS]
    records = load("suite")
    ours = scores(records, base)
    rows = [_ablation_row(name, found, ours) for name in ablations if (found := scores(records, name))]
    return table(["Ablation", "Runs", "IQM", "Mean", "Falls by over 0.25", "Rises by over 0.25"], rows)


def bsuite_table(_: str) -> str:
    rows = []
    for record in load("bsuite"):
        runs = record["runs"]
        failed = [str(run["size"]) for run in runs if not run["passed"]]
        score = f"**{1 - len(failed) / len(runs):.2f}** ({len(runs) - len(failed)} of {len(runs)})"
        rows.append([record["name"], f"`{record['trainer']}.py`", str(record["seed"]), score, ", ".join(failed)])
    return table(["Experiment", "Script", "Seed", "Score", "Sizes that failed"], rows)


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
        for name, measured in rounds[0].items():
            median = {key: statistics.median(r[name][key] for r in rounds) for key in measured}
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
        cells = (str(row[key] or "") for key in ("halfway_mb", "end_mb", "peak_mb", "sample_ms"))
        rows.append([row["script"], size, *cells])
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


def filled(page: str) -> str:
    """Each table stands between `<!-- KIND: WHICH -->` and `<!-- end -->`."""
    makers = {"learning": learning_table, "ablation": ablation_table, "race": race_table, "bsuite": bsuite_table}
    makers |= {"speed": speed_table, "memory": memory_table, "mutation": mutation_table}
    makers |= {"reach": reach_table, "suite": lambda _: suite_table(load("suite"), list(TASKS))}
    return re.sub(
        r"(?s)(<!-- (\w+): ([^\n]*) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{makers[m[2]](m[3])}\n{m[4]}", page
    )


if __name__ == "__main__":
    figures.plot_suite()
    figures.plot_reach()
    PAGE.write_text(filled(PAGE.read_text()))
