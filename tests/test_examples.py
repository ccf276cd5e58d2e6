"""The examples."""

import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import yaml
from envs import Shifts
from popgym.envs.minesweeper import HiddenSquare

import ppo_lstm
import ppo_lstm_masked
from examples.atari import EpisodicLife
from recurrent_rl.audit.lab import ROOT, scalars, tiny

TURNED_UP = {  # by each game's own record
    "MineSweeper": lambda game: np.flatnonzero(game.hidden_grid == HiddenSquare.VIEWED),
    "Battleship": lambda game: np.flatnonzero(game.guesses),
    "Concentration": lambda game: [*game.deck["face_up_idx"], *game.deck["in_play_idx"]],
}


@pytest.mark.parametrize("game", TURNED_UP)
def test_game_masks_forbid_only_what_the_agent_has_turned_up(game):
    env, rng, forbidden = gym.make(f"examples.masked_games:Masked{game}-v0"), np.random.default_rng(0), 0
    for seed in range(5):
        env.reset(seed=seed)
        ended = False
        while not ended:
            mask = env.get_wrapper_attr("action_masks")()
            assert set(np.flatnonzero(~mask)) == set(TURNED_UP[game](env.unwrapped))
            forbidden += (~mask).sum()
            ended = any(env.step(rng.choice(np.flatnonzero(mask)))[2:4])
    assert forbidden


def test_a_real_pettingzoo_env_trains():
    name = {"module": "mpe2", "env_id": "mpe/simple-v3"}
    flags = dict(env="examples.many_agents:PettingZoo-v0", env_kwargs=name, vector_mode="native", num_envs=16)
    flags |= dict(total_timesteps=8000, num_steps=26, update_epochs=4, gamma=0.9, learning_rate=0.01, eval_episodes=32)
    trained, untrained = (
        ppo_lstm_masked.Args(**tiny(ppo_lstm_masked, **flags | x))
        for x in ({}, {"total_timesteps": 1, "learning_rate": 0.0})
    )
    assert (
        ppo_lstm_masked.train(trained)["eval_return_sampled"]
        > 0.6 * ppo_lstm_masked.train(untrained)["eval_return_sampled"]
    )


class Reporting(Shifts):
    """The agents' infos have different keys and types, and each may only take the action that its mask allows."""

    def infos(self):
        infos = {name: {"action_mask": np.arange(4) == self.t % 4} for name in self.obs}
        infos["early"] |= {"cost": 0, "is_success": True}
        infos.get("brief", {}).update(cost=0.5, is_success=False)
        return infos

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.infos()

    def step(self, actions):
        assert set(actions.values()) == {self.t % 4}
        return *super().step(actions)[:4], self.infos()


def test_each_agents_info_reaches_the_script(monkeypatch):
    monkeypatch.setitem(sys.modules, "reporting", SimpleNamespace(parallel_env=Reporting))
    flags = dict(env="examples.many_agents:PettingZoo-v0", env_kwargs={"module": "reporting"}, vector_mode="native")
    flags |= dict(num_envs=6, num_steps=10, total_timesteps=60, log_info=["cost"], eval_episodes=6, run_dir="run")
    summary = ppo_lstm_masked.train(ppo_lstm_masked.Args(**tiny(ppo_lstm_masked, **flags)))
    assert summary["eval_success_rate"] == 0.5 and summary["eval_returns"] == [9, 2, 3] * 2
    assert set(scalars("run")["charts/success_rate"].values()) == {0.5}
    assert next(iter(scalars("run")["info/cost"].values())) == pytest.approx(2 * 0.5 / (9 + 2))


