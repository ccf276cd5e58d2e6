"""The command line's spellings, and which settings a checkpoint fills in."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from envs import Expects
from helpers import command, evaluate, main, one_script, resume

from recurrent_rl.audit.lab import checkpoint, flags_of, tiny


@pytest.fixture
def parse(script, monkeypatch):
    def settings_from(words):
        found = []
        monkeypatch.setattr(script, "train", found.append)
        main(script, *shlex.split(words))
        return script.resolve_args(found[0])[0]

    return settings_from


@one_script
@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--total-timesteps 2e6", "total_timesteps", 2_000_000),
        ("--total_timesteps=1_000", "total_timesteps", 1000),
        ("--anneal_lr=False", "anneal_lr", False),
        ("--anneal-lr false", "anneal_lr", False),
        ("--prev_reward=True", "prev_reward", True),
        ("--target_kl=None", "target_kl", None),
        ("--learning_rate=1e-05", "learning_rate", 1e-5),
        ("""--env-kwargs '{"g": -5.0, "on": true}'""", "env_kwargs", {"g": -5.0, "on": True}),
        (""" "--env_kwargs={'g': -5.0, 'on': True, 'at': (1, 2)}" """, "env_kwargs", dict(g=-5, on=True, at=(1, 2))),
        (""" "--log_info=['a', 'b']" """, "log_info", ["a", "b"]),
        (""" "--env_wrapper=['envs:add_one']" """, "env_wrapper", ["envs:add_one"]),
        ("--log_info=[]", "log_info", []),
        ("--log-info a b", "log_info", ["a", "b"]),
        ("--log-info 1", "log_info", ["1"]),
        ("--exp-name=True", "exp_name", "True"),
    ],
)
def test_a_shells_and_a_sweeps_spellings_are_understood(script, parse, words, name, value):
    found = getattr(parse(words), name)
    assert found == value and type(found) is type(value)


def test_a_sweep_can_pass_every_flag_its_default(script, parse):
    defaults = {name: getattr(script.Args(), name) for name in flags_of(script)}
    assert parse(shlex.join(f"--{name}={x}" for name, x in defaults.items())) == script.Args()


@one_script
@pytest.mark.parametrize(
    "words",
    [
        "--env-wrapper envs:add_one --env-wrapper envs:double_rewards",
        "--log-info a --seed 2 --log_info=b",
        """--env-kwargs '{"a": 1}' --env-kwargs '{"b": 1}'""",
        """--eval-env-kwargs='{"a": 1}' --eval-env-kwargs='{"b": 1}'""",
    ],
)
def test_a_repeated_list_or_dict_is_refused(script, parse, words):
    with pytest.raises(SystemExit, match="once, with all values"):
        parse(words)


@one_script
def test_a_tilde_is_the_home_folder(script, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    main(script, *command(script, **tiny(script))[1:], "--run-dir=~/x")
    main(script, "--resume=~/x/checkpoint.pt", "--total-timesteps=150")
    main(script, "--evaluate=~/x/checkpoint.pt", "--eval-episodes=1")
    assert checkpoint("home/x")["global_step"] >= 150 and not Path("~").exists()
    assert script.load_agent("~/x/checkpoint.pt")(np.zeros(3)) in range(4)


@one_script
def test_a_flag_that_equals_its_default_still_wins_on_resume(script, train):
    folder, gamma = train(gamma=0.5, learning_rate=0.1, anneal_lr=False, prev_reward=True)[0], script.Args().gamma
    assert resume(script, folder, gamma=gamma, total_timesteps=150, run_dir="other")["args"]["gamma"] == gamma
    main(script, f"--resume={folder}/checkpoint.pt", "--gamma", gamma, "--total-timesteps", "2e2", "--anneal_lr=True")
    expected = dict(gamma=gamma, total_timesteps=200, anneal_lr=True, learning_rate=0.1, prev_reward=True)
    assert expected.items() <= checkpoint(folder)["args"].items()


@one_script
def test_replace_keeps_apart_what_was_given_and_what_was_not(script, train):
    path, default = str(train(gamma=0.5, seed=7, lstm_layers=2)[0] / "checkpoint.pt"), script.Args()
    args = replace(replace(script.Args(evaluate=path, lstm_layers=2), seed=default.seed), eval_episodes=1)
    found, _ = script.resolve_args(args)
    assert (found.gamma, found.seed, found.eval_episodes, found.num_envs) == (0.5, default.seed, 1, 3)
    found, _ = script.resolve_args(replace(script.Args(evaluate=path, gamma=default.gamma), seed=2))
    assert found.gamma == default.gamma


@one_script
@pytest.mark.parametrize("flag", ["env_kwargs", "eval_env_kwargs"])
def test_given_keys_replace_saved_ones_and_the_rest_stay(script, train, flag):
    folder, summary = train(**{flag: {"rewards": [100], "lengths": [2]}}, eval_episodes=1)
    assert summary["eval_returns"] == [200]
    assert evaluate(script, folder, **{flag: {"lengths": [4]}})["eval_returns"] == [400]


@one_script
@pytest.mark.parametrize("value", [(1, 2), [(1, 2), [3]], {0: (1,), "a": None}, np.float32(0.5), float("inf")], ids=str)
def test_an_envs_argument_comes_back_as_it_was(script, train, monkeypatch, value):
    monkeypatch.setattr(Expects, "wanted", {"goal": value})
    folder, summary = train(env="Expects", env_kwargs={"goal": value}, eval_episodes=1)
    assert summary["eval_returns"] == evaluate(script, folder)["eval_returns"] == [5]
    assert resume(script, folder, total_timesteps=150)["eval_returns"] == [5]


@one_script
@pytest.mark.parametrize("value", [{1, 2}, range(3), {(0, 0): 1}, [len], b"a", Path("maps")], ids=repr)
def test_an_argument_that_cannot_be_saved_is_asked_for_by_name(script, train, monkeypatch, value):
    monkeypatch.setattr(Expects, "wanted", {"goal": value})
    folder, _ = train(env="Expects", env_kwargs={"goal": value}, eval_episodes=1)
    for reopen in (evaluate, resume):
        with pytest.raises(script.RunError, match=r"give \['goal'\] again"):
            reopen(script, folder, total_timesteps=150)
        assert reopen(script, folder, total_timesteps=150, env_kwargs={"goal": value})["eval_returns"] == [5]


@one_script
def test_an_array_is_not_saved_as_an_argument(script, train):
    folder, _ = train(env_kwargs={"rewards": np.full(2000, 2.0)}, eval_episodes=1)
    with pytest.raises(script.RunError, match=r"give \['rewards'\] again"):
        evaluate(script, folder)
    assert evaluate(script, folder, env_kwargs={"rewards": np.full(2000, 3.0)})["eval_returns"] == [15]
