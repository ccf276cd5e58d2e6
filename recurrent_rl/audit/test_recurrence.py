"""What holds for any recurrent agent: states, padding and episode boundaries."""

import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import audit, needs, ours, smoke
from recurrent_rl.audit.tools import close, scalars, tags


@smoke
@audit("collect", "Runner.step", "Memory", "gather", "Replay.sample", "Agent.forward")
@pytest.mark.parametrize("lengths", [[5], [20], [1, 3, 11]])
def test_learning_sees_what_a_step_by_step_loop_sees(script, lengths):
    """Learning works from other features than a plain loop over the episode gives: a state is wrong or misplaced."""
    lab = Lab(script, env_kwargs={"lengths": lengths}, lstm_layers=2, dqn=dict(episodic_update_len=4))
    lab.collect()
    lab.collect()
    expected = lab.reference()
    for batch in lab.batches():
        wanted = torch.stack([expected[tag] for tag in tags(batch.inputs)[batch.valid].tolist()])
        torch.testing.assert_close(lab.learned_features(batch)[batch.valid], wanted, atol=1e-4, rtol=0)


@smoke
@audit("Memory.step", "Agent.step", "Runner.step")
def test_the_agent_remembers(script):
    """What the agent saw two steps ago has no effect on its features: the core ignores its state, or drops it."""
    features = []
    for shift in (0.0, 3.0):
        lab = Lab(script)
        runner = lab.runner
        runner.inputs.vector.add_(shift)
        for _ in range(2):
            runner.step(lab.choice(0), lab.agent.step(runner.inputs, runner.state)[1].detach())
        features.append(lab.features())
    assert not torch.equal(*features)


@smoke
@audit("Runner.step", "Agent.forward", "make_minibatches", "Replay.sample")
def test_memory_stays_within_its_episode(script):
    """An episode's outputs depend on the episode before it, or do not depend on its own past."""
    labs = [Lab(script, env_kwargs={"offset": offset}) for offset in (0.0, 3.0)]
    for lab in labs:
        lab.collect(6)
    assert torch.equal(labs[0].runner.state, labs[1].runner.state)
    assert all(torch.equal(lab.runner.inputs.previous, lab.seen[0].previous) for lab in labs)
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


@audit("masked_mean", "ppo_loss", "dqn_loss")
def test_padding_changes_nothing(script):
    """More padding, or garbage in it, changes a loss, a logged figure or the gradient."""
    lab = Lab(script, env_kwargs={"lengths": [1, 7, 2]})
    lab.collect(16)
    batch = max(lab.batches(), key=lambda batch: (~batch.valid).sum())
    real = batch.present if lab.replay else batch.valid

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
    assert lab.runner.scores.steps == 3 * 12
    logs = scalars(train(env_kwargs={"lengths": [3], "ending": ending, "rewards": [2.0]})[0])
    assert set(logs["charts/episodic_length"].values()) == {3}
    assert set(logs["charts/episodic_return"].values()) == {6}


@audit("Agent", "Runner.step")
def test_every_episode_starts_from_the_same_state(script):
    """After an episode, the state is not the one that the first episode began with."""
    lab = Lab(script, env_kwargs={"lengths": [2]})
    lab.collect(3)
    assert torch.equal(lab.runner.state, lab.first_state.expand_as(lab.runner.state))


@needs("--norm-memory", "--slow-share")
@ours("Agent.features")
def test_the_slow_units_output_is_normalised(script):
    """The heads do not see the slow units with a mean of 0 and a deviation of 1, or the others at a fixed scale."""
    lab = Lab(script, norm_memory=True, slow_share=0.75)
    size, output = lab.args.lstm_size, torch.randn(3, lab.args.lstm_size)
    features = lab.agent.features(torch.zeros(3, size), output, lab.runner.inputs)
    slow, quick = features[:, size : 2 * size].tensor_split([size * 3 // 4], dim=-1)
    variance, mean = torch.var_mean(slow, dim=-1, correction=0)
    close(torch.stack([mean, variance - 1]), torch.zeros(2, 3), 1e-2)
    close(quick, 3 * output[:, size * 3 // 4 :])


@needs("--lstm-layers", "--prev-action")
@ours("Memory")
def test_without_lstm_layers_nothing_is_remembered(script):
    """With --lstm-layers 0 and --no-prev-action, a step's features still depend on the steps before it."""
    try:
        lab = Lab(script, lstm_layers=0, prev_action=False)
    except script.RunError:
        pytest.skip("the script refuses --lstm-layers 0")
    lab.collect(4)
    batch = lab.batches()[0]
    alone = type(batch.inputs)(*(x[batch.valid] for x in batch.inputs))
    alone = alone._replace(previous=torch.zeros_like(alone.previous))
    close(
        lab.learned_features(batch)[batch.valid], lab.agent.step(alone, lab.agent.initial_state(len(alone.vector)))[0]
    )