def test_the_envpool_adapter_trains_and_its_agent_plays_gymnasiums_lander(monkeypatch):
    """Gymnasium's landers stand in for EnvPool's, which is too large to install for a test."""

    def make_gymnasium(name, num_envs, num_threads, seed):
        envs = gym.make_vec(name, num_envs)
        spaces = dict(observation_space=envs.single_observation_space, action_space=envs.single_action_space)
        return SimpleNamespace(**spaces, reset=lambda: envs.reset(seed=seed), step=envs.step)

    monkeypatch.setitem(sys.modules, "envpool", SimpleNamespace(make_gymnasium=make_gymnasium))
    flags = dict(env="examples.envpool_lander:EnvPoolLanderNoVel-v0", vector_mode="native", run_dir="run")
    ppo_lstm.train(ppo_lstm.Args(**tiny(ppo_lstm, **flags)))
    mean = ppo_lstm.load_agent("run/checkpoint.pt").agent.encoder.normaliser.mean
    assert mean[:6].nonzero().flatten().tolist() == [0, 1, 4]
    flags = dict(env_id="LunarLanderNoVel-v2", vector_mode="sync", eval_episodes=2, eval_max_steps=5)
    assert len(ppo_lstm.train(ppo_lstm.Args(evaluate="run/checkpoint.pt", **flags))["eval_returns"]) == 2


@pytest.mark.parametrize("game", TURNED_UP)
def test_the_masked_script_trains_on_each_game(game):
    flags = tiny(ppo_lstm_masked, f"examples.masked_games:Masked{game}-v0", run_dir="run")
    assert ppo_lstm_masked.train(ppo_lstm_masked.Args(**flags))["global_step"] >= 120
    assert ppo_lstm_masked.load_agent("run/checkpoint.pt").agent.spaces.masked


def test_the_script_accepts_the_sweeps_command_line(monkeypatch):
    sweep = yaml.safe_load((ROOT / "examples" / "sweep.yaml").read_text())
    chosen = {name: values.get("min") or values["values"][-1] for name, values in sweep["parameters"].items()}
    fixed = [word for word in sweep["command"] if not word.startswith("$")]
    monkeypatch.setattr(sys, "argv", [sweep["program"], *fixed, *(f"--{k}={v}" for k, v in chosen.items())])
    monkeypatch.setattr(ppo_lstm, "train", (parsed := []).append)
    ppo_lstm.main()
    assert "${args}" in sweep["command"] and chosen["anneal-lr"] is False
    assert parsed[0].track and all(getattr(parsed[0], k.replace("-", "_")) == v for k, v in chosen.items())


def test_atari_learns_from_single_frames_and_logs_the_games_score(capsys):
    flags = dict(env="ale_py:SpaceInvadersNoFrameskip-v4", env_wrapper=["examples.atari:preprocess"], num_envs=1)
    flags |= dict(total_timesteps=1000, num_steps=250, update_epochs=1, eval_episodes=1, run_dir="run")
    summary = ppo_lstm.train(ppo_lstm.Args(**tiny(ppo_lstm, **flags)))
    assert "observation (84, 84) as image" in capsys.readouterr().out
    # Clipped rewards would sum to about 10 a game, and a life lasts under 250 steps on average.
    assert all(score % 5 == 0 and score >= 25 for score in scalars("run")["charts/episodic_return"].values())
    assert min(scalars("run")["charts/episodic_length"].values()) > 250 and summary["eval_returns"][0] % 5 == 0


def test_losing_a_bonus_life_ends_an_episode():
    class Game(gym.Env):
        def __init__(self):
            self.ale, self.left = self, [3, 3, 4, 4, 3, 3, 2]

        def lives(self):
            return self.left[0]

        def get_action_meanings(self):
            return ["NOOP"]

        def step(self, action):
            self.left.pop(0)
            return 0, 0.0, False, False, {}

    env = EpisodicLife(Game())
    env.reset()
    assert [env.step(0)[2] for _ in range(3)] == [False, False, True]
    env.reset()
    assert env.step(0)[2]


def test_mujoco_shows_its_positions_alone():
    args = ppo_lstm.Args(**tiny(ppo_lstm, env="Hopper-v5", env_wrapper=["examples.mujoco_novel:positions_only"]))
    env = ppo_lstm.make_agent_env(args)
    assert env.reset(seed=0)[0].tolist() == env.unwrapped.data.qpos[1:].tolist()
    assert ppo_lstm.train(args)["global_step"] >= 120
