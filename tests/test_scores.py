"""A reported score is the mean over the episodes that a user would count, and what could mislead gets a notice."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Arcade, LifeEndsEpisode, double_rewards
from stable_baselines3.common.monitor import Monitor

from recurrent_rl.audit.lab import Lab, only, scalars, spy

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


@only("sample", "ppo")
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
        runner = script.Runner(script.make_envs(lab.args, whole_info=True), lab.agent, 0)
        while len(runner.episodes) < num_envs * episodes:
            runner.step(torch.zeros(num_envs, 1, dtype=torch.long), runner.state)
        assert [score for score, _ in runner.episodes[::num_envs]] == expected, (order, num_envs)


@pytest.mark.parametrize("env", ["KeptInsideLimit", "ReportsInsideLimit"])
def test_a_time_limit_outside_the_report_drops_no_episode(script, train, env):
    folder, summary = train(env=env, eval_episodes=6)
    assert sorted(summary["eval_returns"]) == sorted(plain_loop(["limit"], 6))
    assert max(scalars(folder)["charts/episodic_length"].values()) > 3  # those that end in time average less


@only("sample")
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_env_that_goes_through_a_list_is_scored_on_all_of_it(script, train, mode, capsys):
    summary = train(env_kwargs={"lengths": [1], "rewards": [*range(7)]}, eval_episodes=7, vector_mode=mode)[1]
    assert sorted(summary["eval_returns"]) == [*range(7)] and "warning" not in capsys.readouterr().out


@pytest.mark.parametrize("num_envs", [1, 3])
def test_repeated_episodes_get_a_notice(script, train, capsys, num_envs):
    train(env="IgnoresSeed", eval_episodes=4, num_envs=num_envs, total_timesteps=30)
    assert capsys.readouterr().out.count("repeats its episodes") == 1


def test_clipped_inputs_get_a_notice_with_the_entry_and_the_share(script, train, capsys):
    path = str(train(eval_episodes=3)[0] / "checkpoint.pt")
    assert "is clipped" not in capsys.readouterr().out
    script.train(script.Args(evaluate=path, env_kwargs={"offset": 100}))
    assert "observation[2] is clipped on 100% of steps" in capsys.readouterr().out


def test_evaluation_takes_arguments_of_its_own(script, train):
    flags = dict(env_kwargs={"lengths": [3]}, eval_env_kwargs={"rewards": [7]}, eval_episodes=2, eval_interval=60)
    folder, summary = train(**flags)
    assert set(scalars(folder)["charts/episodic_return"].values()) == {3}
    assert summary["eval_return_mean"] == torch.load(folder / "best.pt")["eval_return"] == 21
    with pytest.raises(script.RunError, match="needs a new --run-dir"):  # best.pt's score would mean something else
        script.train(script.Args(resume=str(folder / "checkpoint.pt"), eval_env_kwargs={}))
    for wrong, message in [({"observations": "grid"}, "must have shape"), ({"actions": "typo"}, "typo")]:
        with pytest.raises(script.RunError, match=f"--eval-env-kwargs.*{message}"):
            train(env="AnySpace", eval_env_kwargs=wrong)


def test_infos_are_logged_over_real_steps_and_so_is_success(script, train, capsys):
    flags = dict(
        env="Match", log_info=["cost", "typo"], ppo=dict(num_steps=11), dqn=dict(learning_starts=30, iteration_steps=30)
    )
    folder, summary = train(**flags, eval_episodes=2)
    assert set(scalars(folder)["info/cost"].values()) == {0.25}  # a reset's 100 is no step
    assert set(scalars(folder)["charts/success_rate"].values()) == {1} == {summary["eval_success_rate"]}
    assert "--log-info typo: no step" in capsys.readouterr().out
    folder, summary = train(eval_episodes=1)
    assert "eval_success_rate" not in summary and "charts/success_rate" not in scalars(folder)


def test_the_summary_has_each_return_and_the_sampled_score(script, train):
    _, summary = train(env="Bandit", eval_episodes=60, learning_rate=0.0, dqn=dict(end_e=1.0))
    assert len(summary["eval_returns"]) == 60 and np.mean(summary["eval_returns"]) == summary["eval_return_mean"]
    assert summary["eval_return_sampled"] == pytest.approx(5 / 4, abs=0.35) and summary["eval_episodes_cut"] == 0
    assert summary["eval_return_sampled"] != summary["eval_return_mean"]


def test_best_pt_is_the_best_so_far_on_seeds_of_its_own(script, train, monkeypatch):
    runners = spy(monkeypatch, script.Runner, "__init__")
    folder, _ = train(env="Paid", eval_episodes=3, eval_interval=1, learning_rate=0.05)
    *during, last = scalars(folder)["eval/return_mean"].items()
    best, seeds = torch.load(folder / "best.pt"), [args[3] for args, _ in runners]
    assert best["eval_return"] >= max(score for _, score in during) - 1e-6 and len(set(dict(during).values())) > 1
    assert best["global_step"] == last[0] or dict(during)[best["global_step"]] == pytest.approx(best["eval_return"])
    assert len({seeds[0], seeds[1], seeds[-1]}) == 3
    torch.save(best | {"eval_return": 1e9}, folder / "best.pt")
    script.train(script.Args(resume=str(folder / "checkpoint.pt"), total_timesteps=200))
    assert torch.load(folder / "best.pt")["eval_return"] == 1e9
