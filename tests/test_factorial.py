"""The factorial finds planted effects, with errors of the right size, and can be stopped and taken up again."""

import numpy as np
import pytest

from benchmarks import factorial, store
from benchmarks.factors import DESIGNS, Design, flag, kept
from benchmarks.launch import source_of


def planted(seed, effects, noise=0.1, count=100):
    """Pairs whose tasks differ far more than any factor matters."""
    random, pairs = np.random.default_rng(seed), []
    for _ in range(count):
        levels, task = random.choice([-1, 1], len(effects)), random.normal(0, 5)
        runs = [{"area": task + sign * levels @ effects / 2 + random.normal(0, noise)} for sign in (1, -1)]
        pairs.append({"levels": {str(i): x for i, x in enumerate(levels)}, "runs": runs})
    return pairs


def test_effects_and_their_errors_are_the_planted_ones():
    truth = np.array([0.3, 0.0, -0.1])
    effects, errors = np.array([list(factorial.effects(planted(i, truth), "area").values()) for i in range(50)]).T
    assert effects.mean(1) == pytest.approx(truth, abs=0.01)
    assert errors.mean(1) == pytest.approx(effects.std(1), rel=0.25)


def test_too_few_pairs_give_no_effects():
    assert factorial.effects(planted(0, np.zeros(3), count=4), "area") == {}


def test_the_overview_names_only_the_family_that_a_factor_moves(monkeypatch):
    pairs = [pair | {"task": "dart"} for pair in planted(0, np.array([0.5]), noise=0.01)]
    pairs += [pair | {"task": "fuse"} for pair in planted(1, np.array([0.0]), noise=0.01)]
    pairs = [pair | {"runs": [run | {"end": run["area"]} for run in pair["runs"]]} for pair in pairs]
    monkeypatch.setitem(DESIGNS, "tiny", Design("ppo_lstm", {"moved": ["dart"], "still": ["fuse"]}, {}, longest=1000))
    monkeypatch.setattr(factorial, "load", lambda *_: pairs)
    assert factorial.overview_table("tiny").endswith("| moved +0.50±0.00 |")


@pytest.mark.parametrize("name", DESIGNS)
def test_a_design_fits_todays_script_and_its_records(name):
    design = DESIGNS[name]
    levels = [level for pair in design.factors.values() for level in pair]
    source = source_of(design.script, [level for level in levels if isinstance(level, tuple)])
    compile(source, name, "exec")
    assert all(f"\n    {flag}: " in source for level in levels if isinstance(level, dict) for flag in level)
    assert not any(task.set_aside for task in design.tasks.values())
    for pair in store.load("factorial", name):
        assert (pair["task"], pair["levels"]) == factorial.draw(name, pair["seed"])


def test_a_second_call_runs_only_the_missing_pairs(monkeypatch, tmp_path):
    factors = {"learns": kept("optimizer.step()", "pass"), "envs": flag("num_envs", 4, 2)}
    design = Design("ppo_lstm", {"all": ["dart"]}, factors, longest=64)
    monkeypatch.setitem(DESIGNS, "tiny", design)
    monkeypatch.setattr(store, "RESULTS", tmp_path)
    monkeypatch.setattr(factorial, "provenance", dict)
    ran = []
    monkeypatch.setattr(factorial, "in_parallel", lambda run, seeds, _: ran.extend(seeds) or map(run, seeds))
    for pairs in (1, 2):
        factorial.main("tiny", pairs)
    assert ran == [101, 102] == [pair["seed"] for pair in store.load("factorial")]
    monkeypatch.setitem(DESIGNS, "tiny", design._replace(factors={"envs": factors["envs"]}))
    with pytest.raises(SystemExit, match="has changed"):
        factorial.main("tiny", 3)
