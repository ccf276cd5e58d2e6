"""Bad input gets a short message that names the cause, before any work is done."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import command, python, saved_step

from recurrent_rl.audit.lab import ROOT, only, tiny


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--env-id LunarLandrNoVel-v2", "Did you mean LunarLanderNoVel-v2"),
        ("--env-id Taxi-v3", "Did you mean Taxi-v4"),
        ("--env-id no_such_module:Env-v0", "no module 'no_such_module'"),
        ("--env-id envs:NeedsExtra-v0", "pip install"),
        ("--env-id Hopper-v3", "moved"),
        ("--env-id ./envs:Counter-v0", "as you would import it"),
        ("--env-id examples/cue:Cue-v0", "as you would import it"),
        ("--env-id my.envs:Env-v0", r"no module 'my\.envs' in this folder or installed $"),
        ("--num-envs 0", "--num-envs must be at least 1"),
        ("--gamma 1.5", "--gamma must be between 0 and 1"),
        ("--learning-rate nan", "--learning-rate must be finite"),
        ("--total-timesteps 1.5", "not a whole number"),
        ("--env-kwargs {a:1}", "not valid JSON"),
        ("--env-kwargs [1]", "JSON object"),
        ("""--env-kwargs '{"gravty": 1}'""", "gravty"),
        ("""--env-id envs:AnySpace-v0 --env-kwargs '{"observations": "sequence"}'""", r"\['items'\] is a Sequence"),
        ("""--env-id envs:AnySpace-v0 --env-kwargs '{"observations": "text"}'""", "holds no numbers"),
        ("""--env-id envs:AnySpace-v0 --env-kwargs '{"actions": "nested"}'""", "the action space Dict"),
        ("--env-id envs:Counter-v0 --vector-mode native", "no vector implementation"),
        ("--env-id examples.cue:Cue-v0 --capture-video", "rgb_array"),
        ("--resume missing.pt", "no checkpoint file"),
        ("--evaluate notes.txt", "not a checkpoint"),
        ("--evaluate weights.pt", "not a checkpoint"),
        ("--evaluate other.pt", r"checkpoint of other\.py"),
        ("--evaluate future.pt", "format 99"),
        ("--evaluate {fixture} --lstm-size 5", r"another network: it has --lstm-size \d"),
        ("--env-wrapper envs", "takes module:callable"),
        ("--env-wrapper envs:nothing", "no callable named 'nothing'"),
        ("--env-wrapper builtins:str", "must return a gymnasium env"),
        ("--env-id CartPole-v1 --vector-mode native --frame-stack 2", "cannot apply"),
        ("--frame-stack 0", "--frame-stack must be at least 1"),
        ("--run-dir notes.txt", "cannot make the run folder"),
        ("{size} 1e12", "GB of memory"),
    ],
)
def test_bad_input_is_explained(script, monkeypatch, capsys, words, message):
    Path("notes.txt").write_text("hello")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "weights.pt")
    torch.save({"algorithm": "other", "format_version": 1}, "other.pt")
    torch.save({"algorithm": script.ALGORITHM, "format_version": 99}, "future.pt")
    words = words.replace("{fixture}", shlex.quote(f"{ROOT}/tests/fixtures/format1/{script.ALGORITHM}/checkpoint.pt"))
    words = words.replace("{size}", "--buffer-size" if hasattr(script, "Replay") else "--num-steps")
    words += " --total-timesteps 1e13" * ("1e12" in words)
    monkeypatch.setattr(sys, "argv", ["script", *shlex.split(words)])
    with pytest.raises(SystemExit) as stop:
        script.main()
    printed = " ".join(re.sub("[│╭╮╰╯─]", " ", capsys.readouterr().err).split())
    assert stop.value.code and re.search(message, f"{stop.value.code} {printed}")
    assert not Path("runs").exists()


@pytest.mark.parametrize(("flag", "package"), [("track", "wandb"), ("capture_video", "moviepy")])
def test_a_missing_extra_gives_the_install_command(script, train, monkeypatch, flag, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(script.RunError, match=f"pip install {package}"):
        train(**{flag: True})


def test_bad_input_from_python_is_explained(script, train):
    with pytest.raises(script.RunError, match="--vector-mode must be sync, async or native"):
        train(vector_mode="asinc")
    policy = script.load_agent(train(env="CartPoleNoVel-v1")[0] / "checkpoint.pt")
    with pytest.raises(script.RunError, match="NaN or infinity in the observation"):
        policy([float("nan")] * 4)


def test_a_folder_named_wandb_is_not_the_package(script, monkeypatch):
    Path("wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(Path.cwd())])
    with pytest.raises(script.RunError, match="pip install wandb"):
        script.check_args(script.Args(track=True))


@only("sample")
def test_wandb_without_a_login(script, tmp_path):
    env = {"HOME": str(tmp_path), "WANDB_API_KEY": "", "WANDB_MODE": "online", "WANDB_ERROR_REPORTING": "false"}
    env["WANDB_BASE_URL"] = "http://127.0.0.1:9"  # nothing may leave this machine
    result = python(*command(script, **tiny(script, track=True)), env=env, input="", timeout=120)
    assert result.returncode == 1 and "wandb login" in result.stderr and "Traceback" not in result.stderr


def test_a_bug_in_the_users_env_keeps_its_traceback(script, monkeypatch):
    flags = tiny(script, env_kwargs={"fault": "raise"}, run_dir="run", total_timesteps="1_000")
    monkeypatch.setattr(sys, "argv", command(script, **flags))
    with pytest.raises(ZeroDivisionError) as error:
        script.main()
    assert error.traceback[-1].path.name == "envs.py" and saved_step("run") > 0


def test_an_env_in_place_of_its_id_is_told_to_register(script):
    with pytest.raises(script.RunError, match=r"gymnasium\.register"):
        script.train(script.Args(env_id=script.gym.make("CartPole-v1")))
