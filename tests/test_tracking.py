"""Video, Weights & Biases offline, and the secrets that neither they nor any file may hold."""

import threading
from pathlib import Path

import pytest
from envs import Expects
from helpers import command, evaluate, one_script, python, resume

from recurrent_rl.audit.lab import tiny

pytestmark = one_script
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
SECRET = "hunter2-swordfish"


def files_that_hold(text):
    return [path for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.fixture
def wandb(monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    import wandb

    yield wandb
    wandb.teardown()


@pytest.mark.parametrize(
    "arguments",
    [
        *({key: SECRET} for key in ("token", "HF_TOKEN", "password", "client_secret", "api_key", "apiKey")),
        {"server": {"host": "simulator", "headers": [{"Authorization": f"Bearer {SECRET}"}]}},
        {"url": f"postgres://me:{SECRET}@simulator/db"},
        {"url": f"redis://:{SECRET}@simulator"},
        {"mirrors": (f"https://simulator/?token={SECRET}",)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_secret_reaches_the_env_and_no_file_and_is_asked_for_again(script, train, monkeypatch, capsys, arguments):
    monkeypatch.setattr(Expects, "wanted", arguments | {"max_tokens": 7})
    folder, summary = train(env="Expects", env_kwargs=Expects.wanted, eval_episodes=1, eval_interval=60)
    for reopen in (evaluate, resume):
        with pytest.raises(script.RunError, match=rf"give \['{next(iter(arguments))}'\] again"):
            reopen(script, folder)
        again = reopen(script, folder, env_kwargs=arguments, total_timesteps=150)
        assert summary["eval_returns"] == again["eval_returns"] == [5]
    assert files_that_hold("max_tokens") and not files_that_hold(SECRET) and SECRET not in capsys.readouterr().out


def test_a_secret_stays_out_of_evaluations_arguments_and_of_dqns_replay(script):
    import dqn_lstm_episodic as dqn

    secrets = dict(env_kwargs={"token": SECRET}, eval_env_kwargs={"password": SECRET})
    dqn.train(dqn.Args(**tiny(dqn, run_dir="run", eval_episodes=1, **secrets)))
    assert Path("run/replay.pt") in files_that_hold("password") and not files_that_hold(SECRET)
    with pytest.raises(dqn.RunError, match=r"give \['password'\] again"):
        evaluate(dqn, "run", env_kwargs={"token": SECRET})


def test_wandb_gets_the_config_the_curves_and_the_video_but_no_secret(script, tmp_path):
    flags = tiny(script, track=True, capture_video=True, eval_episodes=1, run_dir="run", env_kwargs={"token": SECRET})
    result = python(*command(script, **flags), env=OFFLINE | {"HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    for word in ("lstm_size", "charts/episodic_return", "eval_return_mean", "video-file"):
        assert record in files_that_hold(word)
    assert not files_that_hold(SECRET)
    assert len(list(Path("run").rglob("events.*"))) == 1  # each copy would repeat the curves


def test_a_callers_wandb_run_gets_the_settings_and_stays_open(script, train, wandb):
    with wandb.init(config={"gamma": 0.5}) as run:
        train(track=True, gamma=0.5, env_kwargs={"lock": threading.Lock()}, eval_episodes=1)  # a lock has no copy
        assert wandb.run is run and run.config["lstm_size"] == 16 and run.summary["eval_return_mean"] == 5
    train(track=True)
    assert wandb.run is None and len(list(Path("run1/wandb").glob("offline-run-*"))) == 1


def test_a_bad_project_name_is_named_before_training(script, train, wandb):
    with pytest.raises((script.RunError, wandb.Error), match="project name") as error:
        train(track=True, wandb_project_name="a/b")
    assert "login" not in str(error.value) and not Path("run0/checkpoint.pt").exists()


@pytest.mark.parametrize(("env", "mode"), [("Counter", "sync"), ("Grey", "sync"), ("Counter", "async")])
def test_the_video_ends_with_the_first_episode(script, train, env, mode):
    from moviepy import VideoFileClip

    folder, _ = train(env=env, vector_mode=mode, eval_episodes=9, capture_video=True)
    (video,) = folder.glob("videos/*/*.mp4")
    with VideoFileClip(video) as clip:
        brightness = [frame.mean() for frame in clip.iter_frames()]
    assert brightness[:5] == pytest.approx([0, 40, 80, 120, 160], abs=4) and len(brightness) <= 6
    assert (folder / "summary.json").exists()


def test_a_run_whose_summary_is_gone_is_filmed_again(script, train):
    folder, _ = train(eval_episodes=1, capture_video=True)
    (folder / "summary.json").unlink()
    assert resume(script, folder)["eval_returns"] == [5] and len(list(folder.glob("videos/*/*.mp4"))) == 1
