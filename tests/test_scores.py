"""A reported score is the mean over the episodes that a user would count."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Arcade, Counter, LifeEndsEpisode, double_rewards
from helpers import evaluate, one_script, resume, two_scripts
from stable_baselines3.common.monitor import Monitor

from recurrent_rl.audit.lab import Lab, scalars, spy

pytestmark = two_scripts

WRAPPERS = {
    "statistics": gym.wrappers.RecordEpisodeStatistics,
    "monitor": Monitor,
    "limit": partial(gym.wrappers.TimeLimit, max_episode_steps=5),
    "lives": LifeEndsEpisode,
    "double": double_rewards,
}
ORDERS = [
    order
    for keeper in ("statistics", "monitor", None)
    for others in (["limit"], ["limit", "lives"], ["limit", "double"], ["limit", "lives", "double"])
    for order in itertools.permutations([keeper, *others] if keeper else others)
]


class Ledger(gym.Wrapper):
    """Writes down what passes through it from each reset to the next."""

    def __init__(self, env, scores):
        super().__init__(env)
        self.scores = scores

    def reset(self, **kwargs):
        self.scores.append(0.0)
        return self.env.reset(**kwargs)

    def step(self, action):
        outcome = self.env.step(action)
        self.scores[-1] += outcome[1]
        return outcome


def wrapped(order, wrappers=WRAPPERS):
    env = Arcade()
    for name in order:
        env = wrappers[name](env)
    return env


def plain_loop(order, episodes):
    """One env, scored where its score is kept, or else on the outside."""
    ledger = partial(Ledger, scores=(scores := []))
    env = wrapped(order, WRAPPERS | {"statistics": ledger, "monitor": ledger})
    env = env if {"statistics", "monitor"} & set(order) else ledger(env)
    env.reset(seed=0)
    while len(scores) <= episodes:
        if any(env.step(0)[2:4]):
            env.reset()
    return scores[:episodes]


@one_script
def test_scores_are_those_of_a_plain_loop_over_one_env(script, monkeypatch):
    rng = np.random.default_rng(0)
    for order in ORDERS:
        monkeypatch.setattr(script, "make_env", lambda *_, order=order, **__: wrapped(order))
        # Skipping resets passes over whole games, so a limit that runs across games, or lone lives, need one env.
        keeper = next((i for i, name in enumerate(order) if name in ("statistics", "monitor")), len(order))
        has_whole_games = "lives" not in order or (keeper < order.index("lives") > order.index("limit"))
        num_envs, episodes = int(rng.integers(1, 5)) if has_whole_games else 1, int(rng.integers(3, 8))
        lab = Lab(script, stir=False, num_envs=num_envs, eval_episodes=episodes)
        expected = plain_loop(order, episodes)
        assert sorted(script.evaluate(lab.agent, lab.args)) == sorted(expected), (order, num_envs)
        while len(logged := lab.runner.scores.episodes) < num_envs * episodes:
            lab.runner.step(lab.choice(0), lab.runner.state)
        assert [episode["charts/episodic_return"] for episode in logged[::num_envs]] == expected, (order, num_envs)


@one_script
@pytest.mark.parametrize("env", ["KeptInsideLimit", "ReportsInsideLimit"])
def test_a_time_limit_outside_the_report_drops_no_episode(script, train, env):
    folder, summary = train(env=env, eval_episodes=6)
    assert sorted(summary["eval_returns"]) == sorted(plain_loop(["limit"], 6))
    assert max(scalars(folder)["charts/episodic_length"].values()) > 3  # those that end in time average less


@one_script
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_env_that_goes_through_a_list_is_scored_on_all_of_it(script, train, mode):
    summary = train(env_kwargs={"lengths": [1], "rewards": [*range(7)]}, eval_episodes=7, vector_mode=mode)[1]
    assert sorted(summary["eval_returns"]) == [*range(7)]


@one_script
def test_evaluation_takes_arguments_of_its_own(script, train):
    flags = dict(env_kwargs={"lengths": [3]}, eval_env_kwargs={"rewards": [7]}, eval_episodes=2, eval_interval=60)
    folder, summary = train(**flags)
    assert set(scalars(folder)["charts/episodic_return"].values()) == {3}
    assert summary["eval_return_mean"] == torch.load(folder / "best.pt")["eval_return"] == 21
    with pytest.raises(script.RunError, match="needs a new --run-dir"):  # best.pt's score would mean something else
        resume(script, folder, eval_env_kwargs={"rewards": [8]})


@one_script
@pytest.mark.parametrize(
    ("wrong", "message"), [({"side": 5}, "shape"), ({"choices": 3}, "action"), ({"typo": 1}, "typo")]
)
def test_arguments_that_would_fail_in_evaluation_are_refused_before_training(script, train, wrong, message):
    with pytest.raises(script.RunError, match=message):
        train(env="Sized", eval_env_kwargs=wrong)
    assert not Path("run0").exists()


def test_infos_are_logged_over_real_steps_and_so_is_success(script, train):
    flags = dict(
        env="Match", log_info=["cost", "typo"], ppo=dict(num_steps=11), dqn=dict(learning_starts=30, iteration_steps=30)
    )
    folder, summary = train(**flags, eval_episodes=2)
    assert set(scalars(folder)["info/cost"].values()) == {0.25}  # a reset's 100 is no step
    assert set(scalars(folder)["charts/success_rate"].values()) == {1} == {summary["eval_success_rate"]}
    assert "info/typo" not in scalars(folder)
    folder, summary = train(eval_episodes=1)
    assert "eval_success_rate" not in summary and "charts/success_rate" not in scalars(folder)


def test_the_summary_has_each_return_and_the_sampled_score(script, train):
    _, summary = train(env="Bandit", eval_episodes=60, learning_rate=0.0, dqn=dict(end_e=1.0))
    assert len(summary["eval_returns"]) == 60 and np.mean(summary["eval_returns"]) == summary["eval_return_mean"]
    assert summary["eval_return_sampled"] == pytest.approx(5 / 4, abs=0.35) and summary["eval_episodes_cut"] == 0
    assert summary["eval_return_sampled"] != summary["eval_return_mean"]


@one_script
def test_best_pt_is_the_best_so_far_on_seeds_of_its_own(script, train, monkeypatch):
    runners = spy(monkeypatch, script.Runner, "__init__")
    folder, _ = train(env="Paid", eval_episodes=3, eval_interval=1, learning_rate=0.05)
    *during, last = scalars(folder)["eval/return_mean"].items()
    best, seeds = torch.load(folder / "best.pt"), [args[3] for args, _ in runners]
    assert best["eval_return"] >= max(score for _, score in during) - 1e-6 and len(set(dict(during).values())) > 1
    assert best["global_step"] == last[0] or dict(during)[best["global_step"]] == pytest.approx(best["eval_return"])
    assert len({seeds[0], seeds[1], seeds[-1]}) == 3
    torch.save(best | {"eval_return": 1e9}, folder / "best.pt")
    resume(script, folder, total_timesteps=200)
    assert torch.load(folder / "best.pt")["eval_return"] == 1e9


def test_a_game_of_several_lives_is_scored_as_it_reports(script, train):
    own = dict(ppo=dict(num_steps=20), dqn=dict(learning_starts=60, iteration_steps=60))
    folder, summary = train(env="Lives", eval_episodes=2, **own)
    assert set(scalars(folder)["charts/episodic_return"].values()) == {300}
    assert set(scalars(folder)["charts/episodic_length"].values()) == {15}
    assert summary["eval_returns"] == evaluate(script, folder)["eval_returns"] == [300] * 2


@one_script
def test_evaluation_takes_the_episodes_asked_for_and_cannot_hang(script, train, capsys):
    assert train(env_kwargs={"lengths": [1, 9]}, eval_episodes=4)[1]["eval_return_mean"] == (1 + 9 + 1 + 9) / 4
    summary = train(env_kwargs={"lengths": [2, -1]}, eval_episodes=10, eval_max_steps=30)[1]
    assert sorted(summary["eval_returns"]) == [2] * 5 + [30] * 5 and summary["eval_episodes_cut"] == 5
    assert "5 of them cut" in capsys.readouterr().out


@one_script
def test_an_evaluations_resets_grow_with_its_episodes_alone(script, monkeypatch):
    agent, calls = Lab(script).agent, spy(monkeypatch, Counter, "reset")

    def resets(envs, episodes):
        calls.clear()
        script.evaluate(agent, replace(agent.args, num_envs=envs, eval_episodes=episodes))
        return len(calls)

    assert resets(400, 400) <= 10 * resets(40, 40) * 1.2


@one_script
def test_ataris_native_env_gives_the_games_own_score(script):
    args = script.Args(env_id="ale_py:ALE/SpaceInvaders-v5", vector_mode="native", num_envs=1)
    with script.open_envs(args) as envs:
        envs.reset(seed=0)
        rewards = [envs.step(np.array([1]))[1][0] for _ in range(300)]  # fire, and stand still
    assert max(rewards) >= 5  # the cheapest invader, which clipping would make 1
