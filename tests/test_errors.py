"""Bad input gets a short message that names the cause, before any work is done."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import command, main, one_script, saved_step

from recurrent_rl.audit.lab import ROOT, tiny

pytestmark = one_script


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--env-id LunarLandrNoVel-v2", "Did you mean LunarLanderNoVel-v2"),
        ("--env-id Taxi-v3", "Did you mean Taxi-v4"),
        ("--env-id no_such_module:Env-v0", "No module named 'no_such_module'"),
        ("--env-id envs:NeedsExtra-v0", "pip install"),
        ("--env-id Hopper-v3", "moved"),
        ("--env-id ./envs:Counter-v0", r"invalid format: '\./envs'"),
        ("--num-envs 0", "--num-envs must be from 1"),
        ("--gamma 1.5", "--gamma must be from 0 to 1"),
        ("--learning-rate nan", "--learning-rate must be from"),
        ("--learning-rate inf", "--learning-rate must be from"),
        ("--target-kl -1", "--target-kl must be from"),
        ("--seed -1", "--seed must be from 0"),
        ("--total-timesteps 1.5", "--total-timesteps.*expected INT"),
        ("--env-kwargs {a:1}", "--env-kwargs.*expected JSON_OBJECT"),
        ("--env-kwargs [1]", "--env-kwargs.*expected JSON_OBJECT"),
        ("""--env-kwargs '{"gravty": 1}'""", "gravty"),
        ("""--env-id envs:AnySpace-v0 --env-kwargs '{"observations": "sequence"}'""", "Sequence.* is not supported"),
        ("""--env-id envs:AnySpace-v0 --env-kwargs '{"observations": "text"}'""", "holds no numbers"),
        ("""--env-id envs:AnySpace-v0 --env-kwargs '{"actions": "nested"}'""", "the action space must be"),
        ("""--env-id envs:Sized-v0 --env-kwargs '{"symbols": 1000000000}'""", "1,000,000,000 categories"),
        ("--env-id envs:Counter-v0 --vector-mode native", "vector entry point"),
        ("--env-id envs:Native-v0", "use --vector-mode native"),
        ("--env-id envs:LimitedNative-v0 --vector-mode native", "^(?!.*env-kwargs).*max_episode_steps"),
        ("--env-id CartPole-v1 --vector-mode native --frame-stack 2", "takes no .*--frame-stack"),
        ("--env-id examples.cue:Cue-v0 --capture-video", "render"),
        ("--resume missing.pt", "missing.pt is missing"),
        ("--resume ''", "--resume is empty"),
        ("--evaluate ''", "--evaluate is empty"),
        ("--evaluate=", "--evaluate is empty"),
        ("--evaluate a.pt --resume a.pt", "not both"),
        ("--evaluate notes.txt", "no checkpoint"),
        ("--evaluate weights.pt", "not in this script's format"),
        ("--evaluate future.pt", "not in this script's format"),
        ("--evaluate {old}/checkpoint.pt", "python -m recurrent_rl.upgrade .*format1"),
        ("--env-wrapper envs", "not callable"),
        ("--env-wrapper envs:nothing", "no attribute 'nothing'"),
        ("--env-wrapper builtins:str", "must return a gymnasium env"),
        ("--frame-stack 0", "--frame-stack must be from 1"),
        ("--frame-stack 1e9", "--frame-stack must be from 1"),
        ("--eval-episodes 1e9", "--eval-episodes must be from 0"),
        ("--num-steps 1e12", "--num-steps must be from 1"),
        ("--run-dir notes.txt", "cannot make the run folder"),
    ],
)
def test_bad_input_is_explained(script, capsys, words, message):
    Path("notes.txt").write_text("hello")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "weights.pt")
    torch.save({"algorithm": script.ALGORITHM, "format_version": 99}, "future.pt")
    old = shlex.quote(f"{ROOT}/tests/fixtures/format1/{script.ALGORITHM}")
    with pytest.raises(SystemExit) as stop:
        main(script, "--total-timesteps", 9, *shlex.split(words.replace("{old}", old)))
    printed = " ".join(re.sub("[│╭╮╰╯─]", " ", capsys.readouterr().err).split())
    assert stop.value.code and re.search(message, f"{stop.value.code} {printed}")
    assert not Path("runs").exists()


@pytest.mark.parametrize(("flag", "package"), [("track", "wandb"), ("capture_video", "moviepy")])
def test_a_missing_extra_gives_the_install_command(script, train, monkeypatch, flag, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(script.RunError, match=f"pip install {package}"):
        train(**{flag: True})


def test_a_folder_named_wandb_is_not_the_package(script, train, monkeypatch):
    Path("wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(Path.cwd())])
    with pytest.raises(script.RunError, match="pip install wandb"):
        train(track=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"vector_mode": "asinc"}, "--vector-mode must be sync, async or native"),
        ({"env_wrapper": "envs:add_one"}, "must be a list"),
        ({"log_info": "cost"}, "must be a list"),
    ],
)
def test_bad_input_from_python_is_explained(script, train, flags, message):
    with pytest.raises(script.RunError, match=message):
        train(**flags)


def test_an_env_in_place_of_its_id_is_told_to_register(script):
    with pytest.raises(script.RunError, match=r"gymnasium\.register"):
        script.train(script.Args(env_id=script.gym.make("CartPole-v1")))


def test_a_checkpoint_does_not_load_into_another_network(script, train):
    folder, _ = train()
    with pytest.raises(script.RunError, match="size mismatch"):
        script.train(script.Args(evaluate=f"{folder}/checkpoint.pt", lstm_size=5))


def test_a_bug_in_the_users_env_keeps_its_traceback(script):
    with pytest.raises(ZeroDivisionError) as error:
        main(
            script,
            *command(script, **tiny(script, env_kwargs={"fault": "raise"}, run_dir="run"))[1:],
            "--total-timesteps",
            "1_000",
        )
    assert error.traceback[-1].path.name == "envs.py" and saved_step("run") > 0
