"""A run's life: its folder, its checkpoints, resuming and evaluation."""

import json
import shutil
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import evaluate, one_script, python, resume, saved_step, two_scripts

from recurrent_rl.audit.lab import ROOT, checkpoint, same_weights, scalars, tiny, traits


def test_resume_carries_on(script, train):
    folder, first = train(learning_rate=0.01, gamma=0.5)
    before = checkpoint(folder)
    second = resume(script, folder, total_timesteps=300)
    after, rates = checkpoint(folder), scalars(folder)["charts/learning_rate"]
    assert second["args"]["gamma"] == 0.5 and second["train_seconds"] > first["train_seconds"]
    assert min(rates) < first["global_step"] and max(rates) == second["global_step"] >= 300
    resumed = rates[min(step for step in rates if step > first["global_step"])]
    assert resumed == pytest.approx(0.01 * (1 - first["global_step"] / 300))
    assert after["agent"]["encoder.normaliser.count"] == second["global_step"]
    assert after["optimizer"]["state"][0]["step"] > 2 * before["optimizer"]["state"][0]["step"]


def test_evaluate_repeats_the_final_evaluation_in_a_folder_of_its_own(script, train):
    folder, first = train(env="CartPole-v1", eval_episodes=12)  # under any policy, its returns depend on the seed
    second = evaluate(script, folder)
    assert all(first[key] == second[key] for key in first if key.startswith("eval_"))
    assert evaluate(script, folder, seed=2)["eval_returns"] != first["eval_returns"]
    assert len(list(Path("runs").glob("*/summary.json"))) == 2 and not list(Path("runs").rglob("*.pt"))


@one_script
def test_no_run_overwrites_another(script, train):
    folder, _ = train()
    before = (folder / "checkpoint.pt").read_bytes()
    shutil.copy(folder / "checkpoint.pt", folder / "older.pt")
    for flags in [tiny(script), {"evaluate": str(folder / "checkpoint.pt")}, {"resume": str(folder / "older.pt")}]:
        with pytest.raises(script.RunError, match="already holds"):
            script.train(script.Args(**flags, run_dir=str(folder)))
    assert (folder / "checkpoint.pt").read_bytes() == before
    for _ in range(2):
        script.train(script.Args(**tiny(script, exp_name="../a b", total_timesteps=9)))
    assert len(list(Path("runs").glob("*-audit-Counter-v0__*/summary.json"))) == 2


@one_script
@pytest.mark.parametrize(
    "change", [{"env_id": "envs:Paid-v0"}, {"env_kwargs": {"offset": 1}}, {"env_wrapper": ["envs:add_one"]}], ids=str
)
def test_another_env_cannot_resume_in_place(script, train, change):
    folder, _ = train()
    with pytest.raises(script.RunError, match="needs a new --run-dir"):
        resume(script, folder, **change)
    assert resume(script, folder, run_dir="new", total_timesteps=150, **change)["global_step"] >= 150


@two_scripts
def test_evaluating_during_training_changes_nothing(script, train):
    (plain, _), (watched, _) = (train(env="Paid", eval_episodes=2, eval_interval=n) for n in (0, 40))
    assert same_weights(checkpoint(plain), checkpoint(watched))
    assert len(scalars(watched)["eval/return_mean"]) == 3


@two_scripts
@pytest.mark.parametrize("source", ["observation", "reward", "loss"])
def test_nan_stops_the_run_and_leaves_a_good_checkpoint(script, train, monkeypatch, source):
    if source == "loss":
        optimise, factors = script.optimise, iter([1.0] * 6 + [np.nan] * 99)
        monkeypatch.setattr(script, "optimise", lambda o, loss, *more: optimise(o, loss * next(factors), *more))
    with pytest.raises(script.RunError, match=f"NaN.*{source}|{source}.*NaN"):
        train(env_kwargs={"fault": source, "at": 28}, total_timesteps=500)
    saved = checkpoint("run0")
    assert saved["global_step"] > 0 and all(x.isfinite().all() for x in saved["agent"].values())


