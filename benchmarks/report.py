"""Rewrites the tables in docs/benchmarks.md from the records.

python -m benchmarks.report
"""

import re
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.experiments import POPGYM_GRU
from benchmarks.factorial import overview_table
from benchmarks.store import ROOT, load
from benchmarks.suite import suite_table
from benchmarks.tasks import TASKS
from recurrent_rl.compare import table

PAGE = ROOT / "docs" / "benchmarks.md"


def number(x: float) -> str:
    return f"{x:.2f}" if abs(x) < 20 else f"{x:.0f}"


def learning_table(names: str) -> str:
    rows = []
    for name in names.split():
        runs = load("learning", name)
        scores, steps = [run["score"] for run in runs], runs[0]["flags"]["total_timesteps"]
        mean = f"**{number(statistics.mean(scores))}**"
        rows.append([f"`{name}`", f"{steps // 1000:,}k", mean, ", ".join(map(number, scores))])
    return table(["Experiment", "Steps", "Mean", "Each seed"], rows)


def solved_table(name: str) -> str:
    """Seconds are a share of the run's CPU time, since its clock also ran while other processes had the core."""
    runs = load("learning", name)
    steps = np.array([run["solved"][0] if run["solved"] else np.inf for run in runs])
    seconds = steps * [run["cpu_seconds"] / run["flags"]["total_timesteps"] for run in runs]
    rows = [
        [unit, f"**{np.median(column):.0f}**", ", ".join(f"{x:.0f}" if x < np.inf else "never" for x in column)]
        for unit, column in [("Thousands of steps", steps / 1000), ("Seconds, at the run's mean pace", seconds)]
    ]
    return table(["Until solved", "Median", "Each seed"], rows)


def popgym_table(_: str) -> str:
    def ours(name: str) -> str:
        return ", ".join(number(run["score"]) for run in load("learning", name))

    return table(["Task", "Ours", "GRU"], [[name, ours(name), number(gru)] for name, gru in POPGYM_GRU.items()])


def bsuite_table(_: str) -> str:
    rows = []
    for record in load("bsuite"):
        runs = record["runs"]
        failed = [str(run["size"]) for run in runs if not run["passed"]]
        passed = f"**{len(runs) - len(failed)} of {len(runs)}**"
        rows.append([record["name"], f"`{record['trainer']}.py`", passed, ", ".join(failed)])
    return table(["Experiment", "Script", "Passed", "Failed"], rows)


def speed_table(cases: str) -> str:
    rows = []
    for case in cases.split():
        rounds = load("speed", case)[0]["rounds"]
        ours, peer, *_ = rounds[0]
        speeds = [f"{statistics.median(r[name]['sps'] for r in rounds):,.0f}" for name in (ours, peer)]
        ratios = [r[ours]["sps"] / r[peer]["sps"] for r in rounds]
        ratio = f"**{statistics.median(ratios):.1f}** ({min(ratios):.1f} to {max(ratios):.1f})"
        rows.append([f"`{case}`", speeds[0], peer, speeds[1], ratio])
    return table(["Case", "Our steps/s", "Peer", "Its steps/s", "Ratio"], rows)


def memory_table(_: str) -> str:
    rows = []
    for row in load("memory")[0]["rows"]:
        flags = row["flags"]
        size = f"{flags['buffer_size']:,} steps" if "buffer_size" in flags else f"{flags['num_envs']} envs"
        cells = (str(row[key] or "") for key in ("halfway_mb", "peak_mb", "sample_ms"))
        rows.append([row["script"], size, *cells])
    return table(["Script", "Size", "MB halfway", "Peak MB", "ms to sample"], rows)


def mutation_table(_: str) -> str:
    def caught(mutants: list[dict[str, Any]], *kinds: str) -> str:
        found = [mutant["caught"] for mutant in mutants if mutant["kind"] in kinds]
        return f"{sum(found)} of {len(found)} ({statistics.mean(found):.0%})"

    rows = []
    for record in load("mutation"):
        mutants = record["mutants"]
        changed = f"**{caught(mutants, 'silent', 'crashes')}**"
        rows.append([record["name"], str(len(mutants)), changed, caught(mutants, "silent")])
    return table(["Script", "Mutants", "Caught, of those that change behaviour", "Of those that do so silently"], rows)


MAKERS: dict[str, Callable[[str], str]] = {
    "learning": learning_table,
    "solved": solved_table,
    "suite": lambda _: suite_table(load("suite"), list(TASKS)),
    "factorial": overview_table,
    "popgym": popgym_table,
    "bsuite": bsuite_table,
    "speed": speed_table,
    "memory": memory_table,
    "mutation": mutation_table,
}


def filled(page: str) -> str:
    """Each table stands between `<!-- KIND: WHICH -->` and `<!-- end -->`."""
    return re.sub(
        r"(?s)(<!-- (\w+): ([^\n]*) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{MAKERS[m[2]](m[3])}\n{m[4]}", page
    )


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
