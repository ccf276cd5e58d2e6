"""A run's life: seeds, checkpoints, resuming, evaluation, signals, video and W&B."""

import json
import shutil
import signal
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ENVIRON, command, python, saved_step, wait_for

from recurrent_rl.audit.lab import ROOT, checkpoint, only, same_weights, scalars, tiny, traits


def test_the_first_checkpoint_format_still_opens(script):
    fixture = ROOT / "tests" / "fixtures" / "format1" / script.ALGORITHM
    shutil.copytree(fixture, "old")
    then, opened = json.loads((fixture / "summary.json").read_text()), script.load_agent("old/checkpoint.pt")
    assert all(torch.equal(x, opened.agent.state_dict()[name]) for name, x in checkpoint(fixture)["agent"].items())
    assert script.train(script.Args(evaluate="old/checkpoint.pt"))["eval_return_mean"] == then["eval_return_mean"]
    assert script.train(script.Args(resume="old/checkpoint.pt", total_timesteps=400))["global_step"] >= 400


def test_resume_carries_on(script, train):
    folder, first = train(learning_rate=0.01, gamma=0.5)
    before = checkpoint(folder)
    second = script.train(script.Args(resume=str(folder / "checkpoint.pt"), total_timesteps=300))
    after, rates = checkpoint(folder), scalars(folder)["charts/learning_rate"]
    assert second["args"]["gamma"] == 0.5 and second["train_seconds"] > first["train_seconds"]
    assert min(rates) < first["global_step"] and max(rates) == second["global_step"] >= 300
    resumed = rates[min(step for step in rates if step > first["global_step"])]
    assert resumed == pytest.approx(0.01 * (1 - first["global_step"] / 300))
    assert after["agent"]["encoder.normaliser.count"] == second["global_step"]
    assert after["optimizer"]["state"][0]["step"] > 2 * before["optimizer"]["state"][0]["step"]


def test_a_flag_that_equals_its_default_still_wins_on_resume(script, train, monkeypatch):
    path, gamma = str(train(gamma=0.5, learning_rate=0.1)[0] / "checkpoint.pt"), script.Args().gamma
    assert script.train(script.Args(resume=path, gamma=gamma))["args"]["gamma"] == gamma
    monkeypatch.setattr(sys, "argv", command(script, resume=path, gamma=gamma, total_timesteps="2e2"))
    script.main()
    args = checkpoint(Path(path).parent)["args"]
    assert (args["gamma"], args["learning_rate"], args["total_timesteps"]) == (gamma, 0.1, 200)


def test_no_run_overwrites_another(script, train, monkeypatch):
    folder, _ = train()
    before = (folder / "checkpoint.pt").read_bytes()
    shutil.copy(folder / "checkpoint.pt", folder / "older.pt")
    for flags in [tiny(script), {"evaluate": str(folder / "checkpoint.pt")}, {"resume": str(folder / "older.pt")}]:
        with pytest.raises(script.RunError, match="already holds"):
            script.train(script.Args(**flags, run_dir=str(folder)))
    with pytest.raises(script.RunError, match="another env"):
        script.train(script.Args(resume=str(folder / "checkpoint.pt"), env_id="envs:Paid-v0", run_dir=str(folder)))
    assert (folder / "checkpoint.pt").read_bytes() == before
    monkeypatch.setattr(script.time, "time", lambda: 1e9)
    for _ in range(2):
        script.train(script.Args(**tiny(script)))
    assert len(list(Path("runs").glob("*-audit-Counter-v0__*/summary.json"))) == 2


def test_evaluating_during_training_changes_nothing(script, train):
    (plain, _), (watched, _) = (train(env="Paid", eval_episodes=2, eval_interval=n) for n in (0, 40))
    assert same_weights(checkpoint(plain), checkpoint(watched))
    assert len(scalars(watched)["eval/return_mean"]) == 3


