"""Judges a change to the learner: runs a suite of tasks over seeds, and prints the scores beside the release's.

    python -m benchmarks.suite
    python -m benchmarks.suite --tasks cartpole pendulum --flags '{"gae_lambda": 0.9}' --run-release

It records nothing, so it also runs on uncommitted code. Without --run-release, the release's scores are the recorded
ones, from its own seeds; a task that it was not recorded on shows "not run".
"""

import statistics
from typing import Any

import tyro

from benchmarks.experiments import SUITE
from benchmarks.record import run_all
from benchmarks.store import load
from ppo_lstm import Json
from recurrent_rl.compare import table


def cells(records: list[dict[str, Any]], name: str) -> list[str]:
    scores = [r["eval_return_mean"] for r in sorted(records, key=lambda r: r["seed"]) if r["name"] == name]
    return [f"{statistics.mean(scores):.3g}", ", ".join(f"{x:.3g}" for x in scores)] if scores else ["", "not run"]


def main(
    tasks: tuple[str, ...] = tuple(SUITE),
    seeds: tuple[int, ...] = (101, 102, 103),
    flags: Json | None = None,
    run_release: bool = False,
    jobs: int = 2,
) -> None:
    ours, old = list(run_all(list(tasks), seeds, jobs, **flags or {})), [f"release-{task}" for task in tasks]
    release = list(run_all(old, seeds, jobs)) if run_release else load("learning")
    rows = [[task, *cells(ours, task), *cells(release, f"release-{task}")] for task in tasks]
    print(table(["Task", "Mean", "Each seed", "Release's mean", "Each seed"], rows))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
