"""The short scripts as people run them: alone, on a GPU, and on input that they cannot take."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import needs_gpu, python
from pretend_cuda import DeviceError, pretend_cuda

from recurrent_rl import compare
from recurrent_rl.audit.lab import ROOT, SCRIPTS, load, scalars

PPO, MASKED, WHOLESEQ, DQN = SCRIPTS
each_script = pytest.mark.parametrize("name", SCRIPTS)


def train(name, env="Masked", run_dir="run", script=None, **flags):
    script = script or importlib.import_module(f"short.{name}")
    own = dict(buffer_size=200, train_frequency=12, batch_size=4) if name == DQN else dict(num_steps=8, update_epochs=1)
    env = "Counter" if env == "Masked" and name != MASKED else env
    given = dict(env_id=f"envs:{env}-v0", num_envs=3, total_timesteps=60, eval_episodes=2, cuda=False, lstm_size=8)
    return script.train(script.Args(run_dir=run_dir, **given | own | flags))


@each_script
def test_a_lone_copy_runs_from_the_command_line(name):
    shutil.copy(ROOT / "short" / f"{name}.py", "fork.py")
    Path("mine.py").write_text(
        "import gymnasium\ngymnasium.register('a/Cab-v0', 'gymnasium.envs.toy_text:TaxiEnv', max_episode_steps=9)"
    )
    flags = ["--env-id", "mine:a/Cab-v0", "--env-kwargs", '{"is_rainy": true}', "--total-timesteps", "5e2"]
    result = python("fork.py", *flags, "--eval-episodes", "2", env={"PYTHONPATH": ""})
    assert result.returncode == 0 and "eval_return_no_memory" in result.stdout, result.stderr
    (folder,) = Path("runs").iterdir()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["args"]["env_kwargs"] == {"is_rainy": True} and summary["global_step"] >= 500 and summary["sps"] > 0
    assert any(tag.startswith("losses/") for tag in scalars(folder)) and torch.load(folder / "agent.pt")
    assert [len(runs) for runs in compare.group([Path("runs")]).values()] == [1]


@each_script
def test_a_pretend_gpu_learns_what_the_cpu_does(name):
    flags = dict(env="Paid", env_kwargs={"actions": "box"}) if name in (PPO, WHOLESEQ) else {}
    with pretend_cuda() as gpu:
        on_gpu = train(name, run_dir="gpu", cuda=True, **flags)
    assert gpu.counts["up"] > 60
    assert train(name, **flags)["eval_return_mean"] == on_gpu["eval_return_mean"]
    torch.testing.assert_close(torch.load("gpu/agent.pt"), torch.load("run/agent.pt"))


@needs_gpu
@each_script
def test_a_real_gpu_trains(name):
    flags = dict(env="Paid", env_kwargs={"actions": "box"}) if name in (PPO, WHOLESEQ) else {}
    assert train(name, cuda=True, **flags)["global_step"] >= 60
    assert all(x.is_cuda and x.isfinite().all() for x in torch.load("run/agent.pt").values())


def test_the_pretend_gpu_catches_a_fault_in_a_short_script():
    source = (ROOT / "short" / "ppo_lstm.py").read_text()
    Path("fork.py").write_text(source.replace("action.cpu().numpy()", "action.numpy()"))
    with pretend_cuda(), pytest.raises(DeviceError):
        train(PPO, script=load(Path("fork.py").resolve()), cuda=True)


@each_script
@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("Counter", {"actions": "multi"}, "not Discrete.*the full {}.py"),
        ("Counter", {"actions": "free"}, "not Discrete.*the full {}.py"),
        ("Counter", {"actions": "int_box"}, "not Discrete.*the full {}.py"),
        ("AnySpace", {"observations": "sequence"}, "cannot flatten.*the full {}.py"),
        ("Masked", {"fault": "observation", "at": 7}, "NaN.*step"),
        ("Masked", {"fault": "reward", "at": 7}, "NaN.*step"),
    ],
)
def test_what_it_cannot_take_gets_one_line(name, env, kwargs, message):
    with pytest.raises(SystemExit, match=message.format(name)) as stop:
        train(name, env, env_kwargs=kwargs)
    assert "\n" not in str(stop.value)


@each_script
def test_a_loss_that_is_not_finite_stops_the_run(name):
    with pytest.raises(SystemExit, match="NaN or infinity in the loss"):
        train(name, aux_coef=float("inf"))


@pytest.mark.parametrize("how", ["method", "info"])
def test_masks_are_obeyed_and_bad_ones_refused(how):
    for kind in ("list", "int8"):  # the env raises on an illegal action
        kwargs = {"how": how, "kind": kind, "actions": "start"}
        assert train(MASKED, run_dir=kind, env_kwargs=kwargs)["eval_return_mean"] == 5
    for broken in ("empty", "additive", *(["long"] if how == "method" else [])):
        with pytest.raises(SystemExit, match="env 0 must flag its legal actions"):
            train(MASKED, env_kwargs={"how": how, "broken": broken})


def test_a_missing_mask_is_refused():
    with pytest.raises(SystemExit, match=r"action_masks\(\) or info.*the full ppo_lstm_masked.py"):
        train(MASKED, "Counter")


@each_script
def test_a_finished_run_is_not_overwritten(name):
    train(name)
    before = Path("run/agent.pt").read_bytes()
    with pytest.raises(SystemExit, match="already holds"):
        train(name, seed=2)
    assert Path("run/agent.pt").read_bytes() == before


@pytest.mark.parametrize("name", [PPO, WHOLESEQ])
def test_one_step_episodes_and_rollouts_that_are_all_idle_train(name):
    summary = train(name, "Counter", env_kwargs={"lengths": [1]}, num_envs=1, num_steps=1, total_timesteps=5)
    assert summary["global_step"] == 5 and all(x.isfinite().all() for x in torch.load("run/agent.pt").values())


def test_tracking_sends_the_curves():
    flags = ["--env-id", "CartPoleNoVel-v1", "--total-timesteps", "100", "--eval-episodes", "0", "--track"]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    result = python(ROOT / "short" / "ppo_lstm.py", *flags, env=offline)
    assert result.returncode == 0, result.stderr
    assert b"losses/entropy" in next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()


@each_script
def test_an_interrupted_run_keeps_its_weights(name):
    with pytest.raises(ZeroDivisionError):
        train(name, env_kwargs={"fault": "raise", "at": 18})
    assert torch.load("run/agent.pt")


def test_an_argument_that_json_cannot_hold_does_not_cost_the_summary():
    train(PPO, env_kwargs={"lengths": torch.tensor([5]).numpy()})
    assert json.loads(Path("run/summary.json").read_text())["eval_return_mean"] == 5
