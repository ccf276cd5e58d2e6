"""What holds for any recurrent agent: states, padding and episode boundaries."""

import pytest
import torch
from helpers import Lab, audit, scalars, tags, traits


@audit("collect", "Runner.step", "Memory", "gather", "Replay.sample", "Agent.forward")
@pytest.mark.parametrize("lengths", [[5], [20], [1, 3, 11]])
def test_learning_sees_what_a_step_by_step_loop_sees(script, lengths):
    """Learning works from other features than a plain loop over the episode gives: a state is wrong or misplaced."""
    lab = Lab(script, env_kwargs={"lengths": lengths}, lstm_layers=2, dqn=dict(episodic_update_len=8, burn_in=2))
    lab.collect()
    lab.collect()
    expected = lab.reference()
    for batch in lab.batches():
        wanted = torch.stack([expected[tag] for tag in tags(batch.inputs)[batch.valid].tolist()])
        torch.testing.assert_close(lab.learned_features(batch)[batch.valid], wanted, atol=1e-4, rtol=0)


@audit("Runner.step", "Agent.forward", "find_sequences", "Replay.sample")
def test_memory_stays_within_its_episode(script):
    """An episode's outputs depend on the episode before it, or do not depend on its own past."""
    labs = [Lab(script, env_kwargs={"offset": offset}) for offset in (0.0, 3.0)]
    for lab in labs:
        lab.collect(6)
    assert torch.equal(labs[0].runner.state, labs[1].runner.state)
    assert torch.equal(labs[0].runner.inputs.previous, labs[1].runner.inputs.previous)
    labs[0].collect(14)
    reached_back = False
    for batch in labs[0].batches():
        vector = batch.inputs.vector.requires_grad_()
        features, counter = labs[0].learned_features(batch), vector[..., 0].detach()
        t = int(batch.valid[:, 0].nonzero().max())
        (gradient,) = torch.autograd.grad(features[t, 0].square().sum(), vector)
        reached = gradient.abs().sum(-1) > 0
        assert not reached[:, 1:].any() and not reached[t + 1 :].any()
        assert (counter[: t + 1, 0].diff() == 1).all()
        reached_back |= bool(reached[:t].any())
    assert reached_back


@audit("masked_mean", "ppo_loss", "dqn_loss", "standardise")
def test_padding_changes_nothing(script):
    """More padding, or garbage in it, changes a loss, a logged figure or the gradient."""
    lab = Lab(script, env_kwargs={"lengths": [1, 7, 2]})
    lab.collect(16)
    batch = lab.batches()[0]
    real = batch.present if lab.replay else batch.valid
    assert not real.all()

    def spoil(name, x):
        if name == "inputs":
            return type(x)(*map(spoil, x._fields, x))
        if x.shape[:2] != real.shape or (lab.replay and name == "state"):
            return x
        x = torch.cat([x, x[-1:], x[-1:]])
        padding = torch.cat([~real, torch.ones_like(real[:1]), torch.ones_like(real[:1])])
        if name in ("valid", "present"):
            x[padding] = False
        elif x.is_floating_point():
            x[padding] = 1000 * torch.randn_like(x[padding])
        return x

    clean, spoilt = lab.loss(batch), lab.loss(type(batch)(*map(spoil, batch._fields, batch)))
    for i in (0, 1, 3):
        torch.testing.assert_close(spoilt[i], clean[i], atol=1e-4, rtol=1e-4)


@audit("Runner.step", "collect", "Replay.add")
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_the_reset_step_is_no_transition(script, train, ending):
    """The step from a final observation to a first one is trained on or counted."""
    lab = Lab(script, env_kwargs={"lengths": [3], "ending": ending})
    lab.collect(16)
    assert {t for batch in lab.batches() for t in batch.inputs.vector[batch.valid][:, 0].tolist()} == {0, 1, 2}
    assert lab.runner.global_step == 3 * 12
    logs = scalars(train(env_kwargs={"lengths": [3], "ending": ending, "rewards": [2.0]})[0])
    assert set(logs["charts/episodic_length"].values()) == {3}
    assert set(logs["charts/episodic_return"].values()) == {6}


