"""Runs the suite, and prints each task, the interquartile mean and the worst task beside the records.

    python -m benchmarks.suite                                     # the tuning tasks, on seeds 101 to 103
    python -m benchmarks.suite --tasks dock mixer --flags '{"gae_lambda": 0.8}'
    python -m benchmarks.suite --trainer REVISION                  # the scripts as git has them
    python -m benchmarks.suite --record --seeds 1 2 3              # add --trainer RecurrentPPO for the peer

Without --record it runs on uncommitted code too, and leaves out the tasks that are set aside. --record runs all tasks
that have no record yet for that trainer and seed; delete a trainer's lines from the results to run it again.
"""

import time
from functools import partial
from typing import Any

import numpy as np
import tyro
from scipy.stats import trim_mean

from benchmarks.launch import in_parallel, train
from benchmarks.store import load, provenance, save
from benchmarks.tasks import TASKS
from ppo_lstm import Json
from recurrent_rl.compare import table

OURS, PEER = "defaults", "RecurrentPPO"
Records = list[dict[str, Any]]
Scores = dict[str, list[float]]


def _run(job: tuple[str, int], trainer: str, flags: dict[str, Any]) -> dict[str, Any]:
    name, seed = job
    task, started = TASKS[name], time.process_time()
    if trainer == PEER:
        from benchmarks.baselines import default_recurrent_ppo

        score = default_recurrent_ppo(task, seed)
    else:
        script = task.script if trainer == OURS else f"{trainer}:{task.script}"
        score = train(script, seed=seed, **task.flags() | flags)["score"]
    figures = {"steps": task.steps, "score": score, "seconds": round(time.process_time() - started)}
    print(f"{name}, seed {seed}: {score:.4g}", flush=True)
    return {"name": f"{trainer}/{name}", "trainer": trainer, "task": name, "seed": seed, **figures}


def scores(records: Records, trainer: str) -> Scores:
    """The normalised score of each seed, by task."""
    own = [record for record in records if record["trainer"] == trainer]
    found = {name: [task.normalised(r["score"]) for r in own if r["task"] == name] for name, task in TASKS.items()}
    return {name: values for name, values in found.items() if values}


def pooled(by_task: Scores, names: list[str]) -> tuple[float, float, float]:
    """The interquartile mean of the tasks' mean scores, and a 95% interval from resampling each task's seeds."""
    random = np.random.default_rng(0)
    draws = [random.choice(by_task[name], (2000, len(by_task[name]))).mean(1) for name in names]
    low, high = np.quantile(trim_mean(draws, 0.25), [0.025, 0.975])
    return float(trim_mean([np.mean(by_task[name]) for name in names], 0.25)), low, high


def _summary(found: Scores, names: list[str]) -> str:
    if not names or not set(names) <= found.keys():
        return ""
    mean, low, high = pooled(found, names)
    has_interval = all(len(found[name]) > 1 for name in names)
    return f"**{mean:.2f}**" + (f" ({low:.2f} to {high:.2f})" if has_interval else "")


def suite_table(records: Records, names: list[str]) -> str:
    trainers = sorted({record["trainer"] for record in records}, key=lambda trainer: (trainer != OURS, trainer))
    columns = [scores(records, trainer) for trainer in trainers]
    rows = []
    for name in names:
        cells = [", ".join(f"{x:.2f}" for x in found.get(name, [])) for found in columns]
        rows.append([f"`{name}`{'†' * TASKS[name].set_aside} {TASKS[name].steps // 1000}k", *cells])
    groups = {"IQM": names, "IQM of †": [name for name in names if TASKS[name].set_aside]}
    groups["IQM where all have 3 seeds"] = [name for name in names if all(len(x.get(name, [])) >= 3 for x in columns)]
    for label, some in groups.items():
        if some and (label == "IQM" or some != names):
            rows.append([f"**{label}**", *(_summary(found, some) for found in columns)])
    return table(["Task, steps", *trainers], rows)


def main(
    tasks: tuple[str, ...] = (),
    seeds: tuple[int, ...] = (101, 102, 103),
    flags: Json | None = None,
    jobs: int = 2,
    trainer: str = OURS,
    record: bool = False,
) -> None:
    if unknown := [name for name in tasks if name not in TASKS]:
        raise SystemExit(f"error: no task {unknown[0]!r}; choose from {', '.join(TASKS)}")
    if record and (flags or trainer not in (OURS, PEER)):
        raise SystemExit(f"error: only today's defaults and {PEER} are recorded")
    names = list(tasks) or [name for name, task in TASKS.items() if record or not task.set_aside]
    wanted, records = [(name, seed) for seed in seeds for name in names], load("suite")
    run = partial(_run, trainer=trainer, flags=flags or {})
    if record:
        origin, done = provenance(), [(r["task"], r["seed"]) for r in records if r["trainer"] == trainer]
        for new in in_parallel(run, [job for job in wanted if job not in done], jobs):
            save("suite", new | origin)
        records = load("suite")
    else:
        records += [new | {"trainer": "this run"} for new in in_parallel(run, wanted, jobs)]
    print(suite_table(records, names))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
