"""The pages say what the records say, and the records are those of today's experiments."""

import re
import statistics

import pytest
import torch
from sb3_contrib import RecurrentPPO

from benchmarks import baselines, report, store, suite
from benchmarks.experiments import DISTANCES, EXPERIMENTS, REACH
from benchmarks.tasks import TASKS


def test_the_tables_are_those_that_the_records_give():
    page = report.PAGE.read_text()
    assert report.filled(page) == page, "run python -m benchmarks.report"


def test_every_record_is_shown():
    rows = " ".join(re.findall(r"<!-- learning: (.*) -->", report.PAGE.read_text())).split()
    shown = {*rows, *report.RACERS, *(f"{name}-cue-{distance}" for name in REACH for distance in DISTANCES)}
    assert {record["name"] for record in store.load("learning")} <= shown <= EXPERIMENTS.keys()


def test_the_readmes_claim_is_the_recorded_one():
    scores = [run["eval_return_mean"] for run in store.load("learning", "short-lander")]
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
                assert (record["trainer"], record["flags"]) == EXPERIMENTS[name], name


def test_the_suite_pools_tasks_by_their_middle_half():
    names = list(TASKS)[:4]
    records = [
        {"trainer": suite.OURS, "task": name, "score": task.random + share * (task.reference - task.random)}
        for name, task, share in zip(names, TASKS.values(), [9.0, 0.2, -5.0, 0.6], strict=False)
    ]
    assert suite.pooled(suite.scores(records, suite.OURS), names) == pytest.approx(0.4)
    assert suite.pooled(suite.scores(records[:3], suite.OURS), names) is None
    assert f"-5.00, `{names[2]}`" in suite.suite_table(records, names)


def test_an_ablation_is_compared_with_the_defaults_on_its_own_tasks_and_seeds():
    ours = {"a": [1, 1, -9], "b": [0.5, 9], "c": [0.5], "d": [0.2], "not run": [9]}
    found = {"a": [0, 0.2], "b": [0.5], "c": [0.7], "d": [0.5]}
    assert report._ablation_row("x", found, ours) == ["`x`", "5", "+0.00", "-0.10", "`a` -0.9", "`d` +0.3"]


def test_the_spread_of_seeds_is_what_the_page_says():
    found = suite.scores(store.load("suite"), suite.OURS)
    names = [name for name, task in TASKS.items() if not task.set_aside]
    seeds = [suite.pooled({name: [found[name][seed]] for name in names}, names) for seed in range(3)]
    assert f"seeds differ by over {(max(seeds) - min(seeds)) // 0.1 / 10} in IQM" in " ".join(
        report.PAGE.read_text().split()
    )


def test_tuning_never_runs_the_third_that_is_set_aside(monkeypatch):
    jobs = []
    monkeypatch.setattr(suite, "_run_all", lambda wanted, *_, **__: jobs.extend(wanted) or [])
    suite.main()
    assert len({name for name, _ in jobs}) == 2 * len(TASKS) / 3 and min(seed for _, seed in jobs) > 100
    assert not any(TASKS[name].set_aside for name, _ in jobs)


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
