"""The three PPO scripts, in whole runs."""

import pytest

from recurrent_rl.audit.lab import checkpoint, only, spy, tags

pytestmark = only("ppo")


def trained_tags(calls):
    return [tag for (_, batch, *_), _ in calls for tag in tags(batch.inputs)[batch.valid].tolist()]


def test_a_replay_error_stops_the_run(script, train, monkeypatch):
    forward = script.Memory.forward
    monkeypatch.setattr(script.Memory, "forward", lambda self, x, state: forward(self, x, state.roll(1, 0)))
    with pytest.raises(script.RunError, match=r"replay_error.*stored states"):
        train(env="Paid", env_kwargs={"lengths": [20]}, learning_rate=0.02, total_timesteps=600)


def test_a_rollout_of_one_step_trains_even_if_some_are_all_idle(script, train):
    folder, summary = train(env_kwargs={"lengths": [1]}, num_envs=1, num_steps=1, total_timesteps=5)
    assert summary["global_step"] == checkpoint(folder)["optimizer"]["state"][0]["step"] / 2 == 5


def test_agents_that_come_and_go_are_trained_once_an_epoch(script, train, monkeypatch):
    from envs import Shifts

    monkeypatch.setattr(Shifts, "acted_on", [])
    calls = spy(monkeypatch, script, "ppo_loss")
    flags = dict(env="examples.many_agents:PettingZoo-v0", env_kwargs={"module": "envs"}, vector_mode="native")
    _, summary = train(**flags, num_envs=6, update_epochs=3)
    assert sorted(trained_tags(calls)) == sorted(Shifts.acted_on * 3)
    assert summary["global_step"] == len(Shifts.acted_on)


@only("ppo")
def test_rollouts_grow_unless_their_length_is_given(script):
    def lengths(**flags):
        args = script.Args(num_envs=10, longest_rollout=200, **flags)
        return [script.rollout_length(step, args) for step in (0, 20_000, 900_000)]

    assert lengths() == [32, 100, 200]
    assert lengths(num_steps=500) == [500] * 3
    assert lengths(total_timesteps=95)[0] == 10


def test_a_checkpoint_keeps_the_inertia_that_it_last_acted_with(script, train):
    folder, _ = train(inertia=1e6, learning_rate=0.0, env_kwargs={"lengths": [999]})
    policy, first_choices = script.load_agent(folder / "checkpoint.pt"), set()
    for _ in range(20):
        policy.reset()
        actions = [policy.predict([t, 0, 0], episode_start=False, deterministic=False)[0].item() for t in range(5)]
        assert len(set(actions)) == 1
        first_choices.add(actions[0])
    assert len(first_choices) > 1
