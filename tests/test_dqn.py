"""dqn_lstm_episodic.py: the replay, the targets and the schedules."""

import pytest
import torch

from recurrent_rl.audit.lab import Lab, checkpoint, only, scalars, spy, tags

pytestmark = only("dqn")


def counters(batch, where):
    return [column[keep].int().tolist() for column, keep in zip(batch.inputs.vector[..., 0].T, where.T, strict=True)]


def test_a_grid_is_stored_as_bits_and_comes_back_whole(script):
    lab = Lab(script, env="AnySpace", env_kwargs={"observations": "grid"})
    lab.collect(9)
    assert sum(lab.replay.arrays[name][0, 0].nbytes for name in ("vector", "bits")) == 7 * 7 * 3
    seen, batch = {tuple(row) for inputs in lab.seen for row in inputs.vector.tolist()}, lab.sample()
    assert {tuple(row) for row in batch.inputs.vector[batch.present].tolist()} <= seen


def test_an_infinite_huber_delta_needs_a_reward_scale(script, train):
    with pytest.raises(script.RunError, match="--huber-delta inf needs a --reward-scale"):
        train(huber_delta=float("inf"))
    assert scalars(train(huber_delta=float("inf"), reward_scale=1.0)[0])["losses/td_loss"]


def test_changes_are_counted_when_an_iteration_is_a_single_step(script, train):
    weights = checkpoint(train(env="CartPoleNoVel-v1", iteration_steps=1)[0])["agent"]
    assert 100 < weights["change_normaliser.count"] <= weights["encoder.normaliser.count"] <= 125


def test_a_first_reward_that_comes_before_its_scale_is_known_gives_a_bounded_loss(script):
    lab = Lab(script, env="CartPoleNoVel-v1")
    lab.collect(9)
    lab.agent.return_normaliser.update(torch.zeros(9))
    assert 0 < script.dqn_loss(lab.agent, lab.sample(), lab.args)[1]["losses/td_loss"] < 1e4


def test_continuous_actions_are_refused(script, train):
    with pytest.raises(script.RunError, match=r"ppo_lstm\.py"):
        train(env="PendulumNoVel-v1")


@pytest.mark.parametrize("save_replay", [True, False])
def test_resume_brings_the_replay_back(script, train, monkeypatch, save_replay):
    folder, first = train(env_kwargs={"lengths": [7]}, save_replay=save_replay, learning_starts=60, priority_alpha=0.6)
    assert (folder / "replay.pt").exists() == save_replay
    calls, resume = spy(monkeypatch, script, "dqn_loss"), str(folder / "checkpoint.pt")
    script.train(script.Args(resume=resume, total_timesteps=first["global_step"] + 36, batch_size=200))
    assert len(calls) == (3 if save_replay else 0)
    for (_, batch, _), _ in calls:  # the episodes that were under way are not joined to the new ones
        assert all(whole == list(range(whole[0], whole[-1] + 1)) for whole in counters(batch, batch.present))


def test_another_envs_replay_is_not_loaded(script, train, capsys):
    path = str(train()[0] / "checkpoint.pt")
    saved = torch.load(path)
    saved["args"]["env_kwargs"] = {"rewards": [-1.0]}  # as after a resume that was killed before it saved its replay
    torch.save(saved, path)
    script.train(script.Args(resume=path, total_timesteps=200, run_dir="next"))
    assert "no replay is loaded" in capsys.readouterr().out
    assert torch.load("next/replay.pt")["arrays"]["reward"].max() <= 0


def test_a_replay_that_does_not_fit_is_refused_and_kept(script, train):
    folder, _ = train()
    before, step = (folder / "replay.pt").read_bytes(), checkpoint(folder)["global_step"]
    with pytest.raises(script.RunError, match="Move it away"):
        script.train(script.Args(resume=str(folder / "checkpoint.pt"), total_timesteps=300, buffer_size=900))
    assert (folder / "replay.pt").read_bytes() == before and checkpoint(folder)["global_step"] == step


def test_an_agent_that_has_left_gives_no_transitions(script):
    from envs import Shifts

    lab = Lab(script, env="examples.many_agents:PettingZoo-v0", env_kwargs={"module": "envs"}, vector_mode="native")
    lab.collect(20)
    batches = [lab.sample() for _ in range(100)]
    trained = {tag for batch in batches for tag in tags(batch.inputs)[batch.valid].tolist()}
    assert trained == set(Shifts.acted_on[-lab.runner.global_step :])