def test_evaluation_takes_the_episodes_asked_for_and_cannot_hang(script, train, capsys):
    assert train(env_kwargs={"lengths": [1, 9]}, eval_episodes=4)[1]["eval_return_mean"] == (1 + 9 + 1 + 9) / 4
    summary = train(env_kwargs={"lengths": [2, -1]}, eval_episodes=10, eval_max_steps=30)[1]
    assert sorted(summary["eval_returns"]) == [2] * 5 + [30] * 5 and summary["eval_episodes_cut"] == 5
    assert "5 of 10 episodes were cut at --eval-max-steps" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["observation", "reward", "loss"])
def test_nan_stops_the_run_and_leaves_a_good_checkpoint(script, train, monkeypatch, source):
    if source == "loss":
        optimise, factors = script.optimise, iter([1.0] * 6 + [np.nan] * 99)
        monkeypatch.setattr(script, "optimise", lambda o, loss, norm: optimise(o, loss * next(factors), norm))
    with pytest.raises(script.RunError, match=rf"NaN or infinity in the {source}.* at step \d+"):
        train(env_kwargs={"fault": source, "at": 30}, total_timesteps=500)
    saved = checkpoint("run0")
    assert saved["global_step"] > 0 and all(x.isfinite().all() for x in saved["agent"].values())


