"""The pages say what the records say, and the records are those of today's experiments."""

import re
import statistics

import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO

from benchmarks import baselines, launch, report, store, suite
from benchmarks.experiments import EXPERIMENTS, POPGYM_GRU
from benchmarks.tasks import TASKS


def test_the_tables_are_those_that_the_records_give():
    page = report.PAGE.read_text()
    assert report.filled(page) == page, "run python -m benchmarks.report"


def test_every_record_is_shown():
    rows = " ".join(re.findall(r"<!-- learning: (.*) -->", report.PAGE.read_text())).split()
    shown = {*rows, *POPGYM_GRU}
    assert {record["name"] for record in store.load("learning")} <= shown <= EXPERIMENTS.keys()


def test_the_readmes_claim_is_the_recorded_one():
    scores = [run["score"] for run in store.load("learning", "lander")]
    readme = " ".join((store.ROOT / "README.md").read_text().split())
    assert f"mean score of {statistics.mean(scores):.0f} over seeds 1 to {len(scores)}" in readme


@pytest.mark.parametrize("kind", ["learning", "suite"])
def test_records_have_their_experiments_flags_and_no_seed_is_left_out(kind):
    for name in {record["name"] for record in store.load(kind)}:
        records = store.load(kind, name)
        assert [record["seed"] for record in records] == list(range(1, len(records) + 1)), name
        for record in records:
            if kind == "suite":
                assert record["steps"] == TASKS[record["task"]].steps, name
            else:
                assert (record["trainer"], record["flags"]) == EXPERIMENTS[name][:2], name


def test_the_suite_pools_tasks_by_their_middle_half():
    found = {"a": [9.0], "b": [0.1, 0.3], "c": [-5.0], "d": [0.6]}
    assert suite.pooled(found, list(found)) == pytest.approx((0.4, 0.35, 0.45))


def test_never_reaching_the_cliffs_goal_scores_nothing():
    cliff = TASKS["cliff"]
    assert cliff.normalised(-cliff.env_kwargs["max_episode_steps"]) == 0


def test_a_task_is_solved_by_a_windows_mean_and_not_by_one_good_iteration():
    curve = np.array([[10, 1, 300], [20, 2, 0], [30, 3, 250], [40, 4, 200], [50, 5, 0]], float)
    assert launch.first_solved(curve, 200, window=20) == [40, 4]
    assert launch.first_solved(curve, 230, window=20) is None


def test_tuning_never_runs_what_is_set_aside(monkeypatch):
    jobs = []
    monkeypatch.setattr(suite, "in_parallel", lambda run, wanted, _: jobs.extend(wanted) or [])
    suite.main()
    assert {name for name, _ in jobs} == {name for name, task in TASKS.items() if not task.set_aside}
    assert min(seed for _, seed in jobs) > 100


def test_the_suites_shortcut_leaves_recurrent_ppos_learning_as_it_is():
    def trained(change):
        model = RecurrentPPO(
            "MlpLstmPolicy", "CartPole-v1", n_steps=64, batch_size=32, n_epochs=2, seed=0, device="cpu"
        )
        change(model.policy)
        calls = []
        model.policy.lstm_actor.register_forward_hook(lambda *_: calls.append(1))
        return model.learn(128).policy.state_dict(), len(calls)

    (own, own_calls), (quick, quick_calls) = trained(lambda _: None), trained(baselines._wipe_states_first)
    torch.testing.assert_close(quick, own, atol=2e-6, rtol=0)
    assert quick_calls < own_calls


def test_uncommitted_code_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ROOT", tmp_path)
    (tmp_path / "script.py").write_text("rate = 1\n")
    store.git("init")
    store.git("add", ".")
    store.git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "-m", "Add")
    assert store.git("rev-parse", "HEAD").startswith(store.provenance()["commit"])
    (tmp_path / "script.py").write_text("rate = 2\n")
    with pytest.raises(SystemExit, match=r"(?s)committed.*script\.py"):
        store.provenance()
