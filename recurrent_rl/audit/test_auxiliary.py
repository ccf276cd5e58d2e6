"""The auxiliary loss, which predicts how the observation has just changed."""

import numpy as np
import pytest
import torch

from recurrent_rl.audit.lab import Lab
from recurrent_rl.audit.marks import needs, ours
from recurrent_rl.audit.scripts import traits
from recurrent_rl.audit.tools import batches_in, close, spy, tags

pytestmark = needs("--aux-coef")


def targets_in_a_run(script, train, monkeypatch):
    """The changes of the observation and their targets, each [steps, 3], on a clock, noise and a position."""
    if "ppo" in traits(script):
        calls = spy(monkeypatch, script, "make_batch")
        train(env="Drift", env_kwargs={"lengths": [50], "tick": 0.01}, aux_coef=1.0)
        found = [(batch, batch.change, batch.change_known) for _, batch in calls]
    else:
        losses, calls = spy(monkeypatch, script, "dqn_loss"), spy(monkeypatch, script, "aux_targets")
        flags = dict(learning_starts=300, total_timesteps=360, iteration_steps=999, aux_coef=1.0)
        train(env="Drift", env_kwargs={"lengths": [20], "tick": 0.01}, **flags)
        found = [(batch, target, batch.valid) for batch, (_, target) in zip(batches_in(losses), calls, strict=True)]
    changes = [batch.inputs.vector.diff(dim=0)[known[1:]] for batch, _, known in found]
    return changes, [target[1:][known[1:]] for _, target, known in found]


@ours("aux_targets", "make_batch")
def test_the_auxiliary_target_is_the_change_of_smooth_entries_only(script, train, monkeypatch):
    """The auxiliary target does not follow a position's change, or it covers noise or a clock."""
    changes, targets = targets_in_a_run(script, train, monkeypatch)
    assert np.corrcoef(changes[-1][:, 2], targets[-1][:, 2])[0, 1] > 0.999
    assert not targets[-1][:, :2].any()


@ours("learn", "make_batch", "dqn_loss")
def test_the_auxiliary_target_has_the_scale_of_the_whole_run(script, train, monkeypatch):
    """The same change gets another target in each batch, which the auxiliary head can only chase."""
    changes, targets = targets_in_a_run(script, train, monkeypatch)
    seen = torch.cat(changes)[:, 2]
    if "ppo" in traits(script):
        close(targets[-1][:, 2], (changes[-1][:, 2] - seen.mean()) / seen.std(correction=0))
    else:
        slope, offset = np.polyfit(seen, torch.cat(targets)[:, 2], 1)
        close(torch.cat(targets)[:, 2], slope * seen + offset, 1e-3)
        assert (slope, offset) == pytest.approx((100, -0.5), rel=0.3)


@ours("ppo_loss", "dqn_loss", "Agent.aux_loss")
def test_the_auxiliary_term_has_its_weight(script, monkeypatch):
    """--aux-coef does not add that multiple of the mean error, on the steps whose change is known."""
    lab = Lab(script, env="Drift", env_kwargs={"lengths": [9, 2]}, aux_coef=1.0)
    lab.collect(60)
    batch = lab.batches()[0]
    known = batch.valid & (batch.inputs.vector[..., 0] > 0)
    if lab.is_dqn:
        calls = spy(monkeypatch, script, "aux_targets")
        error = (lab.output_of(lab.agent.aux, batch)[1] - calls[0][1]).square()
        known[0] = False
    else:
        error = (lab.output_of(lab.agent.aux, batch)[1] - batch.change).abs()
        known &= ~torch.isin(tags(batch.inputs), tags(lab.rollout.inputs)[0])
        assert batch.change[known][:, 2].std() > 0.5
    added = lab.loss(batch, aux_coef=0.7)[3] - lab.loss(batch, aux_coef=0.0)[3]
    close(added, lab.gradient(0.7 * (error.mean(-1) * known)[batch.valid].mean()))
