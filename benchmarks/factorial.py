"""Measures every factor of a design in benchmarks/factors.py at once, each with a standard error.

    python -m benchmarks.factorial ppo --pairs 100
    python -m benchmarks.factorial dqn --pairs 0        # only prints the effects of the pairs that are recorded

Each pair of runs takes the next task and seed, and draws a level for each factor, which its second run mirrors. The
task and the seed cancel in their difference, which is regressed on the levels. Each pair is recorded as it ends, so the
command can be stopped, and given again to go on. To start afresh, delete the design's lines from the results.
"""

import random
from functools import partial
from typing import Any

import numpy as np
import tyro

from benchmarks.factors import DESIGNS, Design
from benchmarks.launch import in_parallel, train
from benchmarks.store import load, provenance, save
from recurrent_rl.compare import table

FIRST_SEED = 101  # lower ones are for reporting
LIMITS = (-0.2, 1.2)  # on normalised scores, or one collapse would decide every effect


def draw(name: str, seed: int) -> tuple[str, dict[str, int]]:
    """A pair's task, and the levels of its first run: 1 for a factor's first level, and -1 for its second."""
    design, chance = DESIGNS[name], random.Random(f"{name} {seed}")
    return list(design.tasks)[seed % len(design.tasks)], {factor: chance.choice([-1, 1]) for factor in design.factors}


def _measure(design: Design, task_name: str, seed: int, levels: dict[str, int]) -> dict[str, float]:
    task = design.tasks[task_name]
    chosen = [design.factors[factor][level < 0] for factor, level in levels.items()]
    flags = {name: value for level in chosen if isinstance(level, dict) for name, value in level.items()}
    edits = [level for level in chosen if isinstance(level, tuple)]
    result = train(design.script, edits, seed=seed, **task.flags() | flags)
    steps, _, returns = result["curve"].T
    curve = task.normalised(np.interp(np.linspace(0, task.steps, 100), steps, returns))
    area, end = np.clip(curve, *LIMITS).mean(), np.clip(task.normalised(result["score"]), *LIMITS)
    return {"area": round(float(area), 4), "end": round(float(end), 4), "cpu_seconds": result["cpu_seconds"]}


def run_pair(name: str, seed: int) -> dict[str, Any]:
    task, levels = draw(name, seed)
    runs = [_measure(DESIGNS[name], task, seed, {k: sign * x for k, x in levels.items()}) for sign in (1, -1)]
    return {"name": name, "seed": seed, "task": task, "levels": levels, "runs": runs}


def effects(pairs: list[dict[str, Any]], key: str) -> dict[str, tuple[float, float]]:
    """What each factor's first level gains over its second, and the standard error. For time, it is a log ratio."""
    factors = list(pairs[0]["levels"]) if pairs else []
    levels = np.array([[pair["levels"][factor] for factor in factors] for pair in pairs], float)
    if len(pairs) < len(factors) + 2 or np.linalg.matrix_rank(levels) < len(factors):
        return {}
    values = np.array([[run[key] for run in pair["runs"]] for pair in pairs])
    first, second = (np.log(values) if key == "cpu_seconds" else values).T
    effect = np.linalg.lstsq(levels, first - second)[0]
    variance = np.square(first - second - levels @ effect).sum() / (len(pairs) - len(factors))
    error = np.sqrt(variance * np.linalg.inv(levels.T @ levels).diagonal())
    return dict(zip(factors, zip(effect, error, strict=True), strict=True))


def _cell(effect: float, error: float) -> str:
    digits = 2 if error >= 0.005 else 3
    text = f"{effect:+.{digits}f}±{error:.{digits}f}"
    return f"**{text}**" if abs(effect) >= max(2 * error, 0.0005) else text


def _by_family(name: str) -> dict[str, dict[str, tuple[float, float]]]:
    """Effects on the area, within each family of tasks that has enough pairs."""
    pairs, families = load("factorial", name), DESIGNS[name].families
    found = {family: effects([p for p in pairs if p["task"] in tasks], "area") for family, tasks in families.items()}
    return {family: column for family, column in found.items() if column and len(families) > 1}


def effects_table(name: str) -> str:
    pairs = load("factorial", name)
    columns = {f"Area, {len(pairs)} pairs": effects(pairs, "area"), "End": effects(pairs, "end")}
    columns |= {f"Area on {family}": column for family, column in _by_family(name).items()}
    columns["Log CPU time"] = effects(pairs, "cpu_seconds")
    if not columns["End"]:
        return f"{len(pairs)} pairs are too few for {len(DESIGNS[name].factors)} factors."
    rows = [[factor, *(_cell(*column[factor]) for column in columns.values())] for factor in pairs[0]["levels"]]
    return table(["Factor", *columns], rows)


def overview_table(names: str) -> str:
    """Several designs in one table, which names a family only where the effect on it is two standard errors."""
    rows = []
    for name in names.split():
        pairs, families = load("factorial", name), _by_family(name)
        area, end = effects(pairs, "area"), effects(pairs, "end")
        title = f"**`{name}`**, {len(pairs)} pairs"
        if len(area) > 1:
            rows.append([title, "", "", ""])
        for factor in area:
            own = {family: column[factor] for family, column in families.items()}
            clear = [f"{family} {x:+.2f}±{error:.2f}" for family, (x, error) in own.items() if abs(x) >= 2 * error]
            label = factor if len(area) > 1 else f"{title}: {factor}"
            rows.append([label, _cell(*area[factor]), _cell(*end[factor]), ", ".join(clear)])
    return table(["Factor", "Area", "End", "Families"], rows)


def main(design: tyro.conf.Positional[str], pairs: int = 100, jobs: int = 2) -> None:
    if design not in DESIGNS:
        raise SystemExit(f"error: no design {design!r}; choose from {', '.join(DESIGNS)}")
    done = load("factorial", design)
    if any((pair["task"], pair["levels"]) != draw(design, pair["seed"]) for pair in done):
        raise SystemExit(f"error: the design {design} has changed: delete its lines from the results, or rename it")
    if seeds := sorted({*range(FIRST_SEED, FIRST_SEED + pairs)} - {pair["seed"] for pair in done}):
        origin = provenance()
        for pair in in_parallel(partial(run_pair, design), seeds, jobs):
            save("factorial", pair | origin)
    seconds = sum(run["cpu_seconds"] for pair in load("factorial", design) for run in pair["runs"])
    print(f"{effects_table(design)}\n\n{seconds / 60:.0f} minutes of CPU time")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
