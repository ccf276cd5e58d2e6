"""The three PPO scripts: targets, minibatches, the loss and what is logged."""

import pytest
import torch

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


def test_whitening_finds_a_small_difference_between_large_inputs(script):
    def error(**flags):
        torch.manual_seed(0)
        layer = torch.nn.Linear(2, 8, bias=False)
        optimizer = script.make_optimizer([layer.weight], script.Args(learning_rate=0.01, **flags))
        for _ in range(400):
            position, change = torch.randn(2, 64, 1)
            miss = layer(torch.cat([position, position - 0.1 * change], 1)) - change
            script.optimise(optimizer, (miss + 3 * torch.randn_like(miss)).square().mean(), 10)
        return miss.square().mean().item()

    assert error(whiten=True) < 0.5 * error(whiten=False)


def test_whitening_survives_a_gradient_that_has_died(script):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(4, 32))
    optimizer = script.make_optimizer([weight], script.Args(whiten=True))
    for step in range(200):
        weight.grad = 1e-21 * torch.randn(4, 32) * (step < 3)  # whose covariance soon rounds to a few bits
        optimizer.step()
    assert weight.isfinite().all()


def test_a_forks_weight_decay_is_that_of_adamw(script):
    weight = torch.nn.Parameter(torch.ones(3, 2))
    optimizer = script._WhitenedAdam([weight], lr=0.1, weight_decay=0.5)
    for _ in range(3):
        weight.grad = torch.zeros(3, 2)
        optimizer.step()
    torch.testing.assert_close(weight.detach(), torch.full((3, 2), 0.95**3))


@pytest.mark.parametrize("first", [True, False])
def test_adams_moments_are_kept_on_resuming_only_if_they_are_along_the_same_axes(script, train, first):
    path = train(whiten=first)[0] / "checkpoint.pt"
    before = checkpoint(path.parent)["optimizer"]["state"]
    assert any("axes" in state for state in before.values()) == first
    script.train(script.Args(resume=str(path)))
    torch.testing.assert_close(checkpoint(path.parent)["optimizer"]["state"], before, rtol=0, atol=0)
    script.train(script.Args(resume=str(path), whiten=not first, total_timesteps=130))
    assert 0 < checkpoint(path.parent)["optimizer"]["state"][0]["step"] < before[0]["step"]