@only("sample")
@pytest.mark.parametrize(
    ("number", "mode"), [(signal.SIGINT, "async"), (signal.SIGTERM, "sync"), (signal.SIGKILL, "sync")]
)
def test_a_stopped_run_resumes(script, number, mode):
    killed = number == signal.SIGKILL
    flags = tiny(script, total_timesteps=10**6, run_dir="run", checkpoint_interval=int(killed), vector_mode=mode)
    words = [sys.executable, *command(script, **flags)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(words, env=ENVIRON, start_new_session=True, **pipes) as process:
        try:
            wait_for(lambda: Path("run/checkpoint.pt").exists() and "charts/SPS" in scalars("run"), process)
            script.os.killpg(process.pid, number)  # the whole group, as a terminal does
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == (-number if killed else 128 + number) and "Traceback" not in output
    assert (step := saved_step("run")) > 0
    assert script.train(script.Args(resume="run/checkpoint.pt", total_timesteps=step + 50))["global_step"] > step


@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_is_ignored_only_under_nohup(script, nohup):
    old = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    try:
        with script.exit_on_signals():
            hang_up, terminate = map(signal.getsignal, (signal.SIGHUP, signal.SIGTERM))
    finally:
        signal.signal(signal.SIGHUP, old)
    assert hang_up == (signal.SIG_IGN if nohup else terminate)


def test_a_lone_copy_does_a_smoke_run_on_a_local_env(script):
    shutil.copy(script.__file__, "mine.py")
    shutil.copy(ROOT / "examples" / "cue.py", "my_module.py")
    words = ["--env-id", "my_module:Cue-v0", "--env-kwargs", '{"distance": 2}', "--total-timesteps", "3e2"]
    result = python("mine.py", *words, env={"PYTHONPATH": ""})
    assert result.returncode == 0 and result.stderr == "" and len(result.stdout.splitlines()) < 12
    (folder,) = Path("runs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary.keys() == {"args", "versions", "global_step", "train_seconds", "sps"} | {
        f"eval_return_{name}" for name in ("mean", "std", "no_memory", "sampled")
    } | {"eval_returns", "eval_episodes_cut"}
    losses = "td_loss q_values"
    if "ppo" in traits(script):
        losses = "policy_loss value_loss entropy approx_kl clipfrac explained_variance"
    expected = {f"losses/{name}" for name in f"{losses} grad_norm aux_loss".split()} | {"audit/padding_fraction"}
    expected |= {f"charts/{name}" for name in ("episodic_return", "episodic_length", "SPS", "learning_rate")}
    assert expected <= scalars(folder).keys()


@only("sample")
def test_wandb_gets_the_config_the_curves_and_the_video(script):
    flags = tiny(script, track=True, capture_video=True, eval_episodes=1, run_dir="run")
    result = python(*command(script, **flags), env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"})
    assert result.returncode == 0, result.stderr
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    for word in (b"lstm_size", b"charts/episodic_return", b"eval_return_mean", b"video-file"):
        assert word in record.read_bytes()
    assert len(list(Path("run").rglob("events.*"))) == 1  # each copy would repeat the curves


def test_the_video_ends_with_the_first_episode(script, train):
    from moviepy import VideoFileClip

    (video,) = train(eval_episodes=9, capture_video=True)[0].glob("videos/*/*.mp4")
    with VideoFileClip(video) as clip:
        assert round(clip.duration * clip.fps) == 6


def test_replace_keeps_apart_what_was_given_and_what_was_not(script, train):
    path, default = str(train(gamma=0.5, seed=7, lstm_layers=2)[0] / "checkpoint.pt"), script.Args()
    args = replace(replace(script.Args(evaluate=path, lstm_layers=2), seed=default.seed), eval_episodes=1)
    found, _ = script.resolve_args(args)
    assert (found.gamma, found.seed, found.eval_episodes, found.num_envs) == (0.5, default.seed, 1, 3)
    assert (
        script.resolve_args(replace(script.Args(evaluate=path, gamma=default.gamma), seed=2))[0].gamma == default.gamma
    )


def test_a_fork_that_freezes_a_layer_resumes_with_a_fresh_optimiser(script, train, monkeypatch, capsys):
    folder, build = train()[0], script.Agent.__init__
    before = checkpoint(folder)["agent"]

    def build_frozen(agent, *args):
        build(agent, *args)
        agent.memory.requires_grad_(False)

    monkeypatch.setattr(script.Agent, "__init__", build_frozen)
    script.train(script.Args(resume=str(folder / "checkpoint.pt"), total_timesteps=240))
    after = checkpoint(folder)["agent"]
    assert "the optimiser starts afresh" in capsys.readouterr().out
    assert after["memory.rnn.weight_hh_l0"].equal(before["memory.rnn.weight_hh_l0"])
    assert not after["encoder.mix.weight"].equal(before["encoder.mix.weight"])


def test_a_flag_that_changes_what_the_weights_mean_gets_a_warning(script, train, capsys):
    path = str(train()[0] / "checkpoint.pt")
    script.train(script.Args(resume=path, gamma=0.5))
    assert "warning" not in capsys.readouterr().out
    script.train(script.Args(resume=path, norm_obs=False))
    assert "warning: the checkpoint's weights were trained with --norm-obs True" in capsys.readouterr().out


def test_each_parameter_group_is_annealed_from_its_own_rate(script, train, monkeypatch):
    def two_groups(parameters, args):
        return torch.optim.Adam(
            [{"params": parameters[:2], "lr": 0.001}, {"params": parameters[2:]}], args.learning_rate
        )

    def ratio_of_rates():
        own, usual = (group["lr"] for group in checkpoint(folder)["optimizer"]["param_groups"])
        assert own < 0.0005
        return usual / own

    monkeypatch.setattr(script, "make_optimizer", two_groups)
    folder, _ = train(learning_rate=0.01)
    assert ratio_of_rates() == pytest.approx(10)
    script.train(script.Args(resume=str(folder / "checkpoint.pt"), total_timesteps=200, learning_rate=0.02))
    assert ratio_of_rates() == pytest.approx(20)


def test_the_script_works_in_a_notebook_cell(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", cell := types.ModuleType("__main__"))
    monkeypatch.setattr(sys, "argv", ["kernel", "-f", "connection.json"])
    exec(compile(Path(script.__file__).read_text(), "<cell>", "exec"), vars(cell))
    assert cell.train(cell.Args(**tiny(script, total_timesteps=9)))["args"]["exp_name"] == script.ALGORITHM
    with pytest.raises(cell.RunError, match="old interface"):
        cell.train(cell.Args(**tiny(script, env="Match", env_kwargs={"odd": "old step"})))