@audit("Spaces.previous", "Runner.step")
def test_no_previous_action_differs_from_action_zero(script):
    """At an episode's first step the agent gets the same input as after action 0."""
    for actions in ["discrete", "box"] if "ppo" in traits(script) else ["discrete"]:
        lab = Lab(script, env_kwargs={"actions": actions})
        first = lab.runner.inputs.previous
        lab.runner.step(torch.zeros(3, 2) if actions == "box" else torch.zeros(3, 1).long(), lab.runner.state)
        assert not torch.equal(first, lab.runner.inputs.previous)


def test_the_previous_reward_is_an_input_only_on_request(script):
    for wanted in (False, True):
        labs = [Lab(script, env_kwargs={"rewards": [reward]}, prev_reward=wanted) for reward in (1.0, -2.0)]
        for lab in labs:
            lab.runner.step(torch.zeros(3, 1).long(), lab.runner.state)
        assert torch.equal(labs[0].runner.inputs.previous, labs[1].runner.inputs.previous) != wanted


def test_the_auxiliary_target_is_the_change_of_smooth_entries_only(script):
    torch.manual_seed(0)
    velocity, known = torch.randn(200, 4), (torch.arange(200) > 0)[:, None].expand(200, 4)
    target = script.aux_targets(torch.stack([100 + 0.01 * velocity.cumsum(0), velocity], -1), known)
    torch.testing.assert_close(target[1:, :, 0], velocity[1:], atol=0.2, rtol=0)
    assert not target[..., 1].any()
    clock = torch.linspace(0, 1, 200)[:, None, None].expand(200, 4, 1)
    assert not script.aux_targets(clock, known).any()


def test_the_normaliser_matches_the_statistics_of_all_it_has_seen(script):
    torch.manual_seed(0)
    normaliser, x = script.Normaliser(2), torch.randn(500, 2) * torch.tensor([0.01, 5]) + 100
    for chunk in x.split([1, 0, 99, 400]):
        normaliser.update(chunk)
    torch.testing.assert_close(normaliser.mean, x.mean(0))
    torch.testing.assert_close(normaliser.std, x.std(0, correction=0), rtol=1e-3, atol=0)


@audit("learn", "Agent", "ppo_loss", "dqn_loss", "evaluate")
def test_a_memory_task_is_learned(script, train):
    """The agent does not learn to name a cue shown three steps earlier, or still names it with its memory wiped."""
    _, summary = train(
        env="examples.cue:Cue-v0",
        env_kwargs={"distance": 3},
        num_envs=16,
        lstm_size=32,
        total_timesteps=16_000,
        eval_episodes=200,
        learning_rate=3e-3,
        ppo=dict(num_steps=32, update_epochs=4),
        dqn=dict(
            buffer_size=8000, learning_starts=500, train_frequency=32, batch_size=32, iteration_steps=1000, tau=0.2
        )
        | dict(n_step=1, reward_scale=1.0),
    )
    assert summary["eval_return_mean"] > 0.9
    assert summary["eval_return_no_memory"] < 0.5


def test_a_control_without_memory_cannot_learn_it(script, train, monkeypatch):
    # Without the previous action too, because a policy can pass a cue along through its own actions.
    previous = script.Spaces.previous
    monkeypatch.setattr(script.Spaces, "previous", lambda *args: 0 * previous(*args))
    monkeypatch.setattr(script.Memory, "forward", lambda self, x, state: 0 * x)
    monkeypatch.setattr(script.Memory, "step", lambda self, x, state: (0 * x, state))
    with pytest.raises(AssertionError, match=r"assert 0\.[234]\d* > 0\.9"):
        test_a_memory_task_is_learned(script, train)