def test_a_lone_copy_does_a_smoke_run_on_a_local_env(script):
    shutil.copy(script.__file__, "mine.py")
    shutil.copy(ROOT / "examples" / "cue.py", "my_module.py")
    words = ["--env-id", "my_module:Cue-v0", "--env-kwargs", '{"distance": 2}', "--total-timesteps", "3e2"]
    result = python("mine.py", *words, "--eval-episodes=2", env={"PYTHONPATH": ""})
    assert result.returncode == 0 and result.stderr == "" and len(result.stdout.splitlines()) < 12
    (folder,) = Path("runs").iterdir()
    summary = json.loads(
        (folder / "summary.json").read_text(), parse_constant=lambda x: pytest.fail(f"{x} is not JSON")
    )
    expected = {"args", "versions", "global_step", "train_seconds", "sps", "eval_returns", "eval_episodes_cut"}
    assert expected | {f"eval_return_{name}" for name in ("mean", "std", "no_memory", "sampled")} <= summary.keys()
    losses = "td_loss q_values"
    if "ppo" in traits(script):
        losses = "policy_loss value_loss entropy approx_kl clipfrac explained_variance"
    losses += " grad_norm aux_loss reward_loss"
    expected = {f"losses/{name}" for name in losses.split()} | {"audit/padding_fraction"}
    expected |= {f"charts/{name}" for name in ("episodic_return", "episodic_length", "SPS", "learning_rate")}
    assert expected <= scalars(folder).keys()


@two_scripts
def test_a_fork_that_freezes_a_layer_resumes(script, train, monkeypatch):
    folder, build = train()[0], script.Agent.__init__
    before = checkpoint(folder)["agent"]

    def build_frozen(agent, *args):
        build(agent, *args)
        agent.memory.requires_grad_(False)

    monkeypatch.setattr(script.Agent, "__init__", build_frozen)
    resume(script, folder, total_timesteps=240)
    after = checkpoint(folder)["agent"]
    assert after["memory.rnn.weight_hh_l0"].equal(before["memory.rnn.weight_hh_l0"])
    assert not after["encoder.mix.weight"].equal(before["encoder.mix.weight"])


@one_script
def test_each_parameter_group_is_annealed_from_its_own_rate(script, train, monkeypatch):
    def two_groups(parameters, args):
        groups = [{"params": parameters[:2], "lr": 0.001}, {"params": parameters[2:]}]
        return torch.optim.Adam(groups, args.learning_rate)

    def ratio_of_rates():
        own, usual = (group["lr"] for group in checkpoint(folder)["optimizer"]["param_groups"])
        assert own < 0.0005
        return usual / own

    monkeypatch.setattr(script, "make_optimizer", two_groups)
    folder, _ = train(learning_rate=0.01)
    assert ratio_of_rates() == pytest.approx(10)
    resume(script, folder, total_timesteps=200, learning_rate=0.02)
    assert ratio_of_rates() == pytest.approx(20)


@one_script
def test_a_resume_with_nothing_to_train_leaves_the_files_alone(script, train):
    def files():
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}

    folder, first = train(eval_episodes=2, eval_interval=60)
    before = files()
    assert resume(script, folder, learning_rate=1e-5)["eval_returns"] == first["eval_returns"] and files() == before
    (folder / "summary.json").unlink()  # as if the run had been killed in its evaluation
    resume(script, folder, learning_rate=1e-5)
    assert json.loads(files()["summary.json"]) == first and files()["checkpoint.pt"] == before["checkpoint.pt"]


@one_script
def test_a_run_works_outside_the_main_thread(script, train):
    (thread := threading.Thread(target=train)).start()
    thread.join()
    assert saved_step("run0") >= 120


@one_script
def test_the_script_works_in_a_notebook_cell(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", cell := types.ModuleType("__main__"))
    monkeypatch.setattr(sys, "argv", ["kernel", "-f", "connection.json"])
    exec(compile(Path(script.__file__).read_text(), "<cell>", "exec"), vars(cell))
    assert (
        cell.train(cell.Args(**tiny(script, total_timesteps=9, run_dir="run")))["args"]["exp_name"] == script.ALGORITHM
    )
    assert script.load_agent("run/checkpoint.pt")(np.zeros(3)) in range(4)
